"""What a run holds of each further evaluation set."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation:
    """The fields of ``Run`` that depend on the points.

    ``checkpoint_outputs`` are those of its ``Checkpoints``. A set that was added after training has none.
    """

    outputs: Tensor
    target: Tensor
    checkpoint_outputs: Tensor | None = None
    clusters: Tensor | None = None
    row_numbers: Tensor | None = None
    columns: Tensor | None = None

    def at(self, checkpoint: int) -> Evaluation:
        """Return the set at a checkpoint, given by its position. The one after the last is the end of training."""
        earlier = self.checkpoint_outputs
        if earlier is None or checkpoint == earlier.shape[1]:
            return replace(self, checkpoint_outputs=None)
        return replace(self, outputs=earlier[:, checkpoint].contiguous(), checkpoint_outputs=None)


def join_evaluations(parts: Sequence[tuple[Evaluation, slice]]) -> Evaluation:
    """Join some members of each part."""
    outputs = torch.cat([own.outputs[members] for own, members in parts])
    earlier = [own.checkpoint_outputs[members] for own, members in parts if own.checkpoint_outputs is not None]
    complete = len(earlier) == len(parts)
    return replace(parts[0][0], outputs=outputs, checkpoint_outputs=torch.cat(earlier) if complete else None)
