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
from .feed import Feed

# For each trained tensor; None where the loss does not depend on it.
Gradients = Sequence[Tensor | None]


class Unsuited(Exception):
    """An engine cannot be shown to give the loop's result. The message says why."""


class Update(Protocol):
    """``parameters`` are the tensors to train. ``capturable`` says if a graph may hold ``apply``."""

    parameters: list[Tensor]
    capturable: bool

    def apply(self, gradients: Gradients) -> None: ...

    def schedule(self) -> None: ...

    def state(self) -> list[Tensor]:
        """What ``apply`` changes besides the parameters, if it is capturable."""


@dataclass(frozen=True)
class Recipe:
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

    recipe: Recipe
    pool: Feed
    points: Feed
    rows: Tensor
    labels: Tensor
    seeds: tuple[int, ...]
    private_seeds: tuple[int, ...]  # for what forward draws
    outputs: int
    device: torch.device
    keep_modules: bool
    advance: Callable[[float], object]
    earlier_engine: str | None = None  # the one that trained the members that these extend
    channels_last: bool = False

    @property
    def classifies(self) -> bool:
        return self.labels.ndim == 2

    @property
    def size(self) -> int:
        return self.rows.shape[1]

    @property
    def batch_size(self) -> int:
        return min(self.recipe.batch_size, self.size)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.size // self.batch_size)

    @property
    def steps(self) -> int:
        return self.recipe.steps or (self.recipe.epochs or 0) * self.steps_per_epoch

    @property
    def stops(self) -> list[int]:
        """The steps after which members predict: each checkpoint's, and the last."""
        return sorted({self.steps, *(epoch * self.steps_per_epoch for epoch in self.recipe.checkpoints)})

    def stepped(self, block: range) -> None:
        self.advance(len(block) / (self.steps * len(self.seeds)))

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
        if self.recipe.scheduler is None or step == self.steps:
            return False
        return self.recipe.scheduler_step == "step" or step % self.steps_per_epoch == 0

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


def join(parts: Iterable[Finished], members: int) -> Finished:
    """Copy the parts as they come, so that the predictions are never held twice."""
    outputs, errors, modules, done = torch.empty(0), [], [], 0
    for part in parts:
        if not done:
            outputs = part.outputs.new_empty(members, *part.outputs.shape[1:])
        outputs[done : done + len(part.outputs)] = part.outputs
        done += len(part.outputs)
        errors.append(part.train_error)
        modules += part.modules
    return Finished(outputs, torch.cat(errors), modules)
