"""The decomposition of cross-entropy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from .. import classwise, inputs
from .. import inputs as targets
from ..call import shared_options
from ..compute import decompose
from ..prepared import Inputs, Kind
from ..spec import Arguments, LossSpec, Predictions
from ..terms import Decomposition
from .bregman import Family, bregman_inputs


def cross_entropy(
    logits: Any,
    target: Any,
    *,
    from_logits: bool | None = None,
    weights: Any = None,
    groups: Any = None,
    clusters: Any = None,
    mask: Any = None,
    ignore_index: int | None = None,
    class_dim: int | None = -1,
    unbiased: bool = True,
    validate: bool = True,
) -> Decomposition:
    """Split cross-entropy, in nats, as Pfau (2013) does. Differentiable.

    With q a member's softmax, q* ∝ exp(mean log q) and f the distribution of the class:
    ``bias = KL(f ‖ q*)``, ``variance = mean KL(q* ‖ q)`` and ``noise = H(f)``.

    Args:
        logits: ``(members, points, classes)``.
        target: labels ``(points,)``, or the true class distribution ``(points, classes)``.
        from_logits: false means that ``logits`` holds probabilities, and true that it does not. The default refuses
            rows that look like probabilities.
        weights: P(x), ``(points,)``, on any scale.
        groups: each member's group, ``(members,)``. It acts on the error bars and on the jackknife.
        clusters: each point's cluster, ``(points,)``; error bars then treat a cluster as one draw.
        mask: boolean ``(members, points)``, false where a member does not count.
        ignore_index: a target value that marks a point to leave out.
        class_dim: for dense logits ``(members, items, ...)``, their axis of classes. The other axes are points,
            and each item is a cluster.
        unbiased: correct for the finite number of members by the jackknife. False gives the plug-in estimate, whose
            variance is too low by about 1 / N of itself, and whose bias is too high by as much.
        validate: false skips the checks that read values, so that nothing waits for the device.

    >>> print(cross_entropy(torch.tensor([[[1e4, 0.0]], [[0.0, 1e4]]]), torch.tensor([0]), unbiased=False))
    cross-entropy loss 5000 = bias 0.6931 + variance 4999 + noise 0 (plug-in estimate; the bias includes the noise)
    """
    shared = shared_options(weights, groups, clusters, mask, ignore_index, class_dim, unbiased, validate)
    return decompose(SPEC, logits, target=target, from_logits=from_logits, **shared)


def prepare(
    logits: Tensor,
    target: Tensor,
    *,
    from_logits: bool | None = None,
    groups: Any = None,
    unbiased: bool = True,
    validate: bool = True,
) -> Inputs:
    dtype = inputs.working_dtype(logits, target)
    truth = targets.read_classes("target", target, targets.count_classes(logits), validate)
    kind = Kind("cross-entropy", estimate="plug-in", bregman=True, noise_known=truth.is_floating_point())
    if validate and from_logits is None:
        inputs.check_logits(logits, "Pass from_logits=False if that is what they are, and else from_logits=True")
    elif validate and not from_logits:
        inputs.check_members_finite(logits)
        inputs.check_probabilities(logits, "with from_logits=False, predictions")
    family = CATEGORICAL if from_logits or from_logits is None else replace(CATEGORICAL, natural=_log)
    return bregman_inputs(family, kind, logits, truth, groups, unbiased, dtype)


def _log_probabilities(logits: Tensor, truth: Tensor) -> Tensor:
    return classwise.log_softmax(logits)


def _log(probabilities: Tensor, truth: Tensor) -> Tensor:
    return classwise.log_softmax(probabilities.log())


def _gaps(log_q: Tensor, center: Tensor, step: Tensor) -> Tensor:
    """Compute ``log(1 + Σ q* (exp δ − 1))``, in which nothing large is subtracted. δ is the change of the center."""
    central = classwise.log_softmax(center)
    floored = central.clamp(min=-40)  # what is taken off here goes into δ, so that q* cannot underflow
    ratios = (log_q * step).add_(central - floored - step * center).exp_()
    ratios = ratios - 1 if ratios.requires_grad else ratios.sub_(1)
    return ratios.mul_(floored.exp()).sum(-1).double().add_(1).log()


def _log_partition(logits: Tensor) -> Tensor:
    return logits.logsumexp(-1)


def _loss(logits: Tensor, truth: Tensor) -> Tensor:
    return _cross_entropy(classwise.log_softmax(logits), truth)


def _cross_entropy(log_q: Tensor, truth: Tensor) -> Tensor:
    if truth.is_floating_point():
        return -(truth * log_q.where(truth > 0, 0)).sum(-1).to(log_q.dtype)
    return -log_q.gather(-1, truth.expand(*log_q.shape[:-1], 1))[..., 0]


def _entropy(truth: Tensor) -> Tensor | None:
    if not truth.is_floating_point():
        return None
    truth = truth.to(inputs.working_dtype(truth))
    return -(truth * truth.where(truth > 0, 1).log()).sum(-1)


def _from_run(run: Predictions, options: Mapping[str, Any]) -> tuple[Tensor, Arguments]:
    run.check_logits(options)
    return run.outputs, {"target": run.best_target(options), "from_logits": True}


def _why_not(run: Predictions) -> str | None:
    if run.output == "logits":
        return None
    other = "binary_cross_entropy" if run.output == "binary_logits" else "squared"
    return f"cross-entropy needs logits over classes, but this run's outputs are {run.output!r}; use {other}"


CATEGORICAL = Family(
    natural=_log_probabilities,
    log_partition=_log_partition,
    loss=_loss,
    noise=_entropy,
    mean_loss=_cross_entropy,
    gaps=_gaps,
)
SPEC = LossSpec(
    name="cross_entropy",
    label="cross-entropy (nats)",
    function=cross_entropy,
    prepare=prepare,
    why_not=_why_not,
    from_run=_from_run,
    running_losses=CATEGORICAL.running_losses,
)
