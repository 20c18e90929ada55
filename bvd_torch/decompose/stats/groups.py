"""How members are averaged, and how their variance is estimated: overall, within groups, or across a crossing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .anova import Crossing


@dataclass(frozen=True)
class Groups:
    """``parts`` holds each group's members, or nothing where all are independent.

    With ``left_out``, each result gains a first axis: the value without each group, or without each member
    where there are no groups. So the formulas give their own jackknife, in one pass.
    """

    members: int
    unbiased: bool
    parts: tuple[list[int], ...] = ()
    crossing: Crossing | None = None
    left_out: bool = False

    @property
    def count(self) -> int:
        """The members behind each value, where there are no groups."""
        return self.members - self.left_out

    def mean(self, values: Tensor) -> Tensor:
        """The mean over the first axis."""
        if not self.left_out:
            return values.mean(0)
        if not self.parts:
            return _sums_without_each(values) / self.count
        sums = torch.stack([take(values, part).sum(0) for part in self.parts])
        return _sums_without_each(sums) / _column([self.members - len(part) for part in self.parts], sums)

    def variance(self, plug_in: Callable[[], Tensor], sum_of_squares: Callable[[list[int]], Tensor]) -> Tensor:
        """The estimate of E‖h − h̄‖².

        ``plug_in`` gives the mean of ‖h − h̄‖² over all members, and ``sum_of_squares`` its sum within some.
        """
        if self.crossing is not None and self.unbiased:
            return torch.stack([weight * sum_of_squares(cell) for weight, cell in self.crossing.weighted_cells()]).sum(
                0
            )
        if not self.parts:
            return plug_in() * (self.count / (self.count - self.unbiased))
        sums = torch.stack([sum_of_squares(part) for part in self.parts])
        degrees = [len(part) - self.unbiased for part in self.parts]
        if not self.left_out:
            return sums.sum(0) / sum(degrees)
        return _sums_without_each(sums) / _column([sum(degrees) - own for own in degrees], sums)


def take(values: Tensor, members: list[int]) -> Tensor:
    return values.index_select(0, torch.tensor(members, device="cpu").to(values.device, non_blocking=True))


def _sums_without_each(values: Tensor) -> Tensor:
    """By adding and never subtracting, so that an outlier or an infinity harms no sum that lacks it."""
    none = torch.zeros_like(values[:1])
    return torch.cat([none, values[:-1].cumsum(0)]) + torch.cat([values[1:].flip(0).cumsum(0).flip(0), none])


def _column(numbers: list[int], like: Tensor) -> Tensor:
    return like.new_tensor(numbers).view(-1, *[1] * (like.ndim - 1))


def group_members(groups: Any, members: int, unbiased: bool) -> Groups:
    if unbiased and members < 2:
        raise ValueError("unbiased=True needs at least 2 members, but there is 1; pass unbiased=False")
    if groups is None or isinstance(groups, Crossing):
        return Groups(members, bool(unbiased), crossing=groups)
    names = groups.tolist() if hasattr(groups, "tolist") else groups
    if not isinstance(names, list | tuple | range) or len(names) != members or isinstance(names[0], list):
        raise ValueError(f"groups must have one entry for each of {members} members, not {groups!r:.80}")
    parts: dict[Any, list[int]] = {}
    for member, name in enumerate(names):
        if name != name:
            raise ValueError(f"every member needs a group, but that of member {member} is NaN")
        parts.setdefault(name.item() if isinstance(name, Tensor) else name, []).append(member)
    if unbiased and len(parts) == members:
        raise ValueError(
            f"unbiased=True needs a group of at least 2 members, but each of the {members} members "
            "has a group of its own"
        )
    return Groups(members, bool(unbiased), tuple(parts.values()) if len(parts) > 1 else ())
