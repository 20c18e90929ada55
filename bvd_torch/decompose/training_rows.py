"""What members say of the rows of their pool: which labels look wrong, and which rows are memorised or influential.

``seen`` and ``unseen`` are boolean ``(members, rows)``: where a member trained on a row, and where it trained on
neither the row nor its cluster.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .stats.groups import Partition, one_set

# Iglewicz and Hoaglin's bound on a robust z-score, and the factor that makes a median deviation a normal one's.
_OUTLIER = 3.5
_MAD_TO_DEVIATION = 1.4826
# The pairs that the false discovery rate is worked out on. Leaving out weaker ones can only raise a q-value.
_MOST_PAIRS = 2**20
_ELEMENTS = 2**21


def mean_where(values: Tensor, counted: Tensor) -> Tensor:
    """Average ``(members, rows, ...)`` over the members that count at each row. It is NaN where none does."""
    counted = counted.view(*counted.shape, *[1] * (values.ndim - 2))
    return values.where(counted, 0).sum(0, dtype=torch.float64) / counted.sum(0)


def leading_rival(rivals: Tensor, probabilities: Tensor, unseen: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return each row's most probable other class, and its mean probability among the members that did not see it.

    ``rivals`` and ``probabilities`` are ``(members, rows, k)``. A class outside a member's k rivals counts as 0.
    """
    step = max(1, _ELEMENTS // max(classes, len(rivals)))
    found = []
    for start in range(0, rivals.shape[1], step):
        at = slice(start, start + step)
        weights = (probabilities[:, at].float() * unseen[:, at, None]).transpose(0, 1).flatten(1)
        index = rivals[:, at].long().transpose(0, 1).flatten(1)
        found.append(weights.new_zeros(len(weights), classes).scatter_add_(1, index, weights).max(1))
    return torch.cat([top.indices for top in found]), torch.cat([top.values for top in found]) / unseen.sum(0)


def suspect_labels(labels: Tensor, own: Tensor, rival: Tensor, rival_probability: Tensor, classes: int) -> Tensor:
    """Flag rows by confident learning (Northcutt et al. 2021). ``own`` is the mean probability of each row's label.

    A row is suspect if another class is its most probable, and is as probable as that class is on average at the
    rows that are labelled with it.
    """
    known = ~own.isnan()
    sums = own.new_zeros(classes).index_add_(0, labels[known], own[known])
    thresholds = sums / labels[known].bincount(minlength=classes)
    # Rivals' probabilities are stored in half precision, and must not miss a threshold by their rounding.
    return (rival_probability > own) & (rival_probability >= thresholds[rival] * (1 - 2**-10))


def outlying_residuals(residuals: Tensor) -> Tensor:
    """Flag the rows of ``(rows, outputs)`` that lie over 3.5 robust standard deviations from an output's median."""
    distances = (residuals - residuals.nanquantile(0.5, 0)).abs()
    deviation = _MAD_TO_DEVIATION * distances.nanquantile(0.5, 0)
    # Where most rows are fitted exactly, the median says nothing of the rest.
    deviation = deviation.where(deviation > 1e-6 * distances.nanmean(0), distances.square().nanmean(0).sqrt())
    return (distances > _OUTLIER * deviation).any(1)


def memorisation(scores: Tensor, seen: Tensor, unseen: Tensor, *, accuracy: bool) -> tuple[Tensor, Tensor]:
    """Return the mean score of the members that saw a row less that of the others, and its standard error.

    That is Feldman and Zhang's (2020) estimate. For an ``accuracy`` the error is Agresti and Caffo's, which stays
    above 0 where all members agree. Otherwise it is Welch's.
    """
    means = []
    variances = []
    for counted in (seen, unseen):
        count = counted.sum(0)
        mean = mean_where(scores, counted)
        if accuracy:
            share = (mean * count + 1) / (count + 2)
            variances.append(share * (1 - share) / (count + 2))
        else:
            variances.append(mean_where((scores - mean).square(), counted) / (count - 1))
        means.append(mean)
    return means[0] - means[1], (variances[0] + variances[1]).sqrt()


@dataclass(frozen=True, eq=False)
class Pairs:
    """The influential pairs of a row and a point. Each field is ``(pairs,)``."""

    row: Tensor
    point: Tensor
    influence: Tensor
    stderr: Tensor
    q_value: Tensor


@dataclass(frozen=True, eq=False)
class Design:
    """The members have ``included`` these rows, ``(members, rows)``: independently, unless they have ``groups``."""

    included: Tensor
    groups: Partition | None = None

    @property
    def sets(self) -> Partition:
        return self.groups or one_set(len(self.included))

    def centre(self, values: Tensor, visible: Tensor | None = None) -> Tensor:
        """Take from ``(members, n)`` the mean of each group's visible members, and put 0 at the others."""
        visible = torch.ones_like(values[:, :1], dtype=torch.bool) if visible is None else visible
        means = self.sets.total(values.where(visible, 0)) / self.sets.total(visible.to(values.dtype)).clamp(min=1)
        return (values - means).where(visible, 0)

    def weights(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return c, and the weights of s² in the realised variance and in that over shufflings."""
        centred = self.centre(self.included.float())
        sizes = self.sets.total(torch.ones_like(centred[:, :1]))
        squares = centred.square() / (sizes - 1).clamp(min=1)
        return centred, squares * sizes, self.sets.total(squares)


class TooFewMembers(ValueError):
    """Even a perfect effect could not be told from noise. It would take ``factor`` times the members."""

    def __init__(self, factor: float) -> None:
        super().__init__(factor)
        self.factor = factor


def influential_pairs(design: Design, scores: Tensor, visible: Tensor | None, rate: float) -> Pairs:
    """Find pairs at a false discovery ``rate``, by Benjamini and Hochberg's method, a block of pairs at a time.

    ``scores`` is ``(members, points)``, and ``visible`` is false where a member does not count at a point.

    Let c be a member's indicator of a row and s its score at a point, each less the mean of the member's group. A
    pair's influence is the slope Σ c s / Σ c² (Feldman and Zhang 2020). It is tested by z = Σ c s / √V, where V is the
    larger of the sum's variance over shufflings of each group and its realised variance. For disjoint halves the two
    are equal, and a score of 0 or 1 gives McNemar's statistic. Unlike Student's t, this z has no heavier tails than a
    normal one where scores seldom change or rows are seldom drawn, which matters at the p-values that millions of
    pairs need.
    """
    centred = design.centre(scores.double(), visible)
    # Equal scores leave only rounding, which a z would take for an effect.
    sizes = centred.abs().amax(0)
    points = (sizes > 1e-6 * scores.nan_to_num().abs().amax(0)).nonzero()[:, 0]
    centred = (centred / sizes)[:, points].float()
    indicators, realised, shuffled = design.weights()
    tests = max(1, int(indicators.any(0).sum()) * len(points))

    def variance(total: Tensor, other: Tensor) -> Tensor:
        return total.maximum(other).clamp_(min=1e-20)

    squares = indicators.square()
    best = float((squares.sum(0).square() / variance((realised * squares).sum(0), (shuffled * squares).sum(0))).max())
    if best < (needed := _z_of(rate / tests) ** 2):
        raise TooFewMembers(needed / best if best else math.inf)

    least = _z_of(rate * min(1, _MOST_PAIRS / tests)) ** 2
    halves = torch.equal(realised, shuffled)
    centred_squares = centred.square()
    step = max(1, _ELEMENTS // max(1, len(points)))
    strengths = centred.new_empty(0)
    places = points.new_empty(0)
    for start in range(0, indicators.shape[1], step):
        at = slice(start, start + step)
        spread = realised[:, at].T @ centred_squares
        spread = variance(spread, spread if halves else shuffled[:, at].T @ centred_squares)
        z_squared = (indicators[:, at].T @ centred).square_().div_(spread).flatten()
        strong = (z_squared >= least).nonzero()[:, 0]
        strengths = torch.cat([strengths, z_squared[strong]])
        places = torch.cat([places, strong + start * len(points)])
        if len(strengths) > 2 * _MOST_PAIRS:
            strengths, kept = strengths.topk(_MOST_PAIRS)
            places = places[kept]
            least = float(strengths[-1])

    strengths, order = strengths.sort(descending=True, stable=True)
    p_values = torch.erfc((strengths.double() / 2).sqrt())
    ranks = torch.arange(1, len(order) + 1, device=order.device)
    q_values = (p_values * tests / ranks).flip(0).cummin(0).values.flip(0)
    found = q_values <= rate
    places = places[order][found]
    row, point = places // max(1, len(points)), points[places % max(1, len(points))]
    step = max(1, _ELEMENTS // len(scores))
    effects = [_effects(design, scores, visible, *at) for at in zip(row.split(step), point.split(step), strict=True)]
    slopes, errors = torch.cat(effects, 1)
    return Pairs(row, point, slopes, errors, q_values[found])


def _z_of(p_value: float) -> float:
    """Return the normal score that has this two-sided p-value."""
    return -float(torch.special.ndtri(torch.tensor(p_value / 2, dtype=torch.float64, device="cpu")))


def _effects(design: Design, scores: Tensor, visible: Tensor | None, row: Tensor, point: Tensor) -> Tensor:
    """Return each pair's slope and its standard error, ``(2, pairs)``, with a group or a lone member as one draw."""
    visible = None if visible is None else visible[:, point]
    indicators = design.centre(design.included[:, row].double(), visible)
    centred = design.centre(scores[:, point].double(), visible)
    total = indicators.square().sum(0)
    slope = (indicators * centred).sum(0) / total
    pulls = indicators * (centred - slope * indicators)
    draws = pulls if design.groups is None else design.groups.sum(pulls)
    return torch.stack([slope, (draws.square().sum(0) * len(draws) / (len(draws) - 1)).sqrt() / total])
