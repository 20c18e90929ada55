"""What ``measure`` and ``sweep`` need of a learner."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from ..data import Data
from ..plans import TrainingSets
from ..results.checkpoints import Checkpoints
from ..training import Saver


@dataclass(frozen=True, eq=False, kw_only=True)
class FitContext:
    """How to train, beside what. ``advance`` is told each share of the work as it is done."""

    device: torch.device
    advance: Callable[[float], object]
    keep_modules: bool = False
    earlier_engine: str | None = None  # the one that trained the stored members that these extend
    saver: Saver | None = None  # for a learner that can stop in mid-training and go on later
    in_company: bool = False  # other members of the run are trained by other calls


def scaled(advance: Callable[[float], object], weight: float) -> Callable[[float], object]:
    """For a part of the work that is ``weight`` of the whole."""
    return lambda share: advance(weight * share)


@dataclass(frozen=True)
class Workload:
    """How many members gain from being trained ``together``, and one's ``cost`` in operations, roughly.

    Both follow from the settings alone, so that a sweep is cut into the same pieces wherever it runs.
    """

    together: int
    cost: float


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
    def _fit(self, data: Data, sets: TrainingSets, context: FitContext) -> Fitted:
        """Train a member on each set, and predict at the points."""

    def _workload(self, data: Data, size: int, cuda: bool) -> Workload:
        """For members of ``size`` rows."""

    def _identity(self, data: Data) -> dict[str, Any]:
        """By name, every value and function that its results depend on."""

    def _settings(self) -> dict[str, Any]:
        """Its settings for people to read, as JSON values."""
