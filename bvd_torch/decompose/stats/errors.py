"""Standard errors, from the terms at each point and the jackknife over members."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..prepared import Kind, Points
from .intervals import Estimate, Range
from .jackknife import LEAST_UNITS, NAMES, NOT_FINITE, MemberSums, NoErrorBar

OVER_POINTS = ("both", "points")
_VARIANCE = NAMES.index("variance")
# A standard error below this share of its term is left by averaging equal numbers in float64, and is 0.
_ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class Sample:
    """The points of a result, or of a ``difference`` of two, in float64 on the host.

    Attributes:
        terms: ``(terms, points)``, and 0 where the weight is.
        values: their weighted means.
        weights, shares: each point's weight, and each cluster's. Both sum to 1.
        clusters: numbered from 0 in the order of their first points. None where each point is its own.
        influence: ``(terms, clusters)``, how far each cluster pulls each term from its mean.
        sizes, rounding: each term's largest magnitude at a point, and its relative precision.
    """

    terms: Tensor
    values: Tensor
    weights: Tensor
    shares: Tensor
    clusters: Tensor | None
    influence: Tensor
    sizes: Tensor
    rounding: float
    difference: bool = False

    @classmethod
    def of(cls, terms: Tensor, points: Points) -> Sample:
        rounding = torch.finfo(terms.dtype).eps
        weights = points.net_weights(terms.device).detach().cpu().double()
        terms = terms.cpu().double().where(weights > 0, 0)
        weights = weights / weights.sum()
        values = terms @ weights
        clusters, shares, influence = None, weights, (terms - values[:, None]) * weights
        if points.clusters is not None:
            clusters = _by_first_point(points.clusters.cpu())
            shares = clusters.bincount(weights)
            influence = terms.new_zeros(len(terms), len(shares)).index_add_(1, clusters, influence)
        return cls(terms, values, weights, shares, clusters, influence, terms.abs().amax(1), rounding)

    def __sub__(self, other: Sample) -> Sample:
        return Sample(
            terms=self.terms - other.terms,
            values=self.values - other.values,
            weights=(self.weights + other.weights) / 2,
            shares=(self.shares + other.shares) / 2,
            clusters=other.clusters,
            influence=self.influence - other.influence,
            sizes=self.sizes.maximum(other.sizes),
            rounding=max(self.rounding, other.rounding),
            difference=True,
        )


def _by_first_point(clusters: Tensor) -> Tensor:
    names, index = clusters.unique(return_inverse=True)
    places = torch.arange(len(index), device="cpu")
    first = torch.full_like(names, len(index)).scatter_reduce_(0, index, places, "amin")
    return first.argsort().argsort()[index]


@dataclass(frozen=True)
class MemberErrors:
    """What one independent set of members adds to the errors of a result, or of a difference of two.

    Attributes:
        deviations: ``(terms, units)``, from the jackknife. Their squares sum to the ``variance`` over the members.
        interaction: the part of that variance which is the members' interaction with the points.
        degrees, cuts: as in ``MemberSums``.
        pulls: ``(terms, members)``, how far each single member pulls each term. Their squares sum to a variance.
        crossed: ``(terms, members, members)``, how one member's rows move another's terms. It is 0 without a mask.
        overlap: the share of the variance that is lost by comparing members of different cuts.
        scatter: the coefficient of variation of the members' shares of the variance, in the result that is subtracted
            (0 if there is none) and in the other.
    """

    deviations: Tensor
    interaction: Tensor
    degrees: int
    cuts: tuple[int, ...]
    pulls: Tensor
    crossed: Tensor
    overlap: float
    scatter: tuple[float, float]

    @classmethod
    def of(cls, sums: MemberSums, sample: Sample, kind: Kind) -> MemberErrors:
        variance = float(sample.values[_VARIANCE])
        pulls = -(sums.scores if sums.cuts else sums.first)
        overlap = 0.0
        if sums.cuts and sums.spread > 0 and variance > 0:
            overlap = 1 - float(sums.spread) / variance
            pulls[_VARIANCE] *= variance / sums.spread
        crossed = sums.crossed
        if crossed.ndim:
            kept = len(sums.hidden)
            centred = crossed - sums.hidden[:, None] * sums.scores[:, None, :kept]
            crossed = centred * (sums.scores.shape[1] / kept) * (1 - torch.eye(kept, device="cpu"))
        deviation = float(pulls[_VARIANCE].norm()) * (len(sums.cuts) or sums.degrees + 1) ** 0.5
        mean = abs(variance) + 1e-12 * abs(float(sample.values[0]))  # equal members leave only the loss's rounding
        signed = kind.limits_of("variance")[0] < 0  # such a variance has no shares to scatter
        scatter = (0.0, deviation / mean if mean and not signed else 0.0)
        interaction = sums.interaction(sample.shares)
        return cls(sums.first, interaction, sums.degrees, sums.cuts, pulls, crossed, overlap, scatter)

    def __neg__(self) -> MemberErrors:
        """Return the errors of a result that is subtracted, where only the side of the long tail changes."""
        return replace(self, pulls=-self.pulls, scatter=(self.scatter[1], self.scatter[0]))

    def minus(self, other: MemberErrors, interaction: Tensor) -> MemberErrors:
        """Return the errors of a difference between paired members, given its ``interaction`` with the points."""
        return replace(
            self,
            deviations=self.deviations - other.deviations,
            interaction=interaction,
            pulls=self.pulls - other.pulls,
            crossed=self.crossed - other.crossed,
            overlap=max(self.overlap, other.overlap),
            scatter=(other.scatter[1], self.scatter[1]),
        )

    @property
    def variance(self) -> Tensor:
        return self.deviations.square().sum(1)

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
        index = torch.tensor(self.cuts, device="cpu")
        sizes = index.bincount().double()
        members = len(index)
        parts = float(sizes.max())
        pulls = self.pulls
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
        from_rows = min(max(self.overlap * (1 - 1 / members) / unseen, 0), 1)  # 1 for a mean of rows
        # A variance depends on the pool most for a learner halfway to such a mean, as the nearest neighbour is. The
        # mean itself averages over so many rows that half of the bound is ample.
        of_variances = min(2 * from_rows, 1, 2 - 1.5 * from_rows)
        shares = pulls.new_tensor([from_rows if name in ("loss", "bias") else of_variances for name in NAMES])
        return matched.maximum(shares * unseen * scatter)

    def long_tails(self) -> tuple[float, float]:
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


def estimate_terms(
    kind: Kind, sample: Sample, members: Sequence[MemberErrors], over: str, varying: Collection[str]
) -> dict[str, Estimate]:
    """Estimate each term with its error. Those that are not ``varying`` hold by definition, or were stated."""
    if over == "pool" and not any(part.cuts for part in members):
        raise NoErrorBar("over='pool' needs an unbiased estimate from several groups, such as Disjoint's cuts")
    errors, degrees, pools = _combine(sample, members, over).tolist()
    sizes = sample.sizes.tolist()
    if kind.bregman and not sample.difference and sizes[_VARIANCE] <= 4 * sample.rounding * sizes[0]:
        sizes[_VARIANCE] = 4 * sizes[0]  # equal members leave only rounding, at the size of the loss
    over_points = over in OVER_POINTS
    estimates = {}
    for at, (name, value) in enumerate(zip(NAMES, sample.values.tolist(), strict=True)):
        least, most = kind.limits_of(name)
        found = Estimate(
            value=value,
            error=0.0 if errors[at] <= _ROUNDING * abs(value) else errors[at],
            degrees=degrees[at],
            limits=(least - most, most - least) if sample.difference else (least, most),
            tails=_tails(name, value if sample.difference else max(value, 0), pools[at], members, over),
            too_narrow=any(max(part.scatter) > 1 for part in members),
            constant=name in varying and errors[at] <= sample.rounding * sizes[at],
            draws=int(sample.shares.count_nonzero()) if over_points else members[0].degrees + 1,
            largest_loss=sizes[0],
        )
        if not sample.difference:
            # Skewness matters where clusters leave few draws.
            skewed = name == "bias" and over_points and sample.clusters is not None and found.error > 0
            found = replace(
                found,
                log_scale=name in ("loss", "variance") and least == 0,
                skewness=float((sample.influence[at] / found.error).pow(3).sum()) if skewed else 0.0,
                points=int(sample.weights.count_nonzero()) if over_points and name in varying else 0,
            )
        estimates[name] = found
    return estimates


def _combine(sample: Sample, members: Sequence[MemberErrors], over: str) -> Tensor:
    """Return each term's standard error, its degrees of freedom by Satterthwaite's formula, and the pool's variance."""
    variance = pool = torch.zeros_like(sample.values)
    # For each independent estimate of a variance, its value over the root of its degrees of freedom.
    parts = []
    counts = []
    for part in members:
        own = torch.zeros_like(variance)  # both come from the same members, so they count as one estimate
        if over != "pool":
            variance = variance + part.variance
            own += part.variance / part.degrees**0.5
            counts.append(part.degrees)
        if over != "members" and part.cuts:
            of_pool = part.pool()
            pool = pool + of_pool
            own += of_pool / part.pool_degrees**0.5
            counts.append(part.pool_degrees)
        parts.append(own)
    if over in OVER_POINTS:
        clusters = int(sample.shares.count_nonzero())
        if clusters < 2:
            raise NoErrorBar(f"an error bar over points needs at least 2 points or clusters, but there is {clusters}")
        inflation = clusters / (clusters - 1)
        over_points = inflation * sample.influence.square().sum(1)
        # Both parts hold the interaction of members and points, which must count once.
        both = variance + over_points - sum(inflation * part.interaction for part in members)
        variance = torch.stack([both, variance, over_points]).amax(0) + sum(part.out_of_bag() for part in members)
        parts.append(over_points / (clusters - 1) ** 0.5)
        parts += [inflation * part.interaction / (part.degrees * (clusters - 1)) ** 0.5 for part in members]
        counts.append(clusters - 1)
    variance = variance + pool
    if not variance.isfinite().all():
        raise NoErrorBar(NOT_FINITE)
    degrees = 1 / (torch.stack(parts) / variance).square().sum(0)
    return torch.stack([variance.sqrt(), degrees.nan_to_num(0.0).clamp(min=min(counts)), pool])


def _tails(name: str, value: float, pool: float, members: Sequence[MemberErrors], over: str) -> Range:
    """Return what long tails add to the standard error of a term with this ``value``, below and above."""
    if name == "bias" and pool:
        # The pool moves the root of the bias, so the interval reaches further from 0, as that of a square does.
        further = pool / (2 * max(abs(value), 2 * pool**0.5))
        return (further, 0.0) if value < 0 else (0.0, further)
    if name not in ("loss", "variance") or over == "pool":
        return 0.0, 0.0
    found = [part.long_tails() for part in members]
    # The same members have raised the pool's part, which need not count twice.
    below, above = (max(sum(tails[side] for tails in found) - pool**0.5, 0.0) for side in (0, 1))
    return below, above
