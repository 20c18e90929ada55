"""The decomposition of Poisson loss."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .. import inputs
from ..compute import decompose
from ..prepared import Inputs, Kind
from ..spec import LossSpec, needs_output, outputs_and_labels, zeros_like_a_member
from ..terms import Decomposition
from .bregman import Family, bregman_inputs, read_values


def poisson(
    log_rates: Any,
    counts: Any,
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
    """Split Poisson loss, in nats, summed over outputs and averaged over points. Differentiable.

    The loss is half the deviance, ``D(y, λ) = λ − y + y log(y / λ)``: the negative log-likelihood less that of the
    rate λ = y. With λ* the members' geometric mean, ``bias = D(y, λ*)`` and ``variance = mean λ − λ*``.

    ``log_rates`` is ``(members, points)`` or ``(members, points, outputs)``, and ``counts`` has the shape of one
    member's. The other arguments are those of ``cross_entropy``.

    >>> poisson(torch.tensor([[1.0], [4.0]]).log(), torch.tensor([2])).variance
    tensor(0.5000)
    """
    return decompose(
        SPEC,
        log_rates,
        target=counts,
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
    log_rates: Tensor, target: Tensor, *, groups: Any = None, unbiased: bool = False, validate: bool = True
) -> Inputs:
    log_rates, counts = read_values(log_rates, target, validate)
    if validate:
        inputs.check_not_negative(counts, "counts")
    kind = Kind("Poisson", estimate="plug-in", bregman=True, noise_known=False)
    dtype = inputs.working_dtype(log_rates, counts)
    return bregman_inputs(POISSON, kind, log_rates, counts, groups, unbiased, dtype)


def _natural(log_rates: Tensor, counts: Tensor) -> Tensor:
    return log_rates


def _log_partition(log_rates: Tensor) -> Tensor:
    return log_rates.exp().sum(-1)


def _loss(log_rates: Tensor, counts: Tensor) -> Tensor:
    counts = counts.to(log_rates.dtype)
    return (log_rates.exp() - counts + counts * (counts.where(counts > 0, 1).log() - log_rates)).sum(-1)


POISSON = Family(natural=_natural, log_partition=_log_partition, loss=_loss, float64=True)
SPEC = LossSpec(
    name="poisson",
    label="half Poisson deviance (nats)",
    function=poisson,
    prepare=prepare,
    why_not=needs_output("log_rate", "Poisson loss"),
    from_run=outputs_and_labels,
    default_for="log_rate",
    placeholder_target=zeros_like_a_member,
    neutral=(1, (0,)),
    running_losses=POISSON.running_losses,
)
