"""The part of a run that the losses and analyses read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .inputs import check_logits
from .stats.anova import Crossing


@dataclass(frozen=True, eq=False, kw_only=True)
class Predictions:
    """Members' outputs at labelled points, and what is known of both. The fields are those of ``Run``."""

    outputs: Tensor
    target: Tensor
    task: str
    classes: tuple[Any, ...] | None
    output: str
    expected: Tensor | None
    noise: Tensor | None
    groups: Tensor | Crossing | None
    plan: str | None
    clusters: Tensor | None
    mask: Tensor | None
    ignore_index: int | None
    row_numbers: Tensor | None
    scope: str | None = None

    def check_logits(self, options: Mapping[str, Any]) -> None:
        """Refuse to take a softmax of probabilities, which a stored run can hold under the name of logits."""
        if self.output == "logits" and options.get("from_logits") is None:
            check_logits(
                self.outputs.flatten(1, -2), "Give the learner output='probabilities', or pass from_logits=False"
            )

    def scores(self) -> Tensor:
        """A score for each class, along the last axis. Each binary label gets the two logits (0, z)."""
        if self.output != "binary_logits":
            return self.outputs
        logits = self.outputs.reshape(len(self.outputs), *self.target.shape)
        return torch.stack([torch.zeros_like(logits), logits], -1)

    def means(self) -> Tensor:
        """The expected target that each output predicts, unless the outputs are logits over classes."""
        if self.output == "binary_logits":
            return self.outputs.sigmoid()
        if self.output == "log_rate":
            return self.outputs.exp()
        return self.outputs.chunk(2, -1)[0] if self.output == "gaussian" else self.outputs

    def expected_values(self) -> Tensor:
        """For outputs that each predict a number, its expected value if that is known, and else the label."""
        if self.expected is None:
            return self.target
        return self.expected[:, 1] if self.task == "classification" else self.expected

    def best_target(self, options: Mapping[str, Any]) -> Tensor | None:
        """The expected label if it is known, else the label; None if ``options`` bring another kind of target."""
        if options.get("repeats") is not None or options.get("member_targets") is not None:
            return None
        return self.target if self.expected is None else self.expected
