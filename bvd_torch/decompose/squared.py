"""The decomposition of squared loss."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from . import inputs
from .groups import group_members
from .moments import as_rows, by_slices, error_and_spread
from .terms import Decomposition, PointTerms, average


def squared(
    predictions: Any,
    target: Any,
    *,
    from_logits: bool | None = None,
    noise: Any = None,
    weights: Any = None,
    groups: Any = None,
    unbiased: bool = True,
    validate: bool = True,
) -> Decomposition:
    """Split squared loss, summed over outputs and averaged over points.

    ``bias = ‖h̄ − ȳ‖²``, ``variance = E‖h − h̄‖²`` and ``noise = E‖y − ȳ‖²``. The unbiased estimator
    divides the variance by N − 1 and lowers the bias by variance / N.

    Args:
        predictions: ``(members, points)`` or ``(members, points, outputs)``.
        target: ``(points,)`` or ``(points, outputs)``. Integer labels ``(points,)`` beside two or more
            outputs are one-hot encoded.
        from_logits: true takes the softmax first. False and the default use the predictions as they
            are, but the default warns when labels stand beside rows that are not probabilities.
        noise: the label's variance summed over outputs, one number or ``(points,)``. With it,
            ``target`` is the expected label.
        weights: P(x), ``(points,)``, on any scale.
        groups: each member's group, ``(members,)``; the spread is then estimated within groups.
        unbiased: correct for the finite number of members.
        validate: false skips the checks that read values, so that nothing waits for the device.

    >>> squared(torch.tensor([[3.0, 4.0], [3.0, 4.0]]), torch.tensor([1.0, 2.0]), noise=0.5)
    squared loss 4.5 = bias 4 + variance 0 + noise 0.5
    """
    predictions = inputs.as_tensor(predictions, "predictions")
    target = inputs.as_tensor(target, "target").to(predictions.device)
    inputs.check_shapes(predictions, target)
    if predictions.ndim == 2:
        predictions = predictions[:, :, None]
    members, _, outputs = predictions.shape
    if from_logits and outputs < 2:
        raise ValueError("from_logits=True needs a logit for each of at least 2 classes, but there is 1")
    target = _fit_target(target, outputs)
    grouping = group_members(groups, predictions, unbiased)
    if validate:
        _check_values(predictions, target, from_logits)
    dtype = inputs.working_dtype(predictions, target)

    def compute(part: Tensor, truth: Tensor) -> tuple[Tensor, ...]:
        part = part.to(dtype).softmax(-1) if from_logits else part.to(dtype)
        return error_and_spread(part, as_rows(truth, outputs, dtype), grouping)

    error, bias, variance = by_slices(compute, predictions, target, cost=members * outputs)
    noises = torch.zeros_like(error) if noise is None else inputs.noise_per_point(noise, error, validate)
    per_point = PointTerms(error + noises, bias, variance, noises)
    return average("squared", per_point, inputs.point_weights(weights, predictions, validate), noise is not None)


def _fit_target(target: Tensor, outputs: int) -> Tensor:
    """The target as values ``(points, outputs)`` or as labels ``(points,)``."""
    column = target.ndim == 1 or target.shape[1] == 1
    if column and outputs == 1:
        return target.reshape(-1, 1)
    if column and not target.is_floating_point():
        return target.reshape(-1).long()
    if target.shape[1:] != (outputs,):
        raise ValueError(
            f"predictions have {outputs} outputs, so target must be ({len(target)}, {outputs})"
            f"{' or integer labels' if outputs > 1 else ''}, but it is {target.dtype} of shape "
            f"{tuple(target.shape)}"
        )
    return target


def _check_values(predictions: Tensor, target: Tensor, from_logits: bool | None) -> None:
    inputs.check_members_finite(predictions, logits=bool(from_logits))
    inputs.check_finite(target, "target")
    if target.ndim == 2:
        return
    inputs.check_labels(target, predictions.shape[2])
    if from_logits is None and (fault := inputs.improper_row(predictions)):
        warnings.warn(
            f"the target is class labels but the predictions are not probabilities ({fault}). Pass "
            "from_logits=True to take their softmax, or from_logits=False to use them as they are",
            stacklevel=3,
        )
