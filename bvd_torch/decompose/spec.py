"""What a loss needs to know of a run, what the library needs to know of a loss, and the list of losses."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._utils.choices import LOSSES
from .ensembles import RunningLosses
from .inputs import check_logits
from .prepared import Inputs
from .stats.groups import Crossing
from .terms import Decomposition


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
        """Return a score for each class, along the last axis. Each binary label gets the two logits (0, z)."""
        if self.output != "binary_logits":
            return self.outputs
        logits = self.outputs.reshape(len(self.outputs), *self.target.shape)
        return torch.stack([torch.zeros_like(logits), logits], -1)

    def means(self) -> Tensor:
        """Return the expected target that each output predicts, unless the outputs are logits over classes."""
        if self.output == "binary_logits":
            return self.outputs.sigmoid()
        if self.output == "log_rate":
            return self.outputs.exp()
        return self.outputs.chunk(2, -1)[0] if self.output == "gaussian" else self.outputs

    def expected_values(self) -> Tensor:
        """Return the expected value of what each output predicts if that is known, and else the label."""
        if self.expected is None:
            return self.target
        return self.expected[:, 1] if self.task == "classification" else self.expected

    def best_target(self, options: Mapping[str, Any]) -> Tensor | None:
        """Return the expected label if it is known, else the label, or None if ``options`` bring another target."""
        if options.get("repeats") is not None or options.get("member_targets") is not None:
            return None
        return self.target if self.expected is None else self.expected


Arguments = dict[str, Any]


def _as_they_are(run: Predictions, options: Mapping[str, Any]) -> tuple[Tensor, Arguments]:
    return run.outputs, {"target": run.best_target(options)}


def needs_output(output: str, loss: str) -> Callable[[Predictions], str | None]:
    def why_not(run: Predictions) -> str | None:
        if run.output == output:
            return None
        return f"{loss} needs a learner with output={output!r}, but this run's outputs are {run.output!r}"

    return why_not


def zeros_like_a_member(predictions: Tensor) -> Tensor:
    return torch.zeros_like(predictions[0])


def _class_zero(predictions: Tensor) -> Tensor:
    return torch.zeros(predictions.shape[1], dtype=torch.int64, device=predictions.device)


@dataclass(frozen=True, kw_only=True)
class LossSpec:
    """One loss. Runs, sweeps, accumulators, ``variance``, figures and the command line follow from it.

    Attributes:
        name: that of its module in ``losses``, and of its public function.
        label: for the axis of a figure.
        function: the public tensor function.
        prepare: checks flat predictions, the target and the loss's own options, and picks the formula.
        why_not: the reason that it does not apply to a run, or None.
        from_run: given a run and the caller's options, the predictions and further arguments for ``function``.
        default_for: the output head whose runs take it by default. Others take the first loss that applies.
        running_losses: the loss of ensembles of growing size, where it has an ensemble curve.
        placeholder_target: a valid target for flat predictions. The variance does not depend on it.
        quadratic: whether the variance is a sum of squares. It then splits by source, and is unbiased by default.
        neutral: for a loss that sums over a point's targets, a target and its outputs that add nothing to any term.
            They stand in where ``ignore_index`` marks only some of those targets.
        text: whether predictions and labels may be strings.
    """

    name: str
    label: str
    function: Callable[..., Decomposition]
    prepare: Callable[..., Inputs]
    why_not: Callable[[Predictions], str | None] = lambda run: None
    from_run: Callable[[Predictions, Mapping[str, Any]], tuple[Tensor, Arguments]] = _as_they_are
    placeholder_target: Callable[[Tensor], Tensor] = _class_zero
    default_for: str | None = None
    running_losses: RunningLosses | None = None
    quadratic: bool = False
    neutral: tuple[float, tuple[float, ...]] | None = None
    text: bool = False


def all_losses() -> list[LossSpec]:
    return [importlib.import_module(f".losses.{name}", __package__).SPEC for name in LOSSES]


def get_loss(decomposition: Any) -> LossSpec:
    """Look up a loss by its tensor function, or by that function's name."""
    for spec in all_losses():
        if decomposition is spec.function or (isinstance(decomposition, str) and decomposition == spec.name):
            return spec
    raise ValueError(f"decomposition must be one of {', '.join(map(repr, LOSSES))}, not {decomposition!r}")
