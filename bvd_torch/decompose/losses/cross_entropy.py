"""The decomposition of cross-entropy."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import inputs, targets
from ..predictions import Predictions
from ..prepared import Inputs, Kind, RunningMean, Terms
from ..spec import LossSpec
from ..stats.groups import Groups, group_members
from ..terms import Decomposition, compute


def cross_entropy(
    logits: Any, target: Any, *, weights: Any = None, groups: Any = None, validate: bool = True
) -> Decomposition:
    """Split cross-entropy, in nats, as Pfau (2013) does. Differentiable.

    With q a member's softmax, q* ∝ exp(mean log q) and f the distribution of the class:
    ``bias = KL(f ‖ q*)``, ``variance = mean KL(q* ‖ q)`` and ``noise = H(f)``. This is a plug-in estimate.
    With few members its variance is too low and its bias too high, and there is no exact correction.

    Args:
        logits: ``(members, points, classes)``.
        target: labels ``(points,)``, or the true class distribution ``(points, classes)``.
        weights: P(x), ``(points,)``, on any scale.
        groups: each member's group, ``(members,)``. It acts on the error bars alone.
        validate: false skips the checks that read values, so that nothing waits for the device.

    >>> cross_entropy(torch.tensor([[[1e4, 0.0]], [[0.0, 1e4]]]), torch.tensor([0]))
    cross-entropy loss 5000 = bias 0.6931 + variance 4999 + noise 0 (the bias includes the noise)
    """
    return compute(prepare(logits, target, groups=groups, validate=validate), weights, validate)


def prepare(logits: Any, target: Any, *, groups: Any = None, validate: bool = True) -> Inputs:
    logits = inputs.as_tensor(logits, "logits")
    truth = targets.read("target", target, logits, False)
    dtype = inputs.working_dtype(logits, truth)
    truth = targets.read_classes("target", truth, targets.count_classes(logits), validate)
    return Inputs(
        kind=Kind("cross-entropy", truth.is_floating_point()),
        formula=_formula,
        predictions=logits,
        truth=(truth,),
        groups=group_members(groups, len(logits), False),
        dtype=dtype,
        cost=len(logits) * logits.shape[2],
        logits=True,
        running_mean=RunningMean(
            summarize=lambda member, _: member.log_softmax(-1),
            terms=lambda log_q, truth: cross_entropy_terms(log_q.mean, truth),
        ),
    )


def cross_entropy_terms(mean_log: Tensor, truth: Tensor) -> Terms:
    """``mean_log`` is the members' mean of log q. Its log-sum-exp is minus the variance."""

    def against(log_q: Tensor) -> Tensor:
        if truth.is_floating_point():
            return -(truth * log_q.where(truth > 0, 0)).sum(-1).to(log_q.dtype)
        return -log_q.gather(-1, truth.expand(*log_q.shape[:-1], 1))[..., 0]

    terms = {"loss": against(mean_log), "variance": -mean_log.logsumexp(-1), "bias": against(mean_log.log_softmax(-1))}
    if not truth.is_floating_point():
        return terms
    noise = against(truth.to(mean_log.dtype).where(truth > 0, 1).log())
    return terms | {"bias": terms["bias"] - noise, "noise": noise}


def _formula(groups: Groups, dtype: torch.dtype, part: Tensor, truth: Tensor) -> Terms:
    return cross_entropy_terms(groups.mean(part.to(dtype).log_softmax(-1)), truth)


def _why_not(run: Predictions) -> str | None:
    return None if run.logits else "cross-entropy needs logits, but this run's outputs are not; use squared"


SPEC = LossSpec(
    name="cross_entropy", label="cross-entropy (nats)", function=cross_entropy, prepare=prepare, why_not=_why_not
)
