"""What is known of the points of a decomposition, apart from its terms."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Points:
    """Each tensor has the flattened points first.

    Attributes:
        shape: ``(points,)``, or ``(items, ...)`` for dense outputs.
        weights: as the caller gave them, up to scale.
        counted: false where a point has no terms, as it is ignored or has too few members.
        too_few: true where a mask leaves too few members. None without a mask.
        clusters: any whole number for each cluster. None where each point is its own.
        target: by which to tell other points from these. None where each member has its own.
    """

    shape: tuple[int, ...]
    weights: Tensor | None = None
    counted: Tensor | None = None
    too_few: Tensor | None = None
    clusters: Tensor | None = None
    target: Tensor | None = None

    def net_weights(self) -> Tensor | None:
        """The weights, with 0 where a point has no terms."""
        if self.counted is None:
            return self.weights
        return self.counted.float() if self.weights is None else self.weights * self.counted

    def detach(self) -> Points:
        """A copy that keeps no input alive."""
        return replace(
            self,
            weights=None if self.weights is None else self.weights.detach(),
            target=None if self.target is None else signature(self.target),
        )

    def select(self, index: Tensor) -> Points:
        def pick(values: Tensor | None) -> Tensor | None:
            return None if values is None else values[index]

        return Points(
            shape=(len(index),),
            weights=pick(self.weights),
            counted=pick(self.counted),
            too_few=pick(self.too_few),
            clusters=pick(self.clusters),
            target=pick(self.target),
        )


def signature(target: Tensor) -> Tensor:
    """One number for each point: its target, or a weighted sum of several."""
    rows = target.detach().reshape(len(target), -1)
    if rows.shape[1] == 1:
        return rows[:, 0].clone()
    return (rows * torch.arange(1, rows.shape[1] + 1, dtype=torch.float32, device=rows.device).sqrt()).sum(1)
