"""Zero-one loss for hard votes, from counts of agreeing members and without one-hot vectors."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ...prepared import Terms
from ...stats.groups import Groups, take
from .definitions import DEFAULT, Modes, terms_of


def cast_votes(part: Tensor) -> tuple[Tensor, Tensor]:
    """Votes ``(members, points)`` from votes or scores, and for each point whether all its votes are sound."""
    part = part.detach()
    if part.ndim == 2:
        return part.long(), part.isfinite().all(0)
    if part.device.type != "cpu" or part.dtype not in (torch.float32, torch.float64) or torch.compiler.is_compiling():
        top, votes = part.max(-1)
        return votes, top.isfinite().all(0)
    # NumPy's argmax is several times faster on a CPU, and it too stops at a NaN. It would copy the whole slice.
    votes = torch.from_numpy(np.stack([scores.argmax(-1) for scores in part.numpy()]))
    return votes, part.gather(2, votes[:, :, None]).isfinite().all(0)[:, 0]


def votes_of(scores: Tensor, validate: bool) -> Tensor:
    """The votes alone. If the scores were not checked, a NaN among them stays one and never passes as a vote."""
    votes, sound = cast_votes(scores)
    return votes.clone() if validate else votes.double().where(sound, torch.nan)


def table_rows(classes: int | None, members: int) -> int:
    """The rows of the table in which votes are counted: one a class, unless that would dwarf the votes."""
    return classes if classes is not None and classes <= 32 * members else members


def renumber(votes: Tensor) -> Tensor:
    """The same agreement at each point, in class numbers below the number of members."""
    ordered, order = votes.T.contiguous().sort(1)
    numbers = (ordered.diff(dim=1, prepend=ordered[:, :1]) != 0).cumsum(1)
    return torch.empty_like(numbers).scatter_(1, order, numbers).T.contiguous()


def agreement(votes: Tensor, classes: int | None, signs: Tensor | None = None) -> Tensor:
    """For each vote, the number of equal votes at its point, itself included, or the sum of their ``signs``.

    ``classes`` bounds the votes, which then start at 0, or is None where nothing is known.
    """
    rows = table_rows(classes, len(votes))
    votes = votes if rows == classes else renumber(votes)
    signs = torch.ones((), dtype=torch.int32, device=votes.device) if signs is None else signs
    return signs.new_zeros(rows, votes.shape[1]).scatter_add_(0, votes, signs.expand_as(votes)).gather(0, votes)


def impurity(truth: Tensor, dtype: torch.dtype, unbiased: bool) -> Tensor:
    """1 − Σ f², for a distribution or for k labels a point. One label gives 0."""
    if truth.is_floating_point():
        return 1 - truth.to(dtype).square().sum(1)
    k = truth.shape[1]
    if k == 1:
        return torch.zeros_like(truth[:, 0], dtype=dtype)
    return (k * k - agreement(truth.T, None).sum(0)).to(dtype) / (k * (k - unbiased))


def chance(votes: Tensor, truth: Tensor, dtype: torch.dtype) -> Tensor:
    """f at each vote, ``(members, points)``."""
    if truth.is_floating_point():
        return truth.to(dtype).gather(1, votes.T).T
    return (votes[:, :, None] == truth).sum(2, dtype=dtype) / truth.shape[1]


def _variance(
    groups: Groups, dtype: torch.dtype, classes: int | None, votes: Tensor, less: Tensor | None = None
) -> Tensor:
    """The variance of x, the one-hot votes, less the one-hot ``less`` if given."""

    def sum_of_squares(members: list[int] | None) -> Tensor:
        h = votes if members is None else take(votes, members)
        if less is None:
            dots, norms = agreement(h, classes), torch.ones_like(h[:, :1])
        else:
            y = less if members is None else take(less, members)
            signs = torch.cat([torch.ones_like(h[:, :1]), -torch.ones_like(y[:, :1])])
            net = agreement(torch.cat([h, y]), classes, signs)
            dots, norms = net[: len(h)] - net[len(h) :], 2 * (h != y)
        # dots is x·Σx and norms is ‖x‖², so the whole numbers below are Σ‖x‖² and ‖Σx‖².
        count, total, length = len(h), norms.sum(0), dots.sum(0)
        if members is None and groups.left_out:
            count, total, length = count - 1, total - norms, length - 2 * dots + norms
        return (count * total - length).to(dtype) / count

    return groups.variance(lambda: sum_of_squares(None) / groups.count, sum_of_squares)


def _modes(groups: Groups, dtype: torch.dtype, classes: int | None, votes: Tensor, truth: Tensor) -> Modes:
    f = chance(votes, truth, dtype)
    if truth.is_floating_point():
        f_s = truth.to(dtype).amax(1)
        best_classes = (truth.to(dtype) == f_s[:, None]).sum(1)
    else:
        repeated = agreement(truth.T, None)
        most = repeated.amax(0)
        f_s, best_classes = most.to(dtype) / truth.shape[1], (repeated == most).sum(0) // most
    best, counts = (f == f_s).to(dtype) / best_classes, agreement(votes, classes)
    own, top = torch.stack([torch.ones_like(f), f, best]), counts.amax(0)

    def over_classes_with(count: Tensor) -> Tensor:
        """``own`` summed over those classes, each of which stands ``count`` times among the members."""
        return (own * (counts == count)).sum(1, keepdim=groups.left_out) / count.clamp(min=1)

    tied = over_classes_with(top)
    if groups.left_out:
        # Without one of its votes, a leading class leaves a tie or, if it led alone, falls back to the runners-up.
        leads, alone = counts == top, tied[0] == 1
        tied = torch.where(leads, torch.where(alone, tied + over_classes_with(top - 1), tied - own), tied)
        top = top - (leads & alone).int()
    p_m = top.to(dtype) / groups.count
    return Modes(1 - groups.mean(f), p_m, groups.mean(best), tied[1] / tied[0], f_s, tied[2] / tied[0])


def _where_sound(terms: Terms, sound: Tensor) -> Terms:
    """A NaN must show in the result, and never pass as a vote."""
    return {name: values.where(sound, torch.nan) for name, values in terms.items()}


def fixed(
    definition: str, classes: int | None, groups: Groups, dtype: torch.dtype, part: Tensor, truth: Tensor
) -> Terms:
    votes, sound = cast_votes(part)
    if definition != DEFAULT:
        return _where_sound(terms_of(definition, _modes(groups, dtype, classes, votes, truth)), sound)
    loss, variance = groups.mean(1 - chance(votes, truth, dtype)), _variance(groups, dtype, classes, votes) / 2
    return _where_sound(
        {"loss": loss, "variance": variance, "noise": impurity(truth, dtype, groups.unbiased) / 2}, sound
    )


def paired(classes: int | None, groups: Groups, dtype: torch.dtype, part: Tensor, truth: Tensor) -> Terms:
    """Kohavi and Wolpert's Equation 2, where each member has a target of its own."""
    (votes, sound), labels = cast_votes(part), truth.T
    variance, noise, both = (_variance(groups, dtype, classes, *x) / 2 for x in ((votes,), (labels,), (votes, labels)))
    loss = groups.mean((votes != labels).to(dtype))
    return _where_sound(
        {"loss": loss, "variance": variance, "noise": noise, "covariance": both - variance - noise}, sound
    )
