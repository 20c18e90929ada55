"""How the spread among members is estimated: within groups, with or without the correction."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Groups:
    """``parts`` holds each group's members (empty for a single group); ``divisor`` is N − groups or N."""

    parts: tuple[Tensor, ...]
    divisor: int

    def spread(self, scatter: Callable[[Tensor], Tensor], predictions: Tensor, overall: Tensor) -> Tensor:
        """The pooled estimate of E‖h − h̄‖², ``(points,)``.

        ``scatter`` gives Σ‖h − h̄‖² over the members it is handed, and ``overall`` is that for all.
        """
        if not self.parts:
            return overall / self.divisor
        within = (scatter(predictions.index_select(0, part)) for part in self.parts)
        return sum(within, torch.zeros_like(overall)) / self.divisor


def group_members(groups: Any, predictions: Tensor, unbiased: bool) -> Groups:
    members = len(predictions)
    if unbiased and members < 2:
        raise ValueError("unbiased=True needs at least 2 members, but there is 1; pass unbiased=False")
    parts = [] if groups is None else _parts(groups, members)
    if unbiased and len(parts) == members:
        raise ValueError(
            f"unbiased=True needs a group of at least 2 members, but each of the {members} members "
            "has a group of its own"
        )
    divisor = members - max(len(parts), 1) if unbiased else members
    if len(parts) < 2:
        return Groups((), divisor)
    return Groups(tuple(torch.tensor(part).to(predictions.device, non_blocking=True) for part in parts), divisor)


def _parts(groups: Any, members: int) -> list[list[int]]:
    names = groups if isinstance(groups, Tensor) else np.asarray(groups)
    if tuple(names.shape) != (members,):
        raise ValueError(f"groups must have one entry for each of {members} members, not {tuple(names.shape)}")
    parts: dict[Any, list[int]] = {}
    for member, name in enumerate(names.tolist()):
        if name != name:
            raise ValueError(f"every member needs a group, but that of member {member} is NaN")
        parts.setdefault(name, []).append(member)
    return list(parts.values())
