"""What members predicted before the end of training."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Checkpoints:
    """For each of ``epochs`` but the last, which is the end of training: ``outputs``
    ``(members, checkpoints, points, outputs)`` and ``train_error`` ``(members, checkpoints)``.

    ``steps`` goes with ``epochs``, where the checkpoints were given in steps.
    """

    epochs: tuple[float, ...]
    outputs: Tensor
    train_error: Tensor
    steps: tuple[int, ...] | None = None
