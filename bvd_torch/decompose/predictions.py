"""The part of a run that the losses and analyses read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .stats.anova import Crossing


@dataclass(frozen=True, eq=False, kw_only=True)
class Predictions:
    """Members' outputs at labelled points, and what is known of both. The fields are those of ``Run``."""

    outputs: Tensor
    target: Tensor
    task: str
    classes: tuple[Any, ...] | None
    logits: bool
    expected: Tensor | None
    noise: Tensor | None
    groups: Tensor | Crossing | None
    plan: str

    def best_target(self, options: Mapping[str, Any]) -> Tensor | None:
        """The expected label if it is known, else the label; None if ``options`` bring another kind of target."""
        if options.get("repeats") is not None or options.get("member_targets") is not None:
            return None
        return self.target if self.expected is None else self.expected
