"""The decomposition of binary cross-entropy, for one label or several."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import inputs
from ..call import shared_options
from ..compute import decompose
from ..prepared import Inputs, Kind
from ..spec import LossSpec, needs_output, zeros_like_a_member
from ..terms import Decomposition
from .bregman import Family, bregman_inputs, read_values

_CERTAIN = -1e4  # a logit that adds nothing to any term beside the label 0


def binary_cross_entropy(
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
    """Split binary cross-entropy, in nats, summed over labels and averaged over points. Differentiable.

    With q a member's sigmoid, q* the sigmoid of the members' mean logit and f the probability of the label:
    ``bias = KL(f ‖ q*)``, ``variance = mean KL(q* ‖ q)`` and ``noise = H(f)``.

    ``logits`` is ``(members, points)`` or ``(members, points, labels)``. ``target`` has the shape of one member's
    logits, and holds 0 and 1 or true probabilities. The other arguments are those of ``cross_entropy``. By default,
    logits that all lie between 0 and 1 are refused, as they look like probabilities.

    >>> binary_cross_entropy(torch.tensor([[2.0], [-2.0]]), torch.tensor([1]), unbiased=False).bias
    tensor(0.6931)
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
    if validate and not from_logits:
        _check_meaning(logits, from_logits)
    family = BERNOULLI if from_logits or from_logits is None else replace(BERNOULLI, natural=_from_probabilities)
    return bregman_inputs(family, kind, logits, truth.to(dtype), groups, unbiased, dtype)


def _check_meaning(outputs: Tensor, from_logits: bool | None) -> None:
    if from_logits is None:
        values = inputs.sample_points(outputs)
        if (values > 0).any() and ((values >= 0) & (values <= 1) | (values == _CERTAIN)).all():
            raise ValueError(
                "logits are needed, but the outputs all lie between 0 and 1, as probabilities do. Pass "
                "from_logits=False if that is what they are, and else from_logits=True"
            )
    elif at := inputs.first_where((outputs <= 0) | (outputs >= 1)):
        raise ValueError(
            "with from_logits=False, predictions must be probabilities strictly between 0 and 1, so that their logits "
            f"are finite, but member {at[0]} has {outputs[at].item():g} at point {at[1]}; clamp them, or pass logits"
        )


def _from_probabilities(probabilities: Tensor, truth: Tensor) -> Tensor:
    return _log_odds_of_error(probabilities.logit(), truth)


def _log_odds_of_error(logits: Tensor, truth: Tensor) -> Tensor:
    """Return the log odds of the less likely label, so that A keeps its digits where members are sure and right."""
    return logits.where(truth <= 0.5, -logits)


def _log_partition(theta: Tensor) -> Tensor:
    return -F.logsigmoid(-theta).sum(-1)


def _loss(theta: Tensor, truth: Tensor) -> Tensor:
    return _log_partition(theta) - (truth.where(truth <= 0.5, 1 - truth) * theta).sum(-1)


def _entropy(truth: Tensor) -> Tensor:
    both = torch.cat([truth, 1 - truth], -1)
    return -(both * both.where(both > 0, 1).log()).sum(-1) + 0.0  # never -0


BERNOULLI = Family(natural=_log_odds_of_error, log_partition=_log_partition, loss=_loss, noise=_entropy)
SPEC = LossSpec(
    name="binary_cross_entropy",
    label="binary cross-entropy (nats)",
    function=binary_cross_entropy,
    prepare=prepare,
    why_not=needs_output("binary_logits", "binary cross-entropy"),
    from_run=lambda run, options: (run.outputs, {"target": run.expected_values(), "from_logits": True}),
    placeholder_target=zeros_like_a_member,
    neutral=(0, (_CERTAIN,)),
    running_losses=BERNOULLI.running_losses,
)
