"""Standard errors, from the terms at each point and the jackknife over members."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..points import Points
from .jackknife import NAMES, NOT_FINITE, MemberSums, NoErrorBar


@dataclass(frozen=True, eq=False)
class Sample:
    """A result's points, in float64 on the host.

    Attributes:
        terms: ``(terms, points)``, and 0 where the weight is.
        weights: they sum to 1.
        clusters: numbered from 0 in the order of their first points. None where each point is its own.
        rounding: the relative precision of the terms.
    """

    terms: Tensor
    weights: Tensor
    clusters: Tensor | None
    rounding: float

    @cached_property
    def values(self) -> Tensor:
        return self.terms @ self.weights

    @cached_property
    def shares(self) -> Tensor:
        """Each cluster's weight."""
        return self._by_cluster(self.weights)

    @cached_property
    def influence(self) -> Tensor:
        """How far each cluster pulls each term from its mean, ``(terms, clusters)``."""
        return self._by_cluster((self.terms - self.values[:, None]) * self.weights)

    def skewness(self, name: str, error: float) -> float:
        """Of a term's estimate, given its standard error. It matters where clusters leave few independent draws."""
        if self.clusters is None or error == 0:
            return 0.0
        return float((self.influence[NAMES.index(name)] / error).pow(3).sum())

    def _by_cluster(self, values: Tensor) -> Tensor:
        if self.clusters is None:
            return values
        return values.new_zeros(*values.shape[:-1], int(self.clusters.max()) + 1).index_add_(-1, self.clusters, values)


def sample_of(terms: Tensor, points: Points) -> Sample:
    weights = points.net_weights()
    weights = torch.ones_like(terms[0]) if weights is None else weights.detach()
    weights = weights.cpu().double()
    return Sample(
        terms=terms.cpu().double().where(weights > 0, 0),
        weights=weights / weights.sum(),
        clusters=None if points.clusters is None else _by_first_point(points.clusters.cpu()),
        rounding=torch.finfo(terms.dtype).eps,
    )


def _by_first_point(clusters: Tensor) -> Tensor:
    names, index = clusters.unique(return_inverse=True)
    places = torch.arange(len(index), device="cpu")
    first = torch.full_like(names, len(index)).scatter_reduce_(0, index, places, "amin")
    return first.argsort().argsort()[index]


@dataclass(frozen=True)
class MemberVariance:
    """Each term's ``variance`` over the members drawn, and the part of it that is their ``interaction`` with points."""

    variance: Tensor
    interaction: Tensor
    degrees: int

    @classmethod
    def of(cls, sums: MemberSums, shares: Tensor) -> MemberVariance:
        return cls(sums.first.square().sum(1), sums.interaction(shares), sums.degrees)


def too_narrow(members: MemberVariance, values: Tensor) -> bool:
    """Whether the members' shares of the variance differ by more than their mean."""
    place = NAMES.index("variance")
    return bool(((members.degrees + 1) * members.variance[place]).sqrt() > values[place].abs() + 1e-12)


def standard_errors(
    influence: Tensor | None, clusters: int, members: Sequence[MemberVariance]
) -> tuple[list[float], list[float]]:
    """Each term's standard error, and its degrees of freedom by Satterthwaite's formula.

    They cover the points if there is an ``influence``, and each independent set of ``members``.
    """
    parts = [(part.variance, part.degrees) for part in members]
    variance = sum((part.variance for part in members), torch.zeros(len(NAMES), dtype=torch.float64, device="cpu"))
    least = min((part.degrees for part in members), default=clusters - 1)
    if influence is not None:
        if clusters < 2:
            raise NoErrorBar(f"an error bar over points needs at least 2 points or clusters, but there is {clusters}")
        inflation = clusters / (clusters - 1)
        over_points = inflation * influence.square().sum(1)
        # Both parts hold the interaction of members and points, which must count once.
        shared = [(inflation * part.interaction, part.degrees * (clusters - 1)) for part in members]
        both = variance + over_points - sum(interaction for interaction, _ in shared)
        variance = torch.stack([both, variance, over_points]).amax(0)
        parts += [(over_points, clusters - 1), *shared]
        least = min(least, clusters - 1)
    if not variance.isfinite().all():
        raise NoErrorBar(NOT_FINITE)
    degrees = 1 / torch.stack([(part / variance) ** 2 / count for part, count in parts]).sum(0)
    return variance.sqrt().tolist(), degrees.nan_to_num(0.0).clamp(min=least).tolist()


def check_over(over: str) -> None:
    if over not in ("both", "members", "points"):
        raise ValueError(f"over must be 'both', 'members' or 'points', not {over!r}")
