"""The decomposition of binary cross-entropy, for one label or several."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import inputs
from ..compute import decompose
from ..predictions import Predictions
from ..prepared import Inputs, Kind
from ..spec import Arguments, LossSpec, needs_output, zeros_like_a_member
from ..terms import Decomposition
from .bregman import Family, bregman_inputs, read_values


def binary_cross_entropy(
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
    """Split binary cross-entropy, in nats, summed over labels and averaged over points. Differentiable.

    With q a member's sigmoid, q* the sigmoid of the members' mean logit and f the probability of the label:
    ``bias = KL(f ‖ q*)``, ``variance = mean KL(q* ‖ q)`` and ``noise = H(f)``.

    ``logits`` is ``(members, points)`` or ``(members, points, labels)``. ``target`` has the shape of one member's
    logits, and holds 0 and 1 or true probabilities. The other arguments are those of ``cross_entropy``.

    >>> binary_cross_entropy(torch.tensor([[2.0], [-2.0]]), torch.tensor([1])).bias
    tensor(0.6931)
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
    logits, truth = read_values(logits, target, validate)
    if validate and (at := inputs.first_where((truth < 0) | (truth > 1))):
        raise ValueError(f"target must be 0, 1 or a probability, but holds {truth[at].item():g} at point {at[0]}")
    kind = Kind(
        "binary cross-entropy",
        estimate="plug-in",
        bregman=True,
        noise_known=truth.is_floating_point(),
        noise_if_positive=True,
    )
    dtype = inputs.working_dtype(logits, truth)
    return bregman_inputs(BERNOULLI, kind, logits, truth.to(dtype), groups, unbiased, dtype)


def _log_odds_of_error(logits: Tensor, truth: Tensor) -> Tensor:
    """Of the less likely label. A is then near 0 where members are confident and right, and keeps its digits."""
    return logits.where(truth <= 0.5, -logits)


def _log_partition(theta: Tensor) -> Tensor:
    return -F.logsigmoid(-theta).sum(-1)


def _loss(theta: Tensor, truth: Tensor) -> Tensor:
    return _log_partition(theta) - (truth.where(truth <= 0.5, 1 - truth) * theta).sum(-1)


def _entropy(truth: Tensor) -> Tensor:
    both = torch.cat([truth, 1 - truth], -1)
    return -(both * both.where(both > 0, 1).log()).sum(-1) + 0.0  # never -0


def _from_run(run: Predictions, options: Mapping[str, Any]) -> tuple[Tensor, Arguments]:
    return run.outputs, {"target": run.expected_values()}


BERNOULLI = Family(natural=_log_odds_of_error, log_partition=_log_partition, loss=_loss, noise=_entropy)
SPEC = LossSpec(
    name="binary_cross_entropy",
    label="binary cross-entropy (nats)",
    function=binary_cross_entropy,
    prepare=prepare,
    why_not=needs_output("binary_logits", "binary cross-entropy"),
    from_run=_from_run,
    placeholder_target=zeros_like_a_member,
    neutral=(0, (-1e4,)),
    running_losses=BERNOULLI.running_losses,
)
