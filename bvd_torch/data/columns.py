"""The columns of a table as they are, and their encoding as inputs, which is fitted on the pool."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils import limits
from .cells import Reading, read_column


@dataclass(frozen=True, eq=False)
class Columns:
    """``pool`` and ``points`` are float64 ``(rows, columns)``, with NaN where a value is missing.

    A nominal column holds positions in its ``levels``; a numeric one has None there.
    """

    names: tuple[Any, ...]
    levels: tuple[tuple[str, ...] | None, ...]
    pool: np.ndarray
    points: np.ndarray

    @property
    def nominal(self) -> np.ndarray:
        return np.array([levels is not None for levels in self.levels])

    def as_frame(self, values: np.ndarray) -> Any:
        import pandas as pd

        columns = [
            column if levels is None else np.array([*levels, np.nan], object)[np.nan_to_num(column, nan=-1).astype(int)]
            for column, levels in zip(values.T, self.levels, strict=True)
        ]
        return pd.DataFrame(dict(enumerate(columns))).set_axis(list(self.names), axis=1)


def is_frame(values: Any) -> bool:
    return hasattr(values, "iloc") and hasattr(values, "columns")


def typed(frame: Any, pool: int | None = None) -> Any:
    """With each column as float64 or as categories. The rows from ``pool`` on are those of ``x_eval``."""
    import pandas as pd

    if not frame.shape[1]:
        raise ValueError(f"x has no columns (shape {frame.shape})")
    reading = Reading(
        lambda row: f"row {row}" if pool is None or row < pool else f"row {row - pool} of x_eval",
        declare="convert it with .astype('category')",
        drop="drop it",
        mark_missing="replace it by NaN",
    )
    columns = [read_column(frame.iloc[:, place], name, reading) for place, name in enumerate(frame.columns)]
    return pd.DataFrame(dict(enumerate(columns))).set_axis(frame.columns, axis=1)


def read_frames(x: Any, x_eval: Any) -> Columns:
    import pandas as pd

    if not (is_frame(x) and is_frame(x_eval)):
        raise ValueError(
            "x and x_eval must both be data frames or neither, as only frames are scaled, but they are "
            f"{type(x).__name__} and {type(x_eval).__name__}"
        )
    for frame, name, role in ((x, "x", "pool"), (x_eval, "x_eval", "points")):
        if not len(frame):
            raise ValueError(f"{name} has no rows (shape {frame.shape}), so there is no {role} to use")
    if list(x.columns) != list(x_eval.columns):
        if differing := set(x.columns) ^ set(x_eval.columns):
            raise ValueError(f"x and x_eval must have the same columns, but only one has {sorted(map(str, differing))}")
        if not (x.columns.is_unique and x_eval.columns.is_unique):
            raise ValueError("x and x_eval order their columns differently, and repeated names cannot be matched")
        x_eval = x_eval[list(x.columns)]
    parts = [frame.set_axis(range(frame.shape[1]), axis=1) for frame in (x, x_eval)]
    declared = {place: "category" for part in parts for place, dtype in part.dtypes.items() if dtype == "category"}
    whole = typed(pd.concat(parts, ignore_index=True).astype(declared).set_axis(x.columns, axis=1), len(x))
    values, levels = np.empty(whole.shape, order="F"), []
    for place, (_, column) in enumerate(whole.items()):
        nominal = column.dtype == "category"
        values[:, place] = column.cat.codes.where(column.notna()) if nominal else column
        levels.append(tuple(column.cat.categories) if nominal else None)
    return Columns(tuple(x.columns), tuple(levels), values[: len(x)], values[len(x) :])


def encode(columns: Columns) -> tuple[Tensor, Tensor]:
    """The pool's and the points' float32 inputs.

    A numeric column is standardised, and a missing value is its mean. A nominal one is one-hot over the pool's
    levels. A column with missing values in the pool gains an input that marks them.
    """
    pool = len(columns.pool)
    known = [column[~np.isnan(column)] for column in columns.pool.T]
    seen = [None if levels is None else np.unique(values) for values, levels in zip(known, columns.levels, strict=True)]
    widths = [(1 if s is None else len(s)) + (len(values) < pool) for s, values in zip(seen, known, strict=True)]
    rows, widest = pool + len(columns.points), columns.names[int(np.argmax(widths))]
    what = f"{rows:,} rows of {sum(widths):,} encoded inputs"
    limits.check_memory(8 * rows * sum(widths), what, f"use fewer rows, or drop a column such as {widest!r}")
    inputs = np.zeros((rows, sum(widths)), np.float32)
    for place, out in enumerate(np.split(inputs, np.cumsum(widths)[:-1], axis=1)):
        column, values = np.concatenate([columns.pool[:, place], columns.points[:, place]]), known[place]
        if (levels := seen[place]) is not None:
            present = np.flatnonzero(np.isin(column, levels))
            out[present, np.searchsorted(levels, column[present])] = 1
        elif len(values) and np.ptp(values) > 0:  # what is constant in the pool can teach nothing, and stays 0
            out[:, 0] = np.nan_to_num((column - values.mean()) / values.std())
        if len(values) < pool:
            out[:, -1] = np.isnan(column)
    return torch.from_numpy(inputs[:pool]), torch.from_numpy(inputs[pool:])
