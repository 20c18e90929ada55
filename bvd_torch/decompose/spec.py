"""What a loss needs to know of a run, what the library needs to know of a loss, and the list of losses."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._utils.choices import LOSSES
from .ensembles import RunningLosses
from .inputs import check_logits
from .prepared import Prepared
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
        return self.outputs if self.output == "logits" else predicted_means(self.outputs, self.output)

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


def predicted_means(outputs: Tensor, output: str) -> Tensor:
    """Return the expected target that outputs of this kind predict. For logits, that is each class's probability."""
    if output == "logits":
        return outputs.softmax(-1)
    if output == "binary_logits":
        return outputs.sigmoid()
    if output == "log_rate":
        return outputs.exp()
    return outputs.chunk(2, -1)[0] if output == "gaussian" else outputs


# The predictions that a run passes to a tensor function, and its further arguments.
FromRun = tuple[Tensor, dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class LossSpec:
    """Describes one loss. Runs, sweeps, accumulators, ``variance``, figures and the command line follow from it.

    Attributes:
        function: the public tensor function, which gives the loss its ``name``.
        label: for the axis of a figure.
        prepare: given a ``Call`` and the loss's own options, checks their values and picks the formula.
        why_not: the reason that it does not apply to a run, or None.
        from_run: given a run and the caller's options, the predictions and further arguments for ``function``.
        placeholder_target: a valid target for flat predictions. The variance does not depend on it.
        default_for: the output head whose runs take it by default. Others take the first loss that applies.
        running_losses: the loss of ensembles of growing size, where it has an ensemble curve.
        quadratic: whether the variance is a sum of squares, which splits by source.
        conversion: the option, and its value, that has the loss convert the outputs first.
        neutral: for a loss that sums over a point's targets, a target and then its outputs that add nothing to any
            term, unless they are converted. They stand in where ``ignore_index`` marks only some of those targets.
        text: whether predictions and labels may be strings.
    """

    function: Callable[..., Decomposition]
    label: str
    prepare: Callable[..., Prepared]
    why_not: Callable[[Predictions], str | None] = lambda run: None
    from_run: Callable[[Predictions, Mapping[str, Any]], FromRun] = lambda run, _: (run.outputs, {"target": run.target})
    placeholder_target: Callable[[Tensor], Tensor] = lambda predictions: torch.zeros_like(predictions[0])
    default_for: str | None = None
    running_losses: RunningLosses | None = None
    quadratic: bool = False
    conversion: tuple[str, bool] | None = None
    neutral: tuple[float, ...] | None = None
    text: bool = False

    @property
    def name(self) -> str:
        return self.function.__name__

    def converts(self, options: Mapping[str, Any]) -> bool:
        """Tell whether these options have the loss convert the outputs first."""
        if self.conversion is None:
            return False
        option, value = self.conversion
        return options.get(option) is not None and bool(options[option]) == value


def class_zero(predictions: Tensor) -> Tensor:
    """Return the label 0 for each point, as a placeholder target."""
    return torch.zeros(predictions.shape[1], dtype=torch.int64, device=predictions.device)


_SPECS: dict[str, LossSpec] = {}


def register(*specs: LossSpec) -> None:
    """Make losses known by their names, which ``LOSSES`` must list."""
    _SPECS.update({spec.name: spec for spec in specs})


def all_losses() -> list[LossSpec]:
    return [_SPECS[name] for name in LOSSES]


def get_loss(decomposition: Any) -> LossSpec:
    """Look up a loss by its tensor function, or by that function's name."""
    for spec in all_losses():
        if decomposition is spec.function or (isinstance(decomposition, str) and decomposition == spec.name):
            return spec
    raise ValueError(f"decomposition must be one of {', '.join(map(repr, LOSSES))}, not {decomposition!r}")
