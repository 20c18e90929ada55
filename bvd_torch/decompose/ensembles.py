"""What an ensemble of k members gains over one of them, from seeded random subsets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, prod

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .stats.groups import Crossing

# From ``(k, points, ...)`` and the target, the loss of the first member, of the first two, and so on: ``(k, points)``.
RunningLosses = Callable[[Tensor, Tensor], Tensor]

# Ensembles times points. Large ensembles are fewer, so that the work stays bounded, but never below the last number.
_MOST_DRAWS = 2**18
_FEWEST_ENSEMBLES = 16
_WORK = 2**25
_CHUNK = 2**21
_DIAGONALS = 256


def any_members(members: int) -> Tensor:
    """Return one row of all members. Here and below, each row holds members that may form an ensemble."""
    return torch.arange(members, device="cpu")[None]


def differing_only_in(crossing: Crossing, factor: int) -> Tensor:
    """Return rows of the members that share every factor but one."""
    grid = torch.arange(prod(crossing.levels), device="cpu").view(crossing.levels)
    return grid.movedim(factor, -1).reshape(-1, crossing.levels[factor])


def sharing_nothing(crossing: Crossing) -> Tensor:
    """Return diagonals of the shuffled crossing, in which every member stands equally often."""
    generator = torch.Generator().manual_seed(0)
    grid = torch.arange(prod(crossing.levels), device="cpu").view(crossing.levels)
    factors = crossing.factors
    length = min(crossing.levels[factor] for factor in factors)
    rows = []
    for _ in range(ceil(_DIAGONALS / grid.numel())):
        for factor in factors:
            grid = grid.index_select(factor, torch.randperm(crossing.levels[factor], generator=generator, device="cpu"))
        rows.append(torch.stack([grid.roll([step] * len(factors), factors).flatten() for step in range(length)], 1))
    return torch.cat(rows)


def running_mean(values: Tensor) -> Tensor:
    """Return the mean of the first member, of the first two, and so on."""
    return values.cumsum(0) / torch.arange(1, len(values) + 1, device=values.device).view(-1, *[1] * (values.ndim - 1))


def mean_score_errors(scores: Tensor, truth: Tensor) -> Tensor:
    """Return the running zero-one losses of ensembles that average their scores. Ties are shared evenly."""
    sums = scores.cumsum(0)
    leading = sums == sums.amax(-1, keepdim=True)
    if truth.is_floating_point():
        return 1 - (leading * truth).sum(-1) / leading.sum(-1)
    return 1 - leading.gather(-1, truth.expand(len(sums), -1, -1)).double().mean(-1) / leading.sum(-1)


def with_mean_probabilities(running_losses: RunningLosses, binary: bool) -> RunningLosses:
    """Turn a loss on logits into that of ensembles that average their probabilities."""

    def losses(logits: Tensor, truth: Tensor) -> Tensor:
        if binary:
            combined = logsigmoid(logits).logcumsumexp(0) - logsigmoid(-logits).logcumsumexp(0)
        else:
            combined = logits.log_softmax(-1).logcumsumexp(0)
        return torch.cat([running_losses(ensemble[None], truth) for ensemble in combined])

    return losses


@dataclass(frozen=True, eq=False)
class Gains:
    """A gain is the mean loss of an ensemble's k members less the loss of the ensemble, for each k from 1.

    ``at_points`` is ``(k, points)``, and NaN where k members cannot be found. ``spread`` is ``(k,)``: the variance,
    over the ensembles that were tried, of their mean loss.
    """

    at_points: Tensor
    spread: Tensor


def gains(
    running_losses: RunningLosses,
    predictions: Tensor,
    truth: Tensor,
    mask: Tensor | None,
    candidates: Tensor,
    size: int,
) -> Gains:
    """Try ensembles of up to ``size`` members from the rows of ``candidates``, each at every point."""
    points = predictions.shape[1]
    own = torch.cat([running_losses(member[None], truth) for member in predictions]).double()
    cost = size * predictions[0, 0].numel()
    wanted = max(_FEWEST_ENSEMBLES, min(_MOST_DRAWS, _WORK // cost) // points)
    ensembles = _shuffles(candidates, wanted, size if mask is None else candidates.shape[1]).to(predictions.device)
    totals, counts = own.new_zeros(2, size, points)
    losses, scored = own.new_zeros(2, size, len(ensembles))
    step = max(1, _CHUNK // max(cost, ensembles.shape[1]))
    for start in range(0, len(ensembles) * points, step):
        cases = torch.arange(start, min(start + step, len(ensembles) * points), device=own.device)
        which, at = cases // points, cases % points
        members = ensembles[which].T
        valid = torch.ones_like(members, dtype=torch.bool)
        if mask is not None:  # at each point, the members that count come first
            valid, order = mask[members, at].sort(dim=0, descending=True, stable=True)
            members, valid = members.gather(0, order[:size]), valid[:size]
        loss = running_losses(predictions[members, at], truth[at]).double()
        totals.index_add_(1, at, (running_mean(own[members, at]) - loss).where(valid, 0))
        counts.index_add_(1, at, valid.double())
        losses.index_add_(1, which, loss.where(valid, 0))
        scored.index_add_(1, which, valid.double())
    return Gains(totals / counts, (losses / scored).var(1))


def _shuffles(candidates: Tensor, wanted: int, length: int) -> Tensor:
    """Shuffle each row equally often, and cut it into ensembles of ``length``, so that there are ``wanted`` or more."""
    cuts = candidates.shape[1] // length
    rows = candidates.repeat(ceil(wanted / (cuts * len(candidates))), 1)
    order = torch.rand(rows.shape, generator=torch.Generator().manual_seed(0), device="cpu").argsort(1)
    return rows.gather(1, order[:, : cuts * length]).reshape(-1, length)


def variance_over_points(values: Tensor, clusters: Tensor | None) -> Tensor:
    """Return the sampling variance of each row's mean of ``(rows, points)``, in which NaN does not count."""
    known = ~values.isnan()
    pulls = (values - values.nanmean(1, keepdim=True)).where(known, 0) / known.sum(1, keepdim=True)
    if clusters is not None:
        names, index = clusters.unique(return_inverse=True)
        pulls = pulls.new_zeros(len(pulls), len(names)).index_add_(1, index, pulls)
    return pulls.square().sum(1) * pulls.shape[1] / (pulls.shape[1] - 1)
