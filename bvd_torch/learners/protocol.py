"""What ``measure`` and ``sweep`` need of a learner."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from ..data import Data
from ..plans import TrainingSets
from ..training import FitContext, Fitted, Workload

__all__ = ["FitContext", "Fitted", "Learner", "Workload", "scaled"]


def scaled(advance: Callable[[float], object], weight: float) -> Callable[[float], object]:
    """For a part of the work that is ``weight`` of the whole."""
    return lambda share: advance(weight * share)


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
