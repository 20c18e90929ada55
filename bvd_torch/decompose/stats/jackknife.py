"""How the terms move when members are left out: the part of an error bar that needs the predictions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..inputs import widest_dtype
from ..prepared import Prepared, Terms, complete
from .groups import Groups

NAMES = ("loss", "bias", "variance", "noise", "covariance")
LEAST_UNITS = 3
# The out-of-bag term costs the members squared, and this many estimate it well.
_MOST_CROSSED = 256
# The sums of ``MemberSums``, each with the power to which the weights enter it.
_POWERS = {"first": 1, "second": 2, "squares": 2, "scores": 1, "spread": 1, "hidden": 1, "crossed": 1}
NOT_FINITE = "there are no error bars, as a term is infinite or NaN, or its square overflows float64"


class NoErrorBar(ValueError):
    """An error bar cannot be had. The message says why."""


@dataclass(frozen=True)
class MemberSums:
    """Sums over clusters of points, which add up over batches. They are on the host.

    A unit is what the jackknife leaves out. Let d be a term's deviation without that unit at a point, scaled so
    that its squares sum to a variance. Let D be the weighted sum of d in a cluster, and W the cluster's weight.
    ``first`` is Σ D and ``second`` Σ W D, each ``(terms, units)``. ``squares`` is Σ D² over units too, ``(terms,)``.
    ``design`` is equal for results whose units can be paired.

    The rest serve the terms for the pool and for out-of-bag points, and are 0 without groups or a mask. They leave
    out single members, whatever the units are. ``scores`` is Σ D, ``(terms, members)``, and ``spread`` the weighted
    sum of the variance among all members. With C the centred indicator that the mask hides a member at a point,
    ``hidden`` is Σ W C, ``(members,)``, and ``crossed`` is Σ C D, ``(terms, members, members)``. ``cuts`` gives each
    member's group, where the terms are those over fresh training sets.
    """

    first: Tensor
    second: Tensor
    squares: Tensor
    scores: Tensor
    spread: Tensor
    hidden: Tensor
    crossed: Tensor
    degrees: int
    design: str
    cuts: tuple[int, ...]

    def add(self, **sums: Tensor) -> MemberSums:
        return replace(self, **{name: getattr(self, name) + more.cpu().double() for name, more in sums.items()})

    def __add__(self, other: MemberSums) -> MemberSums:
        return self.add(**{name: getattr(other, name) for name in _POWERS})

    def add_clusters(self, deviations: Tensor, weights: Tensor) -> MemberSums:
        """Add clusters, whose D is in ``deviations``, ``(terms, units, clusters)``, and whose W is in ``weights``."""
        second = deviations @ weights.to(deviations)
        return self.add(first=deviations.sum(2), second=second, squares=deviations.square().sum((1, 2)))

    def normalized(self, total: Tensor) -> MemberSums:
        """Rescale the sums as if the weights had been divided by ``total``."""
        return replace(self, **{name: getattr(self, name) / total**power for name, power in _POWERS.items()})

    def interaction(self, shares: Tensor) -> Tensor:
        """Compute Σ (D − W ΣD)², for weights that sum to 1. ``shares`` holds each cluster's W."""
        cross = (self.first * self.second).sum(1)
        return (self.squares - 2 * cross + shares.square().sum() * self.first.square().sum(1)).clamp(min=0)


def _as_matrix(terms: Terms) -> Tensor:
    """Stack the terms of ``NAMES`` along a new first axis."""
    return torch.stack([terms[name] if name in terms else torch.zeros_like(terms["loss"]) for name in NAMES]).detach()


def _count_groups(groups: Groups) -> int:
    """Count the groups that can serve as units. It is 0 where they are too few, and members must serve."""
    usable = 0 if groups.partition is None else int((groups.partition.index.bincount() > groups.unbiased).sum())
    return usable if usable >= LEAST_UNITS else 0


def count_units(groups: Groups) -> int:
    """Count the units of the scarcest kind. Members of different groups overlap, so a group is one unit."""
    if groups.crossing is not None:
        kind = "levels of each factor that varies"
        units = min(groups.crossing.levels[factor] for factor in groups.crossing.factors)
    else:
        kind = "members"
        units = _count_groups(groups) or groups.members
    if units < LEAST_UNITS:
        raise NoErrorBar(f"an error bar over members needs at least {LEAST_UNITS} {kind}, but there are {units}")
    return units


@torch.no_grad()
def _leave_out(part: Prepared, groups: Groups) -> Tensor:
    """Compute the terms without each unit, ``(terms, units, points)``."""
    # The differences between left-out values are small, so they need every digit.
    dtype = widest_dtype(part.predictions)

    def terms(groups: Groups) -> Tensor:
        return _as_matrix(complete(part.formula(replace(part, groups=groups, dtype=dtype))))

    without = replace(groups, leave_out=True)
    values = terms(without)
    if groups.mask is None:
        return values
    # Where a point cannot spare a unit, its terms stay as they are.
    return values.where(without.degrees(values) > 0, terms(groups)[:, None])


def _deviations(left_out: Tensor, weights: Tensor) -> Tensor:
    weights = weights.to(left_out)
    scale = weights * (1 - 1 / left_out.shape[1]) ** 0.5
    return ((left_out - left_out.mean(1, keepdim=True)) * scale).where(weights > 0, 0)


