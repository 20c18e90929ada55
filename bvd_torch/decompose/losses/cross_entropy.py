"""The decomposition of cross-entropy."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .. import classwise, inputs, targets
from ..compute import decompose
from ..predictions import Predictions
from ..prepared import Inputs, Kind
from ..spec import LossSpec
from ..terms import Decomposition
from .bregman import Family, bregman_inputs


def cross_entropy(
    logits: Any,
    target: Any,
    *,
    weights: Any = None,
    groups: Any = None,
    clusters: Any = None,
    mask: Any = None,
    ignore_index: int | None = None,
    class_dim: int | None = -1,
    unbiased: bool = False,
    validate: bool = True,
) -> Decomposition:
    """Split cross-entropy, in nats, as Pfau (2013) does. Differentiable.

    With q a member's softmax, q* ∝ exp(mean log q) and f the distribution of the class:
    ``bias = KL(f ‖ q*)``, ``variance = mean KL(q* ‖ q)`` and ``noise = H(f)``.

    Args:
        logits: ``(members, points, classes)``.
        target: labels ``(points,)``, or the true class distribution ``(points, classes)``.
        weights: P(x), ``(points,)``, on any scale.
        groups: each member's group, ``(members,)``. It acts on the error bars and on the jackknife.
        clusters: each point's cluster, ``(points,)``; error bars then treat a cluster as one draw.
        mask: boolean ``(members, points)``, false where a member does not count.
        ignore_index: a target value that marks a point to leave out.
        class_dim: for dense logits ``(members, items, ...)``, their axis of classes. The other axes are points,
            and each item is a cluster.
        unbiased: the default is the plug-in estimate, whose variance is too low by about 1 / N of itself and
            whose bias is too high by as much. True applies the jackknife, which removes most of that.
        validate: false skips the checks that read values, so that nothing waits for the device.

    >>> print(cross_entropy(torch.tensor([[[1e4, 0.0]], [[0.0, 1e4]]]), torch.tensor([0])))
    cross-entropy loss 5000 = bias 0.6931 + variance 4999 + noise 0 (plug-in estimate; the bias includes the noise)
    """
    return decompose(
        SPEC,
        logits,
        target=target,
        weights=weights,
        groups=groups,
        clusters=clusters,
        mask=mask,
        ignore_index=ignore_index,
        class_dim=class_dim,
        unbiased=unbiased,
        validate=validate,
    )


def prepare(
    logits: Tensor, target: Tensor, *, groups: Any = None, unbiased: bool = False, validate: bool = True
) -> Inputs:
    dtype = inputs.working_dtype(logits, target)
    truth = targets.read_classes("target", target, targets.count_classes(logits), validate)
    kind = Kind("cross-entropy", estimate="plug-in", bregman=True, noise_known=truth.is_floating_point())
    return bregman_inputs(CATEGORICAL, kind, logits, truth, groups, unbiased, dtype)


def _log_probabilities(logits: Tensor, truth: Tensor) -> Tensor:
    return classwise.log_softmax(logits)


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


def _why_not(run: Predictions) -> str | None:
    if run.output == "logits":
        return None
    other = "binary_cross_entropy" if run.output == "binary_logits" else "squared"
    return f"cross-entropy needs logits over classes, but this run's outputs are {run.output!r}; use {other}"


CATEGORICAL = Family(
    natural=_log_probabilities, log_partition=_log_partition, loss=_loss, noise=_entropy, mean_loss=_cross_entropy
)
SPEC = LossSpec(
    name="cross_entropy",
    label="cross-entropy (nats)",
    function=cross_entropy,
    prepare=prepare,
    why_not=_why_not,
    running_losses=CATEGORICAL.running_losses,
)
