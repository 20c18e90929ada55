"""The decomposition of squared loss."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import classwise, inputs
from .. import inputs as targets
from ..call import shared_options
from ..compute import decompose
from ..prepared import Inputs, Kind, RunningMean, Terms
from ..spec import Arguments, LossSpec, Predictions, zeros_like_a_member
from ..stats.groups import Groups, Moments, group_members, moments, one_hot, squared_norm
from ..terms import Decomposition

# For probabilities against class labels.
_BRIER_LIMITS = {"loss": (0.0, 2.0), "bias": (0.0, 2.0), "variance": (0.0, 1.0), "noise": (0.0, 1.0)}


def squared(
    predictions: Any,
    target: Any = None,
    *,
    from_logits: bool | None = None,
    noise: Any = None,
    repeats: Any = None,
    member_targets: Any = None,
    weights: Any = None,
    groups: Any = None,
    clusters: Any = None,
    mask: Any = None,
    ignore_index: int | None = None,
    class_dim: int | None = -1,
    unbiased: bool = True,
    validate: bool = True,
) -> Decomposition:
    """Split squared loss, summed over outputs and averaged over points. Differentiable.

    ``bias = ‖h̄ − ȳ‖²``, ``variance = E‖h − h̄‖²`` and ``noise = E‖y − ȳ‖²``. The unbiased estimator
    divides the variance by N − 1 and lowers the bias by variance / N.

    Args:
        predictions: ``(members, points)`` or ``(members, points, outputs)``.
        target: ``(points,)`` or ``(points, outputs)``. Integer labels beside two or more outputs are
            one-hot encoded.
        from_logits: true takes the softmax first. False and the default use the predictions as they
            are, but the default refuses when labels stand beside rows that are not probabilities.
        noise: the label's variance summed over outputs, one number or ``(points,)``. With it,
            ``target`` is the expected label.
        repeats: in place of ``target``, k independent labels a point, ``(points, k[, outputs])``.
        member_targets: in place of ``target``, one for each member, ``(members, points[, outputs])``.
        weights: P(x), ``(points,)``, on any scale.
        groups: each member's group, ``(members,)``; the variance is then estimated within groups.
        clusters: each point's cluster, ``(points,)``; error bars then treat a cluster as one draw.
        mask: boolean ``(members, points)``, false where a member does not count.
        ignore_index: a target value that marks a point to leave out.
        class_dim: for dense predictions ``(members, items, ...)``, their axis of outputs, or None if they
            have none. The other axes are points, and each item is a cluster.
        unbiased: correct for the finite number of members and of repeats.
        validate: false skips the checks that read values, so that nothing waits for the device.

    >>> squared(torch.tensor([[3.0, 4.0], [3.0, 4.0]]), torch.tensor([1.0, 2.0]), noise=0.5)
    squared loss 4.5 = bias 4 + variance 0 + noise 0.5
    """
    shared = shared_options(weights, groups, clusters, mask, ignore_index, class_dim, unbiased, validate)
    own = {"from_logits": from_logits, "noise": noise, "repeats": repeats, "member_targets": member_targets}
    return decompose(SPEC, predictions, target=target, **own, **shared)


def prepare(
    predictions: Tensor,
    target: Any = None,
    *,
    from_logits: bool | None = None,
    noise: Any = None,
    repeats: Any = None,
    member_targets: Any = None,
    groups: Any = None,
    unbiased: bool = True,
    validate: bool = True,
) -> Inputs:
    name, truth = targets.choose(target, repeats, member_targets)
    if noise is not None and name != "target":
        raise ValueError(f"noise goes with target; {name} gives its own estimate of it")
    targets.check_repeats(repeats, unbiased)
    if from_logits:
        targets.count_classes(predictions)
    if predictions.ndim == 2:
        predictions = predictions[:, :, None]
    members, points, outputs = predictions.shape
    truth = _fit(name, truth[:, None] if name == "target" else truth, outputs)
    grouping = group_members(groups, members, unbiased)
    if validate:
        _check_values(name, predictions, truth, from_logits)
    dtype = inputs.working_dtype(predictions, truth)
    noises = torch.zeros(points, dtype=dtype, device=predictions.device)
    noises = noises if noise is None else inputs.noise_per_point(noise, noises, validate)
    formula = partial(_paired if name == "member_targets" else _fixed, bool(from_logits))
    running_mean = RunningMean(
        summarize=partial(_summarize, bool(from_logits)),
        terms=partial(squared_terms, unbiased=unbiased),
    )
    kind = Kind(
        "squared",
        noise_known=noise is not None or name != "target",
        estimate="unbiased" if unbiased else "plug-in",
        noise_given=noise is not None,
        limits=_BRIER_LIMITS if from_logits and truth.ndim == 2 and noise is None else {},
    )
    return Inputs(
        kind=kind,
        formula=formula,
        predictions=predictions,
        truth=(truth, noises),
        groups=grouping,
        dtype=dtype,
        cost=(members + truth.shape[1]) * outputs * (4 if from_logits and classwise.are_few(predictions) else 1),
        logits=bool(from_logits),
        running_mean=running_mean,
    )


def squared_terms(h: Moments, truth: Tensor, noise: Tensor, unbiased: bool) -> Terms:
    """Compute the terms from moments. ``truth`` is values ``(points, k, outputs)`` or labels ``(points, k)``."""
    draws = _rows(truth, h.origin.shape[-1], h.origin.dtype)
    if len(draws) == 1:
        loss = squared_norm(h.origin - draws[0] + h.offset) + h.plug_in + noise
        return {"loss": loss, "variance": h.variance, "noise": noise}
    y = moments(draws, Groups(len(draws), unbiased))
    loss = squared_norm(h.origin - y.origin + (h.offset - y.offset)) + h.plug_in + y.plug_in
    return {"loss": loss, "variance": h.variance, "noise": y.variance}


def paired_terms(h: Tensor, truth: Tensor, groups: Groups) -> Terms:
    """Compute the terms of a target that varies with the member. The covariance term is −2 Cov(h, y)."""
    y = _rows(truth, h.shape[-1], h.dtype)
    errors = moments(h - y, groups)
    variance = moments(h, groups).variance
    noise = moments(y, groups).variance
    loss = squared_norm(errors.mean) + errors.plug_in
    return {"loss": loss, "variance": variance, "noise": noise, "covariance": errors.variance - variance - noise}


def as_outputs(part: Tensor, dtype: torch.dtype, from_logits: bool) -> Tensor:
    return classwise.softmax(part.to(dtype)) if from_logits else part.to(dtype)


def _summarize(from_logits: bool, member: Tensor, *_: Tensor) -> Tensor:
    return as_outputs(member, member.dtype, from_logits)


def _fixed(from_logits: bool, groups: Groups, dtype: torch.dtype, part: Tensor, truth: Tensor, noise: Tensor) -> Terms:
    return squared_terms(moments(as_outputs(part, dtype, from_logits), groups), truth, noise, groups.unbiased)


def _paired(from_logits: bool, groups: Groups, dtype: torch.dtype, part: Tensor, truth: Tensor, _: Tensor) -> Terms:
    return paired_terms(as_outputs(part, dtype, from_logits), truth, groups)


def _rows(truth: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
    """Arrange values, or one-hot labels, as ``(k, points, outputs)``."""
    return (truth.to(dtype) if truth.ndim == 3 else one_hot(truth, outputs, dtype)).transpose(0, 1)


def _fit(name: str, truth: Tensor, outputs: int) -> Tensor:
    """Read a target as values ``(points, k, outputs)`` or labels ``(points, k)``, whichever fits the outputs."""
    values = truth if truth.ndim == 3 else truth[:, :, None]
    if values.shape[2] == outputs:
        return values
    if values.shape[2] == 1 and not values.is_floating_point():
        return values[:, :, 0].long()
    raise ValueError(
        f"predictions have {outputs} output(s), so {name} must have as many{' or be integer labels' * (outputs > 1)}, "
        f"but it has {values.shape[2]} of type {values.dtype}"
    )


def _check_values(name: str, predictions: Tensor, truth: Tensor, from_logits: bool | None) -> None:
    inputs.check_finite(truth, name)
    if truth.ndim == 3:
        over_classes = truth.shape[2] > 1 and (from_logits or inputs.members_like_probabilities(predictions))
        if over_classes and inputs.are_counts(truth):
            raise ValueError(
                f"the predictions are probabilities, but {name} holds numbers up to {truth.amax():g}. {inputs.COUNTS}"
            )
        return
    inputs.check_labels(truth, predictions.shape[2], name)
    if from_logits is None and (
        fault := inputs.improper_row(predictions[:1]) or inputs.improper_row(predictions[:, :1])
    ):
        inputs.check_members_finite(predictions)
        raise ValueError(
            f"the target is class labels but the predictions are not probabilities ({fault}). Pass "
            "from_logits=True to take their softmax, or from_logits=False to use them as they are"
        )


def _from_run(run: Predictions, options: Mapping[str, Any]) -> tuple[Tensor, Arguments]:
    run.check_logits(options)
    target = run.best_target(options)
    noise = run.noise
    if run.task == "classification" and run.expected is not None:
        noise = (1 - run.expected.square().sum(1)).clamp(min=0)  # the variance of a one-hot label
        if run.output == "binary_logits" and target is not None:
            target = run.expected_values()
            noise = noise / 2
    known = {"target": target, "from_logits": run.output == "logits", "noise": None if target is None else noise}
    return run.means(), known


SPEC = LossSpec(
    name="squared",
    label="squared loss",
    function=squared,
    prepare=prepare,
    from_run=_from_run,
    placeholder_target=zeros_like_a_member,
    quadratic=True,
    neutral=(0, (0,)),
)