def weighted_deviations(prepared: Prepared, weights: Tensor, at: slice) -> Tensor:
    """Return d times its point's weight, ``(terms, units, points)``, at a slice of the points."""
    part = prepared.select(at)
    groups = part.groups if _count_groups(part.groups) else replace(part.groups, partition=None)
    factors = (0,) if groups.crossing is None else groups.crossing.factors
    return torch.cat([_deviations(_leave_out(part, replace(groups, factor=f)), weights[at]) for f in factors], 1)


def _no_sums(groups: Groups) -> MemberSums:
    """Return the sums over no points."""
    zero = torch.zeros((), dtype=torch.float64, device="cpu")
    grouping = None if groups.partition is None else groups.partition.index.tolist()
    levels = None if groups.crossing is None else groups.crossing.levels
    return MemberSums(
        **dict.fromkeys(_POWERS, zero),
        degrees=count_units(groups) - 1,
        design=f"{groups.members} {grouping} {levels}",
        cuts=tuple(grouping) if grouping and groups.unbiased else (),
    )


def member_scores(prepared: Prepared, weights: Tensor) -> MemberSums:
    """Return the sums that leave out single members, where groups or a mask call for them. The others are 0."""
    sums = _no_sums(prepared.groups)
    if not sums.cuts and prepared.groups.mask is None:
        return sums
    for at in prepared.slices(more=8):
        part = prepared.select(at)
        left_out = _leave_out(part, replace(part.groups, partition=None, crossing=None))
        own = weights[at].to(left_out)
        deviations = _deviations(left_out, own)
        spread = left_out[NAMES.index("variance")].mean(0).where(own > 0, 0)
        sums = sums.add(scores=deviations.sum(2), spread=spread @ own)
        if part.groups.mask is not None:
            visible = part.groups.visible(left_out)
            # Dividing by the share that is visible turns a covariance with C into the effect of the point's row.
            hidden = 1 - visible[:_MOST_CROSSED] / visible.mean(0)
            sums = sums.add(hidden=hidden @ own, crossed=hidden @ deviations[:, :_MOST_CROSSED].mT)
    return sums


def sum_by_cluster(deviations: Callable[[slice], Tensor], slices: Iterable[slice], clusters: Tensor) -> Tensor:
    """Sum the deviations within clusters, which are numbered from 0, giving ``(terms, units, clusters)``."""
    table = None
    for at in slices:
        part = deviations(at).permute(2, 0, 1)
        table = part.new_zeros(int(clusters.max()) + 1, *part.shape[1:]) if table is None else table
        table.index_add_(0, clusters[at].to(part.device), part)
    assert table is not None
    return table.permute(1, 2, 0)


def member_sums(
    prepared: Prepared, weights: Tensor, clusters: Tensor | None, deviations: Callable[[slice], Tensor] | None = None
) -> MemberSums:
    """Run the jackknife with ``weights`` ``(points,)``. Given the ``deviations`` of a difference, sum only those."""
    sums = member_scores(prepared, weights) if deviations is None else _no_sums(prepared.groups)
    deviations = deviations or partial(weighted_deviations, prepared, weights)
    if clusters is not None:
        table = sum_by_cluster(deviations, prepared.slices(more=8), clusters)
        return sums.add_clusters(table, clusters.cpu().bincount(weights.cpu().double()))
    for at in prepared.slices(more=8):
        sums = sums.add_clusters(deviations(at), weights[at])
    return sums


class Jackknife:
    """Holds a result's ``MemberSums``: computed on first use, known already, or refused with a reason."""

    def __init__(self, source: Prepared | MemberSums | str) -> None:
        self.prepared = source if isinstance(source, Prepared) else None
        self._sums = None if isinstance(source, Prepared) else source
        self._mark = None if self.prepared is None else _mark(self.prepared.predictions)

    def detach(self) -> Jackknife:
        return Jackknife(
            self._sums or "detach() let go of the predictions; ask for error bars first, or for over='points'"
        )

    def intact_inputs(self, terms: Tensor, weights: Tensor) -> Prepared | None:
        """Return the inputs, if they were kept and still give ``terms``. An array can change without torch knowing."""
        if self.prepared is None or self._mark is None:
            return None
        with torch.no_grad():
            now = _as_matrix(self.prepared.terms()).cpu().double().where(weights > 0, 0)
        margin = 100 * torch.finfo(self.prepared.dtype).eps * terms.abs().amax(0)
        same = ((now - terms).abs() <= margin).all() and torch.equal(_mark(self.prepared.predictions), self._mark)
        return self.prepared if same else None

    def sums(self, terms: Tensor, weights: Tensor, clusters: Tensor | None) -> MemberSums:
        """Return the sums for a result with these terms at each point, or raise ``NoErrorBar``."""
        if not terms.isfinite().all():
            raise NoErrorBar(NOT_FINITE)
        if self._sums is None:
            prepared = self.intact_inputs(terms, weights)
            if prepared is None:
                raise NoErrorBar("the input was overwritten after the call; ask for error bars before changing it")
            self._sums = member_sums(prepared, weights, clusters)
        if isinstance(self._sums, str):
            raise NoErrorBar(self._sums)
        return self._sums


def _mark(predictions: Tensor) -> Tensor:
    """Sample the values, to show if members trade places at some points and leave the terms alone."""
    step = max(1, predictions.shape[1] // 64)
    return predictions.detach()[:, ::step].flatten(1)[:, :256].nan_to_num()
