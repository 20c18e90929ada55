"""How each member is made and trained."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._utils.arguments import check_int, check_positive
from .._utils.choices import DEFAULT_LOSSES
from .augment import Mixup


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


@dataclass(frozen=True)
class Interpolation:
    """Stop a member after the first epoch at whose end its training error is at most ``error``."""

    error: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "error", check_positive(self.error, "error", or_zero=True))


def held_out_rows(fraction: float, size: int) -> int:
    return max(1, round(fraction * size))


@dataclass(frozen=True)
class TrainConfig:
    """``Net`` documents and checks the fields."""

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
        """Return ``output``, or else the head that a built-in loss is for."""
        return self.output or next((head for head, loss in DEFAULT_LOSSES.items() if self.loss == loss), None)

    @property
    def augmentations(self) -> tuple[Callable[[Any], Any], ...]:
        """``augment`` as a sequence, in the order of application."""
        return (self.augment,) if callable(self.augment) else tuple(self.augment or ())

    def training_rows(self, size: int) -> int:
        """Count the rows of a member's ``size`` that early stopping leaves it to train on."""
        held = held_out_rows(self.stop.validation, size) if isinstance(self.stop, EarlyStopping) else 0
        return max(1, size - held)

    def functions(self) -> list[tuple[str, Any]]:
        """Return by name the user's code that may run between or during steps."""
        return [(name, getattr(self, name)) for name in ("loss", "augment", "optimizer", "param_groups", "scheduler")]

    @property
    def eval_batch_size(self) -> int:
        """The same under every engine that calls the module, which may use its batch's statistics in any mode."""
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
        steps_per_epoch = size // batch_size if config.drop_last else -(-size // batch_size)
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
