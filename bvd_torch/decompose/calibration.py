"""Temperature scaling, and the calibration error of the most probable class (Guo et al. 2017)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

FOLDS = 5
_ELEMENTS = 2**19
_STEPS = 60


def folds_of(clusters: Tensor) -> Tensor:
    """Deal whole clusters into folds, in a shuffled order that is the same for every run on these points."""
    names, index = clusters.unique(return_inverse=True)
    if len(names) < 2:
        raise ValueError(f"a held-out temperature needs at least 2 points or clusters, but there is {len(names)}")
    order = torch.randperm(len(names), generator=torch.Generator().manual_seed(0), device="cpu")
    return order.to(clusters.device)[index] % FOLDS


def inverse_temperatures(logits: Tensor, label_logits: Tensor, counted: Tensor, folds: Tensor) -> Tensor:
    """Return ``(members, FOLDS)``: the factor on a member's logits that minimises its cross-entropy outside a fold.

    ``logits`` is ``(members, points, classes)``, and ``label_logits`` and ``counted`` are ``(members, points)``. The
    loss is convex in the factor, so Newton's method is kept within a bracket. Where a member makes no error, its loss
    falls for ever as the factor grows, and the factor stays 1.
    """
    top = logits.amax(2)
    gaps = (label_logits - top).where(counted, 0)
    outside = folds != torch.arange(FOLDS, device=folds.device)[:, None]
    errs = (gaps < 0).to(gaps.dtype) @ outside.T.to(gaps.dtype) > 0

    # The search starts from the logits' own scale, so that scaling them changes nothing.
    spread = (top - logits.amin(2)).nan_to_num(0.0, 0.0).mean(1, dtype=torch.float64)
    factors = (8 / spread).where(spread > 0, 1)[:, None].repeat(1, FOLDS)
    low, high = 1e-4 * factors, 1e8 * factors
    moving = errs
    for _ in range(_STEPS):
        members = moving.any(1).nonzero()[:, 0]
        if not len(members):
            break
        slope, curvature = factors.new_zeros(2, *factors.shape)
        step = max(1, _ELEMENTS // (FOLDS * len(members) * logits.shape[2]))
        for start in range(0, logits.shape[1], step):
            at = members, slice(start, start + step)
            means, variances = _moments(logits[at] - top[at][..., None], factors[members])
            weights = counted[at][:, None] & outside[:, at[1]]
            slope[members] += (means - gaps[at][:, None]).where(weights, 0).sum(2)
            curvature[members] += variances.where(weights, 0).sum(2)
        low, high = factors.where(slope < 0, low), factors.where(slope > 0, high)
        newton = (factors - slope / curvature).clamp(factors / 4, factors * 4)
        better = newton.where((low <= newton) & (newton <= high), (low * high).sqrt())
        factors, moving = better.where(moving, factors), moving & ((better / factors).log().abs() > 1e-4)
    return factors.where(errs, 1)


def _moments(shifted: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance ``(members, FOLDS, points)`` of logits whose largest is 0, under each softmax."""
    shifted = shifted.mT.contiguous()[:, None]  # a CPU sums few classes faster along an outer axis
    # Smaller exponents would give subnormal numbers, which are slow.
    weights = (factors.to(shifted.dtype)[..., None, None] * shifted).clamp_(min=-80).exp_()
    shifted = shifted.nan_to_num(0.0, 0.0, 0.0)
    total = weights.sum(2)
    means = weights.mul_(shifted).sum(2) / total
    return means, weights.mul_(shifted).sum(2) / total - means.square()


@dataclass(frozen=True, eq=False)
class Reliability:
    """One model's predictions are sorted into bins of equal width by the probability of its most probable class.

    Attributes:
        shares, confidence, accuracy: ``(bins,)``. Each bin's share of the points, and the sums of that probability and
            of the right votes in it, over the number of all points.
        noise: ``(bins,)``, the standard error of ``accuracy - confidence``.
        pulls: ``(points,)``, each point's part of the calibration error, which is their mean.
    """

    shares: Tensor
    confidence: Tensor
    accuracy: Tensor
    noise: Tensor
    pulls: Tensor

    @property
    def error(self) -> Tensor:
        """The expected calibration error."""
        return (self.accuracy - self.confidence).abs().sum()

    @property
    def largest_bias(self) -> Tensor:
        """What chance adds to the error of a perfectly calibrated model. It adds less to any other's."""
        return math.sqrt(2 / math.pi) * self.noise.sum()


def reliability(probabilities: Tensor, truth: Tensor, counted: Tensor, clusters: Tensor, bins: int) -> Reliability:
    """Bin ``(points, classes)``. ``truth`` is labels or, for two classes, the probability of class 1.

    ``clusters`` are numbered from 0.
    """
    confidence, votes = probabilities.max(1)
    confidence = confidence.double().where(counted, 0)
    right = (truth.where(votes == 1, 1 - truth) if truth.is_floating_point() else votes == truth).double()
    place = (confidence * bins).long().clamp(max=bins - 1)
    weights = counted.double() / counted.sum()

    def sums(values: Tensor, index: Tensor, size: int) -> Tensor:
        return weights.new_zeros(size).index_add_(0, index, values * weights)

    count = int(clusters.max()) + 1
    ones = torch.ones_like(weights)
    gaps = sums(right - confidence, clusters * bins + place, count * bins).view(count, bins)
    noise = (gaps - sums(ones, clusters, count)[:, None] * gaps.sum(0)).square().sum(0).sqrt()
    pulls = (gaps.sum(0).sign()[place] * (right - confidence)).where(counted, 0)
    return Reliability(sums(ones, place, bins), sums(confidence, place, bins), sums(right, place, bins), noise, pulls)
