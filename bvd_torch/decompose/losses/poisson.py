"""The decomposition of Poisson loss."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import inputs
from ..call import shared_options
from ..compute import decompose
from ..prepared import Inputs, Kind
from ..spec import LossSpec, needs_output, zeros_like_a_member
from ..terms import Decomposition
from .bregman import Family, bregman_inputs, read_values


def poisson(
    log_rates: Any,
    counts: Any,
    *,
    log_input: bool | None = None,
    weights: Any = None,
    groups: Any = None,
    clusters: Any = None,
    mask: Any = None,
    ignore_index: int | None = None,
    class_dim: int | None = -1,
    unbiased: bool = True,
    validate: bool = True,
) -> Decomposition:
    """Split Poisson loss, in nats, summed over outputs and averaged over points. Differentiable.

    The loss is half the deviance, ``D(y, λ) = λ − y + y log(y / λ)``: the negative log-likelihood less that of the
    rate λ = y. With λ* the members' geometric mean, ``bias = D(y, λ*)`` and ``variance = mean λ − λ*``.

    ``log_rates`` is ``(members, points)`` or ``(members, points, outputs)``, and ``counts`` has the shape of one
    member's. ``log_input=False`` means that it holds the rates themselves. By default, outputs that look like rates
    are refused: none is negative, and their mean is that of the counts. The other arguments are those of
    ``cross_entropy``.

    >>> poisson(torch.tensor([[1.0], [4.0]]).log(), torch.tensor([2]), unbiased=False).variance
    tensor(0.5000)
    """
    shared = shared_options(weights, groups, clusters, mask, ignore_index, class_dim, unbiased, validate)
    return decompose(SPEC, log_rates, target=counts, log_input=log_input, **shared)


def prepare(
    log_rates: Tensor,
    target: Tensor,
    *,
    log_input: bool | None = None,
    groups: Any = None,
    unbiased: bool = True,
    validate: bool = True,
) -> Inputs:
    log_rates, counts = read_values(log_rates, target, validate)
    if validate:
        inputs.check_not_negative(counts, "counts")
        if not log_input:
            _check_meaning(log_rates, counts, log_input)
    kind = Kind("Poisson", estimate="plug-in", bregman=True, noise_known=False)
    dtype = inputs.working_dtype(log_rates, counts)
    family = POISSON if log_input or log_input is None else replace(POISSON, natural=_log)
    return bregman_inputs(family, kind, log_rates, counts, groups, unbiased, dtype)


def _check_meaning(outputs: Tensor, counts: Tensor, log_input: bool | None) -> None:
    if log_input is None:
        if outputs[:, :1].amin() < 0 or outputs.amin() < 0:
            return
        mean = float(outputs.detach().mean(dtype=torch.float32))
        if 2 / 3 * mean < counts.float().mean() < 3 / 2 * mean:
            raise ValueError(
                f"log rates are needed, but the outputs look like rates: none is negative, and their mean, {mean:.3g}, "
                "is near that of the counts. Pass log_input=False if that is what they are, and else log_input=True"
            )
    elif at := inputs.first_where(outputs <= 0):
        raise ValueError(f"rates must be positive, but member {at[0]} has {outputs[at].item():g} at point {at[1]}")


def _log(rates: Tensor, counts: Tensor) -> Tensor:
    return rates.log()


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
    from_run=lambda run, options: (run.outputs, {"target": run.target, "log_input": True}),
    default_for="log_rate",
    placeholder_target=zeros_like_a_member,
    neutral=(1, (0,)),
    running_losses=POISSON.running_losses,
)
