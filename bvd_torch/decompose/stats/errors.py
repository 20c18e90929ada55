"""Standard errors, from the terms at each point and the jackknife over members."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..prepared import Points
from .jackknife import LEAST_UNITS, NAMES, NOT_FINITE, MemberSums, NoErrorBar

OVER_POINTS = ("both", "points")
_VARIANCE = NAMES.index("variance")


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
        """Estimate a term's skewness, given its standard error. It matters where clusters leave few draws."""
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
class Scores:
    """What each member contributes to a result, or to a difference of two.

    Attributes:
        pulls: ``(terms, members)``, how far each member pulls each term. Their squares sum to a variance.
        crossed: ``(terms, members, members)``, how one member's rows move another's terms. It is 0 without a mask.
        overlap: the share of the variance that is lost by comparing members of different cuts.
        scatter: the coefficient of variation of the members' shares of the variance, in the result that is subtracted
            (0 if there is none) and in the other.
    """

    pulls: Tensor
    crossed: Tensor
    overlap: float
    scatter: tuple[float, float]

    @classmethod
    def of(cls, sums: MemberSums, values: Tensor, *, signed: bool) -> Scores:
        """Read the scores of a result whose terms have ``values``. A ``signed`` variance has no shares to scatter."""
        variance = float(values[_VARIANCE])
        pulls = -(sums.scores if sums.cuts else sums.first)
        overlap = 0.0
        if sums.cuts and sums.spread > 0 and variance > 0:
            overlap = 1 - float(sums.spread) / variance
            pulls[_VARIANCE] *= variance / sums.spread
        crossed = sums.crossed
        if crossed.ndim:
            kept = len(sums.hidden)
            members = sums.scores.shape[1]
            centred = crossed - sums.hidden[:, None] * sums.scores[:, None, :kept]
            crossed = centred * (members / kept) * (1 - torch.eye(kept, device="cpu"))
        count = len(sums.cuts) or sums.degrees + 1
        deviation = float(pulls[_VARIANCE].norm()) * count**0.5
        mean = abs(variance) + 1e-12 * abs(float(values[0]))  # equal members leave only the loss's rounding
        return cls(pulls, crossed, overlap, (0.0, deviation / mean if mean and not signed else 0.0))

    def __sub__(self, other: Scores) -> Scores:
        overlap = max(self.overlap, other.overlap)
        return Scores(
            self.pulls - other.pulls, self.crossed - other.crossed, overlap, (other.scatter[1], self.scatter[1])
        )

    def __neg__(self) -> Scores:
        return Scores(-self.pulls, -self.crossed, self.overlap, (self.scatter[1], self.scatter[0]))

    def tails(self) -> tuple[float, float]:
        """Return what a long tail adds to the standard error of the variance, below and above.

        Members that are rare and far out are mostly missing from a sample, whose mean and error are then both too
        low. The allowance grows with the furthest member seen, from none at a scatter of ½ to all of it at 1. Its
        factor was chosen by simulating least squares at the interpolation threshold.
        """
        furthest = (-self.pulls[_VARIANCE].min(), self.pulls[_VARIANCE].max())
        below, above = (
            9 * float(pull) * min(max(s - 0.5, 0), 0.5) for pull, s in zip(furthest, self.scatter, strict=True)
        )
        return below, above

    def out_of_bag(self) -> Tensor | float:
        """Return the covariance between points, each of which also trains the members that predict the others."""
        return (self.crossed * self.crossed.mT).sum((1, 2)).clamp(min=0) if self.crossed.ndim else 0.0


@dataclass(frozen=True)
class MemberVariance:
    """Each term's ``variance`` over the members drawn, and the part of it that is their ``interaction`` with points."""

    variance: Tensor
    interaction: Tensor
    degrees: int
    cuts: tuple[int, ...]
    scores: Scores

    @classmethod
    def of(cls, sums: MemberSums, shares: Tensor, scores: Scores) -> MemberVariance:
        return cls(sums.first.square().sum(1), sums.interaction(shares), sums.degrees, sums.cuts, scores)

    @property
    def pool_degrees(self) -> int:
        return len(self.cuts) - len(set(self.cuts))

    def pool(self) -> Tensor:
        """Estimate each term's variance over the choice of pool, which more cuts of this pool do not reduce.

        The members of one cut are independent, so their scatter tells how far a cut's mean would vary over fresh pools.
        The cuts of this pool vary less, and the difference is the pool's. That estimate is noisy, and blind to what
        both halves of a cut share. So it is kept above a bound, which takes the members' scatter to come from their
        rows, as far as the overlap shows that rows matter. See docs/error-bars.md.
        """
        if not self.cuts:
            return torch.zeros_like(self.variance)
        index = torch.tensor(self.cuts, device="cpu")
        sizes = index.bincount().double()
        members = len(index)
        parts = float(sizes.max())
        pulls = self.scores.pulls
        total = members * pulls.square().sum(1)
        by_cut = pulls.new_zeros(len(pulls), len(sizes)).index_add_(1, index, pulls)
        explained = members * (by_cut.square() / sizes).sum(1)
        within = (total - explained) * (members - 1) / self.pool_degrees
        scatter = within.maximum(total)
        if (sizes > 1).sum() < LEAST_UNITS:  # the units are then members, and the cuts too few to compare
            return (scatter / parts - self.variance).clamp(min=0)
        between = explained * (members - 1) / (len(sizes) - 1)
        usual_size = (members - sizes.square().sum() / members) / (len(sizes) - 1)
        matched = (within - between) / usual_size
        unseen = 1 / parts - 1 / members
        from_rows = min(max(self.scores.overlap * (1 - 1 / members) / unseen, 0), 1)  # 1 for a mean of rows
        # A variance depends on the pool most for a learner halfway to such a mean, as the nearest neighbour is. The
        # mean itself averages over so many rows that half of the bound is ample.
        of_variances = min(2 * from_rows, 1, 2 - 1.5 * from_rows)
        shares = pulls.new_tensor([from_rows if name in ("loss", "bias") else of_variances for name in NAMES])
        return matched.maximum(shares * unseen * scatter)


