"""The zero-one loss of a vote among k of the members."""

from __future__ import annotations

import torch
from torch import Tensor

from .hard import chance, renumber

# This many random orders of the members are tried in all, so that the standard error is below 0.001.
_DRAWS = 2**19
_ELEMENTS = 2**22


def vote_losses(votes: Tensor, truth: Tensor) -> Tensor:
    """For k from 1 to N, the mean loss of the plurality vote of k different members, with ties shared evenly.

    ``votes`` is ``(members, points)`` on the host, and ``truth`` labels ``(points, 1)`` or a distribution.
    """
    members, points = votes.shape
    classes, right = renumber(votes), chance(votes, truth, torch.float64)
    generator, total = torch.Generator().manual_seed(0), torch.zeros(members, dtype=torch.float64)
    visits = torch.arange(points).repeat(-(-_DRAWS // points))
    for at in visits.split(max(1, _ELEMENTS // members)):
        order = torch.rand(len(at), members, generator=generator).argsort(1).T
        total += _running_wins(classes[:, at].gather(0, order), right[:, at].gather(0, order))
    losses = 1 - total / len(visits)
    losses[:2] = 1 - right.mean()  # exact: two members agree, or share a tie
    return losses


def _running_wins(classes: Tensor, right: Tensor) -> Tensor:
    """As the members vote in turn, the chance that a leading class is right, summed over the columns."""
    counts, top = torch.zeros_like(classes), torch.zeros_like(classes[0])
    leaders, leaders_right, wins = torch.zeros_like(right[0]), torch.zeros_like(right[0]), []
    for vote, f in zip(classes[:, None], right, strict=True):
        count = counts.gather(0, vote) + 1
        counts.scatter_(0, vote, count)
        stay, join = count[0] <= top, count[0] >= top
        leaders, leaders_right, top = leaders * stay + join, leaders_right * stay + f * join, top.maximum(count[0])
        wins.append((leaders_right / leaders).sum())
    return torch.stack(wins)
