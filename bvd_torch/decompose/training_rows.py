"""What members say of the rows of their pool: which labels look wrong, and which rows they memorise.

``seen`` and ``unseen`` are boolean ``(members, rows)``: where a member trained on a row, and where it trained on
neither the row nor its cluster.
"""

from __future__ import annotations

import torch
from torch import Tensor

# Iglewicz and Hoaglin's bound on a robust z-score, and the factor that makes a median deviation a normal one's.
_OUTLIER = 3.5
_MAD_TO_DEVIATION = 1.4826
_ELEMENTS = 2**22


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
