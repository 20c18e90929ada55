"""What an ensemble of k members gains over one of them, from seeded random subsets."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

import torch
from torch import Tensor

from .prepared import Inputs
from .stats.groups import Crossing

# From ``(k, points, ...)`` and the target, the loss of the first member, of the first two, and so on: ``(k, points)``.
RunningLosses = Callable[[Tensor, Tensor], Tensor]

# The ensembles to try in all, over every point. Large ones are fewer, down to the second number.
_MOST_DRAWS = 2**18
_FEWEST_DRAWS = 2**14
_WORK = 2**25
_CHUNK = 2**21
_DIAGONALS = 256


def any_members(members: int) -> Tensor:
    """Here and below, each row holds members that may form an ensemble."""
    return torch.arange(members)[None]


def differing_only_in(crossing: Crossing, factor: int) -> Tensor:
    grid = torch.arange(prod(crossing.levels)).view(crossing.levels)
    return grid.movedim(factor, -1).reshape(-1, crossing.levels[factor])


def sharing_nothing(crossing: Crossing) -> Tensor:
    """Diagonals of the shuffled crossing, in which every member stands equally often."""
    generator = torch.Generator().manual_seed(0)
    grid = torch.arange(prod(crossing.levels)).view(crossing.levels)
    factors = crossing.factors
    length = min(crossing.levels[factor] for factor in factors)
    rows = []
    for _ in range(-(-_DIAGONALS // grid.numel())):
        for factor in factors:
            grid = grid.index_select(factor, torch.randperm(crossing.levels[factor], generator=generator))
        rows.append(torch.stack([grid.roll([step] * len(factors), factors).flatten() for step in range(length)], 1))
    return torch.cat(rows)


def gains(running_losses: RunningLosses, prepared: Inputs, points: Tensor, candidates: Tensor, largest: int) -> Tensor:
    """For k from 1 to ``largest``, the mean loss of an ensemble's k members less the loss of the ensemble.

    Ensembles come from the rows of ``candidates``, and are scored at ``points``. NaN where k members cannot be found.
    """
    predictions = prepared.compress(prepared.predictions)
    truth = prepared.truth[0]
    own = torch.cat([running_losses(member[None], truth) for member in predictions]).double()
    size = min(largest, candidates.shape[1])
    cuts = candidates.shape[1] // size  # one shuffle of a row gives this many ensembles
    cost = size * predictions[0, 0].numel()
    draws = min(_MOST_DRAWS, max(_FEWEST_DRAWS, _WORK // cost))
    generator = torch.Generator().manual_seed(0)
    sizes = torch.arange(1, size + 1)[:, None]
    totals = torch.zeros(largest, dtype=torch.float64)
    counts = torch.zeros(largest, dtype=torch.float64)
    for visits in _visits(len(candidates) * len(points), draws // cuts, generator).split(
        max(1, _CHUNK // (cost * cuts))
    ):
        at = points[visits % len(points)]
        rows = candidates[visits // len(points)]
        mask = prepared.groups.mask
        visible = torch.ones_like(rows, dtype=torch.bool) if mask is None else mask[rows, at[:, None]]
        order = torch.rand(rows.shape, generator=generator).where(visible, 2).argsort(1)[:, : cuts * size]
        members = rows.gather(1, order).reshape(-1, size).T
        valid = visible.gather(1, order).reshape(-1, size).T
        at = at.repeat_interleave(cuts)
        gain = own[members, at].cumsum(0) / sizes - running_losses(predictions[members, at], truth[at])
        # Each point counts once, however many ensembles its mask allows.
        allowed = valid.view(size, -1, cuts).sum(2)
        totals[:size] += (gain.where(valid, 0).view(size, -1, cuts).sum(2) / allowed.clamp(min=1)).sum(1)
        counts[:size] += (allowed > 0).sum(1)
    return totals / counts


def _visits(cases: int, wanted: int, generator: torch.Generator) -> Tensor:
    """Each case equally often, or a random sample of them if there are more than ``wanted``."""
    if cases > wanted:
        return torch.randint(cases, (max(wanted, 1),), generator=generator)
    return torch.arange(cases).repeat(-(-wanted // cases))
