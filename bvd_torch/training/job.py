"""What an engine is given, and what it hands back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .augment import CropFlip
from .device_dataset import DeviceDataset
from .snapshots import Snapshot

# For each trained tensor; None where the loss does not depend on it.
Gradients = Sequence[Tensor | None]


class UnsupportedByEngine(Exception):
    """An engine cannot be shown to give the loop's result. The message says why."""


class Update(Protocol):
    """``parameters`` are the tensors to train. ``capturable`` says if a graph may hold ``apply``."""

    parameters: list[Tensor]

    @property
    def capturable(self) -> bool: ...

    def apply(self, gradients: Gradients) -> None: ...

    def schedule(self) -> None: ...

    def state(self) -> list[Tensor]:
        """What ``apply`` changes besides the parameters, if it is capturable."""

    def holders(self) -> list[Any]:
        """The optimizers, schedulers and dicts whose contents a resumed training needs."""


class Saver(Protocol):
    """Keeps the state of a training. ``state`` is the one to go on from; ``stopping`` says that it must end now."""

    state: Snapshot | None

    @property
    def stopping(self) -> bool: ...

    def due(self) -> bool:
        """Asked after every step."""

    def save(self, state: Snapshot) -> None:
        """It may end the training, by raising a ``BaseException`` that is no ``Exception``."""


@dataclass(frozen=True)
class TrainConfig:
    """How each member is made and trained. ``Net`` documents and checks the fields."""

    model: Callable[[], nn.Module]
    _: KW_ONLY
    epochs: int | None = None
    steps: int | None = None
    batch_size: int = 128
    optimizer: Callable[[Iterable[Any]], Optimizer] | None = None
    param_groups: Callable[[nn.Module], Iterable[Any]] | None = None
    scheduler: Callable[[Optimizer], LRScheduler] | None = None
    scheduler_step: str = "epoch"
    loss: str | Callable[[Tensor, Tensor], Tensor] | None = None
    clip_norm: float | None = None
    augment: CropFlip | Callable[[Any], Any] | None = None
    checkpoints: Sequence[int] = ()
    precision: str = "float32"
    engine: str = "auto"
    block_size: int | None = None


@dataclass(frozen=True, eq=False)
class Job:
    """A recipe with each member's training set and seed.

    ``rows`` is ``(members, size)`` and ``labels`` class numbers of that shape or values
    ``(members, size, outputs)``, both on the host. ``advance`` is told each share of the work as it is done.
    """

    config: TrainConfig
    pool: DeviceDataset
    points: DeviceDataset
    rows: Tensor
    labels: Tensor
    seeds: tuple[int, ...]
    private_seeds: tuple[int, ...]  # for what forward draws
    outputs: int
    device: torch.device
    keep_modules: bool
    advance: Callable[[float], object]
    earlier_engine: str | None = None  # the one that trained the members that these extend
    saver: Saver | None = None
    in_company: bool = False  # other members of the run are trained by other jobs
    channels_last: bool = False

    @property
    def classifies(self) -> bool:
        return self.labels.ndim == 2

    @property
    def size(self) -> int:
        return self.rows.shape[1]

    @property
    def batch_size(self) -> int:
        return min(self.config.batch_size, self.size)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.size // self.batch_size)

    @property
    def steps(self) -> int:
        return self.config.steps or (self.config.epochs or 0) * self.steps_per_epoch

    @property
    def eval_steps(self) -> list[int]:
        """The steps after which members predict: each checkpoint's, and the last."""
        return sorted({self.steps, *(epoch * self.steps_per_epoch for epoch in self.config.checkpoints)})

    def stepped(self, block: range, steps: int = 1) -> None:
        self.advance(steps * len(block) / (self.steps * len(self.seeds)))

    @contextmanager
    def attempt(self) -> Iterator[Job]:
        """This job, with its progress taken back if it fails."""
        done = 0.0

        def advance(share: float) -> None:
            nonlocal done
            done += share
            self.advance(share)

        try:
            yield replace(self, advance=advance)
        except Exception:
            self.advance(-done)
            raise

    def schedules_after(self, step: int) -> bool:
        """Whether the scheduler is stepped once ``step`` steps are done."""
        if self.config.scheduler is None or step == self.steps:
            return False
        return self.config.scheduler_step == "step" or step % self.steps_per_epoch == 0

    def sets(self, block: range, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
        """The rows and labels of some members, ready for a model of type ``dtype``."""
        labels = self.labels[block.start : block.stop].to(device)
        return self.rows[block.start : block.stop].to(device), labels if self.classifies else labels.to(dtype)


@dataclass(frozen=True, eq=False)
class Finished:
    """Some members after training, on the host: ``(members, stops, points, outputs)`` and ``(members, stops)``."""

    outputs: Tensor
    train_error: Tensor
    modules: list[nn.Module]


class Gathered:
    """Copies the parts as they come, so that the predictions are never held twice."""

    def __init__(self, members: int) -> None:
        self._members, self.done = members, 0
        self._all = Finished(torch.empty(0), torch.empty(0), [])

    def add(self, part: Finished) -> None:
        if not self.done:
            outputs, errors = (t.new_empty(self._members, *t.shape[1:]) for t in (part.outputs, part.train_error))
            self._all = Finished(outputs, errors, [])
        at = slice(self.done, self.done + len(part.outputs))
        self._all.outputs[at], self._all.train_error[at], self.done = part.outputs, part.train_error, at.stop
        self._all.modules.extend(part.modules)

    def finished(self) -> Finished:
        return Finished(self._all.outputs[: self.done], self._all.train_error[: self.done], self._all.modules)
