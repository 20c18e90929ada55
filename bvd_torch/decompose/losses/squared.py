"""The decomposition of squared loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .. import classwise, inputs
from ..call import Call, Shared, compute, read_call
from ..classwise import one_hot, squared_norm
from ..prepared import Kind, MomentFormula, Prepared, Terms
from ..spec import FromRun, LossSpec, Predictions, register
from ..stats.groups import Groups, Moments, group_members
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
    shared = Shared(weights, groups, clusters, mask, ignore_index, class_dim, unbiased, validate)
    targets = {"target": target, "repeats": repeats, "member_targets": member_targets}
    return compute(read_call(SQUARED, predictions, shared, **targets, from_logits=from_logits, noise=noise))


def _prepare(call: Call, from_logits: bool | None = None, noise: Any = None) -> Prepared:
    name = call.target_name
    if noise is not None and name != "target":
        raise ValueError(f"noise goes with target; {name} gives its own estimate of it")
    call.check_repeats(call.unbiased)
    if from_logits:
        inputs.count_classes(call.predictions)
    predictions = call.predictions[:, :, None] if call.predictions.ndim == 2 else call.predictions
    members, points, outputs = predictions.shape
    target = _fit(name, call.target[:, None] if name == "target" else call.target, outputs)
    groups = group_members(call.groups, members, call.unbiased)
    if call.validate:
        _check_values(name, predictions, target, from_logits)
    dtype = inputs.working_dtype(predictions, target)
    if noise is not None:
        noise = inputs.noise_per_point(noise, predictions.new_empty(points, dtype=dtype), call.validate)
    kind = Kind(
        "squared",
        "unbiased" if call.unbiased else "plug-in",
        noise="given" if noise is not None else None if name == "target" else "estimated",
        limits=_BRIER_LIMITS if from_logits and target.ndim == 2 and noise is None else {},
    )
    from_moments = MomentFormula(_outputs, _terms)
    return Prepared(
        kind=kind,
        formula=paired_terms if name == "member_targets" else from_moments.formula,
        predictions=predictions,
        target=target,
        groups=groups,
        dtype=dtype,
        cost=(members + target.shape[1]) * outputs * (4 if from_logits and classwise.are_few(predictions) else 1),
        noise=noise,
        logits=bool(from_logits),
        from_moments=from_moments,
    )


def _terms(part: Prepared, h: Moments) -> Terms:
    labels = _labels(part)
    if len(labels) == 1:
        loss = squared_norm(h.origin - labels[0] + h.offset) + h.plug_in
        terms = {"loss": loss, "variance": h.variance}
        return terms if part.noise is None else terms | {"loss": loss + part.noise, "noise": part.noise}
    y = Groups(len(labels), part.groups.unbiased).moments(labels)
    loss = squared_norm(h.origin - y.origin + (h.offset - y.offset)) + h.plug_in + y.plug_in
    return {"loss": loss, "variance": h.variance, "noise": y.variance}


def paired_terms(part: Prepared) -> Terms:
    """Compute the terms of a target that varies with the member. The covariance term is −2 Cov(h, y)."""
    h, y = _outputs(part), _labels(part)
    errors = part.groups.moments(h - y)
    variance = part.groups.moments(h).variance
    noise = part.groups.moments(y).variance
    loss = squared_norm(errors.mean) + errors.plug_in
    return {"loss": loss, "variance": variance, "noise": noise, "covariance": errors.variance - variance - noise}


def _outputs(part: Prepared) -> Tensor:
    outputs = part.predictions.to(part.dtype)
    return classwise.softmax(outputs) if part.logits else outputs


def _labels(part: Prepared) -> Tensor:
    """Arrange the target's values, or its one-hot labels, as ``(k, points, outputs)``."""
    if part.target.ndim == 2:
        return one_hot(part.target, part.predictions.shape[2], part.dtype).transpose(0, 1)
    return part.target.to(part.dtype).transpose(0, 1)


def _fit(name: str, target: Tensor, outputs: int) -> Tensor:
    """Read a target as values ``(points, k, outputs)`` or labels ``(points, k)``, whichever fits the outputs."""
    values = target if target.ndim == 3 else target[:, :, None]
    if values.shape[2] == outputs:
        return values
    if values.shape[2] == 1 and not values.is_floating_point():
        return values[:, :, 0].long()
    raise ValueError(
        f"predictions have {outputs} output(s), so {name} must have as many{' or be integer labels' * (outputs > 1)}, "
        f"but it has {values.shape[2]} of type {values.dtype}"
    )


def _check_values(name: str, predictions: Tensor, target: Tensor, from_logits: bool | None) -> None:
    inputs.check_finite(target, name)
    if target.ndim == 3:
        over_classes = target.shape[2] > 1 and (from_logits or inputs.members_like_probabilities(predictions))
        if over_classes and target.amax() > 1 and target.amin() >= 0 and (target % 1 == 0).all():
            raise ValueError(
                f"the predictions are probabilities, but {name} holds numbers up to {target.amax():g}. {inputs.COUNTS}"
            )
        return
    inputs.check_labels(target, predictions.shape[2], name)
    if from_logits is None and (
        fault := inputs.improper_row(predictions[:1]) or inputs.improper_row(predictions[:, :1])
    ):
        inputs.check_members_finite(predictions)
        raise ValueError(
            f"the target is class labels but the predictions are not probabilities ({fault}). Pass "
            "from_logits=True to take their softmax, or from_logits=False to use them as they are"
        )


def _from_run(run: Predictions, options: Mapping[str, Any]) -> FromRun:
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


SQUARED = LossSpec(
    function=squared,
    label="squared loss",
    prepare=_prepare,
    from_run=_from_run,
    quadratic=True,
    conversion=("from_logits", True),
    neutral=(0, 0),
)
register(SQUARED)
