"""What ``measure`` and ``sweep`` need of a learner."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from ..data import Data
from ..plans import TrainingSets


@dataclass(frozen=True, eq=False)
class Checkpoints:
    """For each of ``epochs`` but the last, which is the end of training: ``outputs``
    ``(members, checkpoints, points, outputs)`` and ``train_error`` ``(members, checkpoints)``.
    """

    epochs: tuple[float, ...]
    outputs: Tensor
    train_error: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """How to train, beside what. ``advance`` is told each share of the work as it is done."""

    device: torch.device
    advance: Callable[[float], object]
    keep_modules: bool = False
    earlier_engine: str | None = None  # the one that trained the stored members that these extend


@dataclass(frozen=True, eq=False, kw_only=True)
class Fitted:
    """Results on the host. The fields mean what they do on ``Run``."""

    outputs: Tensor
    train_error: Tensor
    checkpoints: Checkpoints | None = None
    logits: bool
    parameters: int
    engine: str
    passed_over: dict[str, str] = field(default_factory=dict)
    identical_start: bool = False
    modules: tuple[nn.Module, ...] | None = None


@runtime_checkable
class Learner(Protocol):
    def _fit(self, data: Data, sets: TrainingSets, request: Request) -> Fitted:
        """Train a member on each set, and predict at the points."""

    def _identity(self, data: Data) -> dict[str, Any]:
        """By name, every value and function that its results depend on."""

    def _settings(self) -> dict[str, Any]:
        """Its settings for people to read, as JSON values."""
