"""How each member is trained: the settings, the steps that follow from them, and the rules that stop it early."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._utils import seeds
from .._utils.arguments import check_int, check_positive
from .._utils.choices import DEFAULT_LOSSES
from ..plans import TrainingSets
from .augment import Mixup


@dataclass(frozen=True)
class TrainConfig:
    """The settings of a training, which ``Net`` documents and checks."""

    model: Callable[[], nn.Module]
    _: KW_ONLY
    epochs: int | None = None
    steps: int | None = None
    batch_size: int = 128
    drop_last: bool = False
    optimizer: Callable[[Iterable[Any]], Optimizer] | None = None
    param_groups: Callable[[nn.Module], Iterable[Any]] | None = None
    scheduler: Callable[..., LRScheduler] | None = None
    scheduler_step: str | None = None
    loss: str | Callable[[Tensor, Tensor], Tensor] | None = None
    output: str | None = None
    class_dim: int | None = None
    clip_norm: float | None = None
    augment: Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None = None
    mix: Mixup | None = None
    ema: float | None = None
    checkpoints: Sequence[int] = ()
    stop: EarlyStopping | Interpolation | None = None
    precision: str = "float32"
    engine: str = "auto"
    block_size: int | None = None

    @property
    def head_name(self) -> str | None:
        """The name of the head: ``output``, or else the one that a built-in loss is for."""
        return self.output or next((head for head, loss in DEFAULT_LOSSES.items() if self.loss == loss), None)

    @property
    def augmentations(self) -> tuple[Callable[[Any], Any], ...]:
        """The parts of ``augment``, in the order of application."""
        return (self.augment,) if callable(self.augment) else tuple(self.augment or ())

    def training_rows(self, size: int) -> int:
        """Count the rows of a member's ``size`` that early stopping leaves it to train on."""
        held = self.stop._held_out(size) if isinstance(self.stop, EarlyStopping) else 0
        return max(1, size - held)

    def functions(self) -> list[tuple[str, Any]]:
        """Return by name the user's code that may run between or during steps."""
        return [(name, getattr(self, name)) for name in ("loss", "augment", "optimizer", "param_groups", "scheduler")]

    @property
    def eval_batch_size(self) -> int:
        """The rows to predict at a time. All engines that call the module share it, as batch statistics may act."""
        return 4 * self.batch_size


@dataclass(frozen=True)
class Timeline:
    """What happens at which step, for training sets of ``size`` rows. Steps count from 1."""

    size: int
    batch_size: int
    steps_per_epoch: int
    steps: int
    eval_steps: tuple[int, ...]  # after these, members predict: each checkpoint's, and the last
    scheduler_period: int | None  # in steps

    @classmethod
    def of(cls, config: TrainConfig, size: int) -> Timeline:
        batch_size = min(config.batch_size, size)
        steps_per_epoch = size // batch_size if config.drop_last else ceil(size / batch_size)
        steps = config.steps or (config.epochs or 0) * steps_per_epoch
        unit = 1 if config.steps else steps_per_epoch  # of the checkpoints
        period = 1 if config.scheduler_step == "step" else steps_per_epoch
        return cls(
            size=size,
            batch_size=batch_size,
            steps_per_epoch=steps_per_epoch,
            steps=steps,
            eval_steps=tuple(sorted({steps, *(count * unit for count in config.checkpoints)})),
            scheduler_period=None if config.scheduler is None else period,
        )

    @property
    def epochs(self) -> int:
        """The number of epochs, of which the last may be cut short."""
        return ceil(self.steps / self.steps_per_epoch)

    def batch_rows(self, step: int) -> int:
        """Count the rows in the batch of step number ``step``."""
        return min(self.batch_size, self.size - (step - 1) % self.steps_per_epoch * self.batch_size)

    def schedules_after(self, step: int) -> bool:
        """Tell whether the scheduler is stepped once ``step`` steps are done."""
        return self.scheduler_period is not None and step % self.scheduler_period == 0 and step < self.steps

    def scheduler_steps(self, step: int) -> int:
        """Count the scheduler's steps before step number ``step``."""
        return 0 if self.scheduler_period is None else (step - 1) // self.scheduler_period

    def epoch(self, step: int) -> float:
        """Return the epochs that are done after ``step`` steps; an int where that is a whole number."""
        epochs, rest = divmod(step, self.steps_per_epoch)
        return step / self.steps_per_epoch if rest else epochs


@dataclass(frozen=True)
class EarlyStopping:
    """Hold out a fraction of each member's own rows, and restore its weights from the epoch of least loss on them.

    A member stops after ``patience`` epochs in which that loss has not fallen by more than ``min_delta``.
    """

    validation: float = 0.1
    patience: int = 10
    _: KW_ONLY
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "validation", check_positive(self.validation, "validation"))
        object.__setattr__(self, "patience", check_int(self.patience, "patience"))
        object.__setattr__(self, "min_delta", check_positive(self.min_delta, "min_delta", or_zero=True))
        if self.validation >= 1:
            raise ValueError(f"validation must be a fraction of a member's rows, below 1, not {self.validation:g}")

    def _held_out(self, size: int) -> int:
        return max(1, round(self.validation * size))


@dataclass(frozen=True)
class Interpolation:
    """Stop a member after the first epoch at whose end its training error is at most ``error``."""

    error: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "error", check_positive(self.error, "error", or_zero=True))


class ValidationSets(NamedTuple):
    """The rows that early stopping holds out, as ``(members, rows, ...)`` on the host."""

    rows: Tensor
    labels: Tensor
    counted: Tensor  # false for a row that training sees a copy or a part of


def hold_out(sets: TrainingSets, rule: EarlyStopping, clusters: Tensor | None) -> tuple[TrainingSets, ValidationSets]:
    """Split each member's rows by its own seed, keeping a cluster, or a bootstrap's copies of a row, together.

    All members hold out equally many rows. Where that cuts through a cluster, its held-out rows do not count.
    """
    fraction = rule.validation
    size = sets.rows.shape[1]
    held = rule._held_out(size)
    if held >= size:
        raise ValueError(f"validation={fraction:g} holds out all of a member's {size} row(s); use a larger size")
    units = (sets.rows if clusters is None else clusters[sets.rows]).numpy()
    orders = []
    counted = []
    for own, seed in zip(units, sets.seeds, strict=True):
        distinct, positions = np.unique(own, return_inverse=True)
        ranks = seeds.stream(seed, "validation").permutation(len(distinct))[positions]
        order = np.argsort(ranks, kind="stable")
        if ranks[order[0]] == ranks[order[held]]:
            raise ValueError(
                f"validation={fraction:g} holds out {held} of a member's {size} rows, which is less than one cluster "
                "or the copies of one row; hold out more"
            )
        orders.append(np.concatenate([order[:held], np.sort(order[held:])]))
        counted.append(ranks[order[:held]] != ranks[order[held]])
    at = torch.arange(len(orders), device="cpu")[:, None], torch.from_numpy(np.stack(orders))
    rows = sets.rows[at]
    labels = sets.labels[at]
    validation = ValidationSets(rows[:, :held], labels[:, :held], torch.from_numpy(np.stack(counted)))
    return replace(sets, rows=rows[:, held:].contiguous(), labels=labels[:, held:].contiguous()), validation
