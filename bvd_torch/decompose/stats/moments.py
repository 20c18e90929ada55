"""The mean and the variance of members' outputs, from which the smooth decompositions follow."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .groups import Groups, Partition


@dataclass(frozen=True)
class Moments:
    """The mean is ``origin + offset``, each ``(points, outputs)``; ``plug_in`` is the mean of ‖h − h̄‖²
    and ``variance`` its estimate for the population, each ``(points,)``.

    ``origin`` is one member's outputs. Subtracting it first is exact for nearby values, so a large common
    offset costs no digits.
    """

    origin: Tensor
    offset: Tensor
    plug_in: Tensor
    variance: Tensor

    @property
    def mean(self) -> Tensor:
        return self.origin + self.offset


def moments(outputs: Tensor, groups: Groups) -> Moments:
    """Compute the moments of outputs ``(members, points, outputs)``."""
    shifted = outputs - outputs[0]
    offset = groups.mean(shifted)
    plug_in = groups.mean(squared_norm(shifted)) - squared_norm(offset)

    def deviations(sets: Partition) -> Tensor:
        means = sets.sum(groups.hide(shifted)) / sets.sum(groups.visible(shifted, 3)).clamp(min=1)
        return squared_norm(sets.to_members(means).sub_(shifted))

    return Moments(outputs[0], offset, plug_in, groups.variance(lambda: plug_in, deviations))


def squared_norm(rows: Tensor) -> Tensor:
    """Sum squares along the last axis. A norm needs no temporary, but is slow on strides and not smooth at 0."""
    if rows.requires_grad or torch.compiler.is_compiling() or rows.stride(-1) != 1:
        return rows.square().sum(-1)
    return torch.linalg.vector_norm(rows, dim=-1).square_()


def one_hot(labels: Tensor, classes: int, dtype: torch.dtype) -> Tensor:
    """Encode labels as one-hot rows. Unlike torch's own, it does not read the labels to check them."""
    return (labels[..., None] == torch.arange(classes, device=labels.device)).to(dtype)
