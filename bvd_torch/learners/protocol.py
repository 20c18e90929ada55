"""What ``measure`` and ``sweep`` need of a learner."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from ..data import Data
from ..plans import TrainingSets


@dataclass(frozen=True, eq=False, kw_only=True)
class Fitted:
    """``outputs`` ``(members, points, outputs)`` and ``train_error`` ``(members,)``, on the host.

    The fields mean what they do on ``Run``.
    """

    outputs: Tensor
    train_error: Tensor
    logits: bool
    parameters: int
    engine: str
    passed_over: dict[str, str] = field(default_factory=dict)
    identical_start: bool = False
    modules: tuple[nn.Module, ...] | None = None


@runtime_checkable
class Learner(Protocol):
    def _fit(
        self,
        data: Data,
        sets: TrainingSets,
        *,
        device: torch.device,
        keep_modules: bool,
        advance: Callable[[float], object],
    ) -> Fitted:
        """Train a member on each set. ``advance`` is told each share of the work as it is done."""

    def _identity(self, data: Data) -> dict[str, Any]:
        """By name, every value and function that its results depend on."""

    def _settings(self) -> dict[str, Any]:
        """Its settings for people to read, as JSON values."""
