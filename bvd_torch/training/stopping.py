"""Rules that end each member's training by itself, before the last epoch."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .._utils import seeds
from .._utils.arguments import check_int, check_positive
from ..plans import TrainingSets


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


@dataclass(frozen=True, eq=False)
class ValidationSets:
    """``(members, rows, ...)`` on the host. ``counted`` is false for a row that training sees a copy or a part of."""

    rows: Tensor
    labels: Tensor
    counted: Tensor


def held_out_rows(fraction: float, size: int) -> int:
    return max(1, round(fraction * size))


def hold_out(sets: TrainingSets, fraction: float, clusters: Tensor | None) -> tuple[TrainingSets, ValidationSets]:
    """Split each member's rows by its own seed, keeping a cluster, or a bootstrap's copies of a row, together.

    All members hold out equally many rows. Where that cuts through a cluster, its held-out rows do not count.
    """
    size = sets.rows.shape[1]
    held = held_out_rows(fraction, size)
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
