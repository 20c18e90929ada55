"""What any learner is told about a fit, and what it hands back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..results.parts import Checkpoints
from .snapshots import Snapshot


class Saver(Protocol):
    """Keeps the state of a training. ``state`` is the one to resume from; ``stopping`` says that it must end now."""

    state: Snapshot | None

    @property
    def stopping(self) -> bool: ...

    def due(self) -> bool:
        """Tell, between two steps, whether to save now."""

    def save(self, state: Snapshot) -> None:
        """Save the state. This may end the training, by raising a ``BaseException`` that is no ``Exception``."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FitContext:
    """Where and how to train. ``advance`` is told each share of the work as it is done."""

    device: torch.device
    advance: Callable[[float], object]
    keep_modules: bool = False
    earlier_engine: str | None = None  # the one that trained the stored members that these extend
    saver: Saver | None = None  # for a learner that can stop in mid-training and resume
    total_members: int | None = None  # of the whole run, where other calls train some of them


@dataclass(frozen=True)
class Workload:
    """How many members gain from being trained ``together``, and one's ``cost`` in operations, roughly.

    Both follow from the settings alone, so that a sweep is cut into the same shards wherever it runs.
    """

    together: int
    cost: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Fitted:
    """Results on the host. The fields mean what they do on ``Run``."""

    outputs: Tensor
    train_error: Tensor
    checkpoints: Checkpoints | None = None
    history: Tensor | None = None
    stopped_at: Tensor | None = None
    output: str = "values"
    class_dim: int | None = None  # the axis of the modules' dense outputs that holds the classes
    parameters: int
    built: dict[str, Any] = field(default_factory=dict)  # settings that show only in what a learner's functions built
    engine: str
    passed_over: dict[str, str] = field(default_factory=dict)
    identical_start: bool = False
    modules: tuple[nn.Module, ...] | None = None
    predict: Callable[[Any], Tensor] | None = None  # what the modules output for inputs in the form of the data's