@dataclass(frozen=True)
class Errors:
    """The squared standard error of each term, by source.

    It covers the points if there is an ``influence``, and each independent set of ``members``.
    """

    influence: Tensor | None
    clusters: int
    members: Sequence[MemberVariance]
    over: str

    @property
    def too_narrow(self) -> bool:
        """Whether the members' shares of the variance differ by more than their mean."""
        return any(max(part.scores.scatter) > 1 for part in self.members)

    @property
    def draws(self) -> int:
        """The independent draws behind the errors: clusters, or members where the points are held fixed."""
        return self.members[0].degrees + 1 if self.influence is None else self.clusters

    @cached_property
    def pool(self) -> Tensor:
        if self.over == "pool" and not any(part.cuts for part in self.members):
            raise NoErrorBar(
                "only an unbiased estimate from several groups, such as Disjoint's cuts, has a pool's part"
            )
        return sum((part.pool() for part in self.members if self.over != "members"), _zeros())

    def tails(self, name: str, value: float) -> tuple[float, float]:
        """Return what long tails add to the standard error of a term with this ``value``, below and above."""
        pool = float(self.pool[NAMES.index(name)])
        if name == "bias" and pool:
            # The pool moves the root of the bias, so the interval reaches further from 0, as that of a square does.
            further = pool / (2 * max(abs(value), 2 * pool**0.5))
            return (further, 0.0) if value < 0 else (0.0, further)
        if name not in ("loss", "variance") or self.over == "pool":
            return 0.0, 0.0
        found = [part.scores.tails() for part in self.members]
        # The same members have raised the pool's part, which need not count twice.
        below, above = (max(sum(tails[side] for tails in found) - pool**0.5, 0.0) for side in (0, 1))
        return below, above

    def combined(self) -> tuple[list[float], list[float]]:
        """Return each term's standard error, and its degrees of freedom by Satterthwaite's formula."""
        pool = self.pool
        variance = sum((part.variance for part in self.members if self.over != "pool"), _zeros())
        # For each independent estimate, its value over the root of its degrees of freedom.
        parts = []
        counts = []
        for part in self.members:
            own = [] if self.over == "pool" else [(part.variance, part.degrees)]
            if part.cuts and self.over != "members":
                own.append((part.pool(), part.pool_degrees))
            # Both come from the same members, so they count as one estimate.
            parts.append(sum((value / count**0.5 for value, count in own), _zeros()))
            counts += [count for _, count in own]
        if self.influence is not None:
            clusters = self.clusters
            if clusters < 2:
                raise NoErrorBar(
                    f"an error bar over points needs at least 2 points or clusters, but there is {clusters}"
                )
            inflation = clusters / (clusters - 1)
            over_points = inflation * self.influence.square().sum(1)
            # Both parts hold the interaction of members and points, which must count once.
            both = variance + over_points - sum(inflation * part.interaction for part in self.members)
            variance = torch.stack([both, variance, over_points]).amax(0)
            variance = variance + sum(part.scores.out_of_bag() for part in self.members)
            parts.append(over_points / (clusters - 1) ** 0.5)
            parts += [inflation * part.interaction / (part.degrees * (clusters - 1)) ** 0.5 for part in self.members]
            counts.append(clusters - 1)
        variance = variance + pool
        if not variance.isfinite().all():
            raise NoErrorBar(NOT_FINITE)
        degrees = 1 / (torch.stack(parts) / variance).square().sum(0)
        return variance.sqrt().tolist(), degrees.nan_to_num(0.0).clamp(min=min(counts)).tolist()


def _zeros() -> Tensor:
    return torch.zeros(len(NAMES), dtype=torch.float64, device="cpu")


def check_over(over: str) -> None:
    if over not in ("both", "members", "points", "pool"):
        raise ValueError(f"over must be 'both', 'members', 'points' or 'pool', not {over!r}")
