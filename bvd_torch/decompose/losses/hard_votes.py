"""Zero-one loss for hard votes, from counts of agreeing members and without one-hot vectors."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import classwise
from ..prepared import Prepared, Terms
from ..stats.groups import Groups, Partition

DEFAULT = "kohavi-wolpert"


@dataclass(frozen=True)
class Modes:
    """The modes are m = argmax p and s = argmax f, where p is the distribution of votes and f that of the class.

    Each field is averaged over the classes that tie for m and for s, so that their numbering cannot act.
    """

    loss: Tensor
    p_m: Tensor
    p_s: Tensor
    f_m: Tensor
    f_s: Tensor
    same: Tensor  # the probability that m is s

    def terms(self, definition: str) -> Terms:
        """Compute the terms under one of the five definitions that are built on the most frequent vote."""
        loss = self.loss
        bayes = 1 - self.f_s
        if definition == "domingos":
            raw = 1 - self.p_m
            return {
                "loss": loss,
                "bias": 1 - self.same,
                "variance": self.same - self.p_s,  # 1 − p_m where m is s, and −p_s elsewhere
                "noise": self.p_s - (1 - loss),
                "raw_variance": raw,
                "variance_on_unbiased": raw * self.same,
                "variance_on_biased": raw * (1 - self.same),
            }
        if definition == "james":
            return {"loss": loss, "bias": self.f_s - self.f_m, "variance": self.f_m - (1 - loss), "noise": bayes}
        if definition == "breiman":
            excess = loss - bayes
            return {"loss": loss, "bias": excess * (1 - self.same), "variance": excess * self.same, "noise": bayes}
        bias = (1 - self.f_m) * (self.p_m if definition == "webb" else 1)
        return {"loss": loss, "bias": bias, "variance": loss - bias}


def terms(definition: str, classes: int | None, paired: bool, part: Prepared) -> Terms:
    """Compute the terms of hard votes. With ``paired``, each member has a target of its own."""
    votes, finite = cast_votes(part.predictions)
    groups = part.groups
    if definition != DEFAULT:
        found = _modes(part, classes, votes).terms(definition)
    elif paired:  # Kohavi and Wolpert's Equation 2
        labels = part.target.T
        found = {
            "loss": groups.mean((votes != labels).to(part.dtype)),
            "variance": _variance(part, classes, votes) / 2,
            "noise": _variance(part, classes, labels) / 2,
        }
        found["covariance"] = _variance(part, classes, votes, less=labels) / 2 - found["variance"] - found["noise"]
    else:
        loss = groups.mean(1 - _probability_of(votes, part.target, part.dtype))
        found = {"loss": loss, "variance": _variance(part, classes, votes) / 2, "noise": noise(part)}
    return {name: values.where(finite, torch.nan) for name, values in found.items()}  # a NaN never passes as a vote


def cast_votes(part: Tensor) -> tuple[Tensor, Tensor]:
    """Turn votes or scores into votes ``(members, points)``, and tell at which points all of them are finite."""
    part = part.detach()
    if part.ndim == 2:
        return part.long(), part.isfinite().all(0)
    top, votes = classwise.first_max(part)
    return votes, top.abs().amax(0).isfinite()


def votes_of(scores: Tensor, validate: bool) -> Tensor:
    """Return the votes alone. If the scores were not checked, a NaN stays one and never passes as a vote."""
    votes, finite = cast_votes(scores)
    return votes.clone() if validate else votes.double().where(finite, torch.nan)


def table_rows(classes: int | None, members: int) -> int:
    """Size the table in which votes are counted: one a class, unless that would dwarf the votes."""
    return classes if classes is not None and classes <= 32 * members else members


def _renumber(votes: Tensor) -> Tensor:
    """Renumber the classes at each point so that they stay below the number of members."""
    ordered, order = votes.T.contiguous().sort(1)
    numbers = (ordered.diff(dim=1, prepend=ordered[:, :1]) != 0).cumsum(1)
    return torch.empty_like(numbers).scatter_(1, order, numbers).T.contiguous()


def agreement(votes: Tensor, classes: int | None, signs: Tensor | None = None, sets: Partition | None = None) -> Tensor:
    """Count the equal votes at each vote's point, itself included, or add up their ``signs``.

    ``classes`` bounds the votes, which then start at 0, or is None where nothing is known. With ``sets``, only the
    votes of a member's own set count, and ``votes`` may hold several votes of each member, in blocks.
    """
    rows = table_rows(classes, len(votes))
    votes = votes if rows == classes else _renumber(votes)
    if sets is not None and sets.size > 1:
        index = sets.index_on(votes).repeat(len(votes) // len(sets.index))
        return agreement(votes + rows * index[:, None], rows * sets.size, signs)
    signs = torch.ones((), dtype=torch.int32, device=votes.device) if signs is None else signs
    return signs.new_zeros(rows, votes.shape[1]).scatter_add_(0, votes, signs.expand_as(votes)).gather(0, votes)


def noise(part: Prepared) -> Tensor:
    """Compute ½ (1 − Σ f²), for a distribution or for k labels a point. One label gives 0."""
    target = part.target
    if target.is_floating_point():
        return (1 - target.to(part.dtype).square().sum(1)) / 2
    k = target.shape[1]
    if k == 1:
        return torch.zeros_like(target[:, 0], dtype=part.dtype)
    return (k * k - agreement(target.T, None).sum(0)).to(part.dtype) / (2 * k * (k - part.groups.unbiased))


def _probability_of(votes: Tensor, target: Tensor, dtype: torch.dtype) -> Tensor:
    """Look up the true probability f of each vote, ``(members, points)``."""
    if target.is_floating_point():
        return target.to(dtype).gather(1, votes.T).T
    return (votes[:, :, None] == target).sum(2, dtype=dtype) / target.shape[1]


def _variance(part: Prepared, classes: int | None, votes: Tensor, less: Tensor | None = None) -> Tensor:
    """Return the variance of x, the one-hot votes, less the one-hot ``less`` if given."""
    groups, dtype = part.groups, part.dtype

    def products(sets: Partition | None) -> tuple[Tensor, Tensor]:
        """Return x·Σx within each set, and ‖x‖². They are whole numbers, so nothing is rounded."""
        if less is None:
            signs = None if groups.mask is None else groups.visible(votes)
            return agreement(votes, classes, signs, sets), torch.ones_like(votes[:, :1])
        signs = groups.visible(votes)
        net = agreement(torch.cat([votes, less]), classes, torch.cat([signs, -signs]), sets)
        return net[: len(votes)] - net[len(votes) :], 2 * (votes != less)

    def deviations(sets: Partition) -> Tensor:
        dots, norms = products(sets)
        dots = groups.hide(dots.to(dtype))
        count = sets.sum(groups.visible(dots)).clamp(min=1)
        norms_of_means = sets.to_members(sets.sum(dots) / count.square())
        return norms_of_means.add_(norms).addcdiv_(dots, sets.to_members(count), value=-2)

    def plug_in() -> Tensor:
        if not groups.plain:
            return groups.plug_in(deviations)
        dots, norms = products(None)
        return (len(votes) * norms.sum(0) - dots.sum(0)).to(dtype) / len(votes) / len(votes)

    return groups.variance(plug_in, deviations)


def _modes(part: Prepared, classes: int | None, votes: Tensor) -> Modes:
    groups, dtype, target = part.groups, part.dtype, part.target
    f = _probability_of(votes, target, dtype)
    if target.is_floating_point():
        f_s = target.to(dtype).amax(1)
        best_classes = (target.to(dtype) == f_s[:, None]).sum(1)
    else:
        repeated = agreement(target.T, None)
        most = repeated.amax(0)
        f_s = most.to(dtype) / target.shape[1]
        best_classes = (repeated == most).sum(0) // most
    best = (f == f_s).to(dtype) / best_classes
    of_votes = torch.stack([torch.ones_like(f), f, best])
    if groups.leave_out:
        top, tied = _leaders_without_each_unit(groups, votes, of_votes)
    else:
        counts = groups.hide(agreement(votes, classes, None if groups.mask is None else groups.visible(votes)))
        top = counts.amax(0)
        tied = (of_votes * (counts == top)).sum(1)
    return Modes(
        loss=1 - groups.mean(f),
        p_m=top.to(dtype) / (groups.members if groups.plain else groups.count(f)),
        p_s=groups.mean(best),
        f_m=tied[1] / tied[0],
        f_s=f_s,
        same=tied[2] / tied[0],
    )


def _leaders_without_each_unit(groups: Groups, votes: Tensor, of_votes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the most votes that a class has, and ``of_votes`` summed over the classes that have as many."""
    votes = _renumber(votes)
    classes = int(votes.max()) + 1
    table = torch.zeros(len(votes), classes, votes.shape[1], dtype=torch.int32, device=votes.device)
    table = groups.by_unit(table.scatter_(1, votes[:, None], groups.visible(table).expand_as(votes)[:, None]))
    counts = table.sum(0, dtype=torch.int32) - table
    top = counts.amax(1)
    of_classes = of_votes.new_zeros(len(of_votes), *counts.shape[1:]).scatter_(1, votes.expand_as(of_votes), of_votes)
    return top, torch.einsum("vcp,ucp->vup", of_classes, (counts == top[:, None]).to(of_votes.dtype))


def running_losses(votes: Tensor, target: Tensor) -> Tensor:
    """Compute the chance that a leading class is wrong, as the members vote in turn. Ties are shared evenly."""
    right = _probability_of(votes, target, torch.float64)
    votes = votes if int(votes.max()) < len(votes) and int(votes.min()) >= 0 else _renumber(votes)
    counts = torch.zeros_like(votes)
    top = torch.zeros_like(votes[0])
    leaders = torch.zeros_like(right[0])
    leaders_right = torch.zeros_like(right[0])
    losses = []
    for vote, f in zip(votes[:, None], right, strict=True):
        count = counts.gather(0, vote) + 1
        counts.scatter_(0, vote, count)
        stay = count[0] <= top
        join = count[0] >= top
        leaders = leaders * stay + join
        leaders_right = leaders_right * stay + f * join
        top = top.maximum(count[0])
        losses.append(1 - leaders_right / leaders)
    return torch.stack(losses)
