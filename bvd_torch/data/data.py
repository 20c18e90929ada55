"""A pool to train on and the points to evaluate at."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils import seeds
from .._utils.arguments import check_choice, check_int
from ..decompose.inputs import as_tensor
from . import columns, features, labels
from .columns import Columns


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Data:
    """The pool (``x``, ``y``) that training sets are drawn from, and the points (``x_eval``, ``y_eval``).

    Args:
        x, x_eval: ``(rows, ...)`` tensors or arrays, or dicts of them, which are left as they are; or
            data frames, whose numeric columns are standardised and nominal ones one-hot encoded, on the pool.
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

    x: Any  # a tensor, or a dict of them
    y: Tensor
    x_eval: Any
    y_eval: Tensor
    task: str
    classes: tuple[Any, ...] | None
    expected: Tensor | None
    noise: Tensor | None
    _normalization: features.Normalization | None
    _columns: Columns | None  # of a table, before their encoding
    _notes: tuple[str, ...]  # on how a file was read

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
        table = columns.read_frames(x, x_eval) if columns.is_frame(x) or columns.is_frame(x_eval) else None
        x, x_eval = features.read_inputs(*((x, x_eval) if table is None else columns.encode(table)))
        pool, points, task = features.count_rows(x), features.count_rows(x_eval), _read_task(task, y, table is not None)
        y, y_eval = _read_y(y, "y", task, pool), _read_y(y_eval, "y_eval", task, points)
        classes = None
        if task == "regression":
            if y.shape[1:] != y_eval.shape[1:]:
                raise ValueError(f"y has shape {tuple(y.shape)} but y_eval {tuple(y_eval.shape)}: outputs differ")
            expected, noise = labels.read_truth(expected, noise, y_eval)
        else:
            if noise is not None:
                raise ValueError("noise is for regression; in classification it follows from expected")
            expected = None if expected is None else labels.read_distribution(expected, points)
            classes, y, y_eval = labels.number_classes(y, y_eval, None if expected is None else expected.shape[1])
        vars(self).update(x=x, y=y, x_eval=x_eval, y_eval=y_eval, task=task, classes=classes)
        vars(self).update(expected=expected, noise=noise, _normalization=features.read_normalization(normalize, x))
        vars(self).update(_columns=table, _notes=())

    @classmethod
    def split(cls, x: Any, y: Any, *, pool: int, seed: int = 0, task: str | None = None, normalize: Any = None) -> Data:
        """Take ``pool`` rows at random for training; the rest are the points."""
        # Reading the whole first lets an error name the row as the caller numbers it.
        frame = columns.is_frame(x)
        x = columns.typed(x) if frame else features.read_columns(x, "x")
        rows, task = len(x) if frame else features.count_rows(x), _read_task(task, y, frame)
        y = _read_y(y, "y", task, rows)
        if check_int(pool, "pool") >= rows:
            raise ValueError(f"pool must be below the {rows} rows so that points are left, but is {pool}")

        def take(part: np.ndarray) -> Any:
            return x.iloc[part] if frame else features.map_inputs(lambda tensor: tensor[part], x)

        order = seeds.stream(check_int(seed, "seed", least=0), "split").permutation(rows)
        first, rest = np.split(order, [int(pool)])
        y = y if isinstance(y, Tensor) else np.array(y, dtype=object)
        return cls(take(first), y[first], take(rest), y[rest], task=task, normalize=normalize)

    @classmethod
    def from_torch(
        cls, train_dataset: Any, eval_dataset: Any, *, task: str | None = None, normalize: Any = None
    ) -> Data:
        """Read two datasets of ``(input, label)`` pairs into memory, once.

        A random transform is therefore drawn once, from a fixed seed. PIL images become uint8
        ``(channels, height, width)``.
        """
        cpu = torch.device("cpu")
        with seeds.fork_rng(cpu):
            seeds.seed_everything(0, cpu)
            pool, points = _collect(train_dataset, "train_dataset"), _collect(eval_dataset, "eval_dataset")
        return cls(*pool, *points, task=task, normalize=normalize)

    @property
    def outputs(self) -> int:
        """How many outputs a model for this data has."""
        return len(self.classes) if self.classes else self.y[0].numel()

    @property
    def inputs(self) -> int:
        """How many values a row of ``x`` has, after any encoding."""
        return sum(tensor[0].numel() for tensor in features.tensors_in(self.x))

    @property
    def columns(self) -> dict[Any, str] | None:
        """For a table, whether each input column is ``"numeric"`` or ``"nominal"``."""
        if self._columns is None:
            return None
        return {
            n: "nominal" if k else "numeric" for n, k in zip(self._columns.names, self._columns.nominal, strict=True)
        }

    def describe(self) -> str:
        """What was understood, so that a misreading shows: the rows, the columns, the task and the classes."""
        lines = [f"{len(self.y) + len(self.y_eval):,} rows: a pool of {len(self.y):,} and {len(self.y_eval):,} points"]
        if (table := self._columns) is None:
            lines.append(f"x: {features.layout(self.x)}")
        else:
            pairs = list(zip(table.names, table.levels, strict=True))
            lines.append(_listing("numeric column(s)", [repr(name) for name, levels in pairs if levels is None]))
            lines.append(_listing("nominal column(s)", [f"{n!r} ({len(v)})" for n, v in pairs if v is not None]))
            missing = int(np.isnan(table.pool).sum() + np.isnan(table.points).sum())
            lines.append(f"{missing:,} missing value(s); {self.inputs:,} inputs after encoding")
        if self.classes:
            lines.append(f"classification, {_listing('classes', list(map(repr, self.classes)))}")
        else:
            lines.append(f"regression, {self.outputs} output(s) from {self.y.min():g} to {self.y.max():g} in the pool")
        return "\n".join([*lines, *self._notes])

    def _with(self, **changes: Any) -> Data:
        """A copy that is not checked again."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def __repr__(self) -> str:
        if self._columns is not None:
            return "Data({})".format(self.describe().replace("\n", "\n     "))
        what = f"{self.outputs} classes" if self.classes else f"{self.outputs} output(s)"
        return (
            f"Data({self.task}, {what}, pool of {len(self.y)}, {len(self.y_eval)} points, x {features.layout(self.x)})"
        )


def _listing(what: str, names: list[str]) -> str:
    more = f" and {len(names) - 40:,} more" * (len(names) > 40)
    return f"{len(names):,} {what}{': ' * bool(names)}{', '.join(names[:40])}{more}"


def _read_task(task: str | None, y: Any, beside_frame: bool) -> str:
    task = labels.infer_task(y, beside_frame=beside_frame) if task is None else task
    check_choice(task, "task", ("classification", "regression"))
    return task


def _read_y(y: Any, name: str, task: str, rows: int) -> Any:
    read = labels.read_values(y, name) if task == "regression" else labels.read_labels(y, name)
    if len(read) != rows:
        raise ValueError(f"{name} has {len(read)} rows but {name.replace('y', 'x')} has {rows}")
    return read


def _collect(dataset: Any, name: str) -> tuple[Any, list[Any]]:
    indexed = hasattr(dataset, "__len__") and not isinstance(dataset, torch.utils.data.IterableDataset)
    if isinstance(dataset, torch.utils.data.DataLoader):
        raise ValueError(f"{name} must be a Dataset of rows, not a DataLoader of batches; pass its .dataset")
    x, y = [], []
    for row, item in enumerate((dataset[i] for i in range(len(dataset))) if indexed else dataset):
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise ValueError(f"{name} must give (input, label) pairs, but row {row} is {item!r:.80}")
        x.append(item[0])
        y.append(item[1])
    if x and isinstance(x[0], Mapping):
        return {key: [_read_item(item[key], name) for item in x] for key in x[0]}, y
    return [_read_item(item, name) for item in x], y


def _read_item(item: Any, name: str) -> Tensor:
    value = as_tensor(item, name)
    return torch.atleast_3d(value).permute(2, 0, 1) if hasattr(item, "getbands") else value
