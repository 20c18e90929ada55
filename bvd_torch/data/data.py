"""A pool to train on and the points to evaluate at."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import seeds
from ..arguments import one_of, whole
from ..decompose.inputs import as_tensor
from . import features, labels


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Data:
    """The pool (``x``, ``y``) that training sets are drawn from, and the points (``x_eval``, ``y_eval``).

    Args:
        x, x_eval: ``(rows, ...)`` tensors or arrays, which are left as they are, or numeric data
            frames, whose columns are standardised on the pool.
        y, y_eval: labels ``(rows,)`` of any sortable type, or values ``(rows,)`` or ``(rows, outputs)``.
            Labels are stored as positions in ``classes``.
        task: ``"classification"`` or ``"regression"``. By default a float ``y`` means regression.
        expected: the expected label or the class distribution at the points, where it is known.
        noise: a regression label's variance, one number or ``(points,)``. Without it, that is
            estimated from how far ``y_eval`` lies from ``expected``.
        normalize: how uint8 images are scaled when a batch is drawn: ``"pool"`` for the pool's mean
            and deviation by channel, or ``(mean, std)`` for pixels from 0 to 1. None only casts them.

    >>> Data(torch.zeros(3, 2), ["cat", "dog", "cat"], torch.zeros(1, 2), ["emu"]).classes
    ('cat', 'dog', 'emu')
    """

    x: Tensor
    y: Tensor
    x_eval: Tensor
    y_eval: Tensor
    task: str
    classes: tuple[Any, ...] | None
    expected: Tensor | None
    noise: Tensor | None
    _normalization: features.Normalization | None

    def __init__(
        self,
        x: Any,
        y: Any,
        x_eval: Any,
        y_eval: Any,
        *,
        task: str | None = None,
        expected: Any = None,
        noise: Any = None,
        normalize: Any = None,
    ) -> None:
        x, x_eval = features.read_inputs(x, x_eval)
        task = _read_task(task, y)
        y, y_eval = _read_y(y, "y", task, len(x)), _read_y(y_eval, "y_eval", task, len(x_eval))
        classes = None
        if task == "regression":
            if y.shape[1:] != y_eval.shape[1:]:
                raise ValueError(f"y has shape {tuple(y.shape)} but y_eval {tuple(y_eval.shape)}: outputs differ")
            expected, noise = labels.read_truth(expected, noise, y_eval)
        else:
            if noise is not None:
                raise ValueError("noise is for regression; in classification it follows from expected")
            expected = None if expected is None else labels.read_distribution(expected, len(x_eval))
            classes, y, y_eval = labels.number_classes(y, y_eval, None if expected is None else expected.shape[1])
        vars(self).update(x=x, y=y, x_eval=x_eval, y_eval=y_eval, task=task, classes=classes)
        vars(self).update(expected=expected, noise=noise, _normalization=features.read_normalization(normalize, x))

    @classmethod
    def split(cls, x: Any, y: Any, *, pool: int, seed: int = 0, task: str | None = None, normalize: Any = None) -> Data:
        """Take ``pool`` rows at random for training; the rest are the points."""
        # Reading the whole first lets an error name the row as the caller numbers it.
        if features.is_frame(x):
            features.frame_values(x, "x")
            take = x.iloc
        else:
            take = x = features.read_rows(x, "x")
        task = _read_task(task, y)
        y = _read_y(y, "y", task, len(x))
        if whole(pool, "pool") >= len(x):
            raise ValueError(f"pool must be below the {len(x)} rows so that points are left, but is {pool}")
        order = seeds.stream(whole(seed, "seed", least=0), "split").permutation(len(x))
        first, rest = np.split(order, [int(pool)])
        y = y if isinstance(y, Tensor) else np.array(y, dtype=object)
        return cls(take[first], y[first], take[rest], y[rest], task=task, normalize=normalize)

    @classmethod
    def from_torch(
        cls, train_dataset: Any, eval_dataset: Any, *, task: str | None = None, normalize: Any = None
    ) -> Data:
        """Read two datasets of ``(input, label)`` pairs into memory, once.

        A random transform is therefore drawn once, from a fixed seed. PIL images become uint8
        ``(channels, height, width)``.
        """
        cpu = torch.device("cpu")
        with seeds.kept_globals(cpu):
            seeds.seed_globals(0, cpu)
            pool, points = _collect(train_dataset, "train_dataset"), _collect(eval_dataset, "eval_dataset")
        return cls(*pool, *points, task=task, normalize=normalize)

    @property
    def outputs(self) -> int:
        """How many outputs a model for this data has."""
        return len(self.classes) if self.classes else self.y[0].numel()

    def __repr__(self) -> str:
        what = f"{self.outputs} classes" if self.classes else f"{self.outputs} output(s)"
        return (
            f"Data({self.task}, {what}, pool of {len(self.x)}, {len(self.x_eval)} points, "
            f"inputs {tuple(self.x.shape[1:])} {self.x.dtype})"
        )


def _read_task(task: str | None, y: Any) -> str:
    task = labels.infer_task(y) if task is None else task
    one_of(task, "task", ("classification", "regression"))
    return task


def _read_y(y: Any, name: str, task: str, rows: int) -> Any:
    read = labels.read_values(y, name) if task == "regression" else labels.read_labels(y, name)
    if len(read) != rows:
        raise ValueError(f"{name} has {len(read)} rows but {name.replace('y', 'x')} has {rows}")
    return read


def _collect(dataset: Any, name: str) -> tuple[list[Tensor], list[Any]]:
    indexed = hasattr(dataset, "__len__") and not isinstance(dataset, torch.utils.data.IterableDataset)
    if isinstance(dataset, torch.utils.data.DataLoader):
        raise ValueError(f"{name} must be a Dataset of rows, not a DataLoader of batches; pass its .dataset")
    x, y = [], []
    for row, item in enumerate((dataset[i] for i in range(len(dataset))) if indexed else dataset):
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise ValueError(f"{name} must give (input, label) pairs, but row {row} is {item!r:.80}")
        value = as_tensor(item[0], name)
        if hasattr(item[0], "getbands"):
            value = torch.atleast_3d(value).permute(2, 0, 1)
        x.append(value)
        y.append(item[1])
    return x, y
