"""The columns of a table as they are, and their encoding as inputs, which is fitted on the pool."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils import limits
from .cells import Reading, UnusableColumn, read_column, refuse_columns

_FEW_LEVELS = 16  # up to which comparing with each is quicker than a search


@dataclass(frozen=True, eq=False)
class Columns:
    """``pool`` and ``points`` are float64 ``(rows, columns)``, with NaN where a value is missing.

    A nominal column holds positions in its ``levels``; a numeric one has None there. ``encoding`` stands in for a
    pool that is no longer at hand.
    """

    names: tuple[Any, ...]
    levels: tuple[tuple[str, ...] | None, ...]
    pool: np.ndarray
    points: np.ndarray
    encoding: list[dict[str, Any]] | None = None

    @classmethod
    def encoded_as(cls, encoding: list[dict[str, Any]]) -> Columns:
        """Make a table without rows from what ``fit_encoding`` returned."""
        levels = tuple(tuple(column["levels"]) if "levels" in column else None for column in encoding)
        none = np.empty((0, len(encoding)))
        return cls(tuple(column["name"] for column in encoding), levels, none, none, encoding)

    @property
    def nominal(self) -> np.ndarray:
        return np.array([levels is not None for levels in self.levels])

    def as_frame(self, values: np.ndarray) -> Any:
        columns = [
            column if levels is None else np.array([*levels, np.nan], object)[np.nan_to_num(column, nan=-1).astype(int)]
            for column, levels in zip(values.T, self.levels, strict=True)
        ]
        return join_columns(columns, list(self.names)).copy()


def is_frame(values: Any) -> bool:
    return hasattr(values, "iloc") and hasattr(values, "columns")


def typed(frame: Any) -> Any:
    """Return the frame with each column as float64 or as categories."""
    if not frame.shape[1]:
        raise ValueError(f"x has no columns (shape {frame.shape})")
    columns = _read_each((column for _, column in frame.items()), frame.columns, len(frame))
    return join_columns(list(columns), frame.columns)


def join_columns(columns: list[Any], names: Any) -> Any:
    """Make a data frame that shares the columns' memory. Names may repeat."""
    import pandas as pd

    frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
    frame.columns = names
    return frame


def _read_each(columns: Iterable[Any], names: Iterable[Any], pool: int) -> Iterator[Any]:
    """Read each column, whose rows from ``pool`` on are those of ``x_eval``. Unusable ones are refused together."""
    reading = Reading(
        lambda row: f"row {row}" if row < pool else f"row {row - pool} of x_eval",
        declare="convert it with .astype('category')",
        drop="drop it",
        mark_missing="replace it by NaN",
    )
    errors = {}
    for column, name in zip(columns, names, strict=True):
        try:
            yield read_column(column, name, reading)
        except UnusableColumn as error:
            errors[name] = error
    if errors:
        raise refuse_columns(list(errors.values()), f"To go on without: .drop(columns={list(errors)})")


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
    if not x.shape[1]:
        raise ValueError(f"x has no columns (shape {x.shape})")

    def join(pool: Any, points: Any) -> Any:
        whole = pd.concat([pool, points], ignore_index=True)
        return whole.astype("category") if "category" in (pool.dtype.name, points.dtype.name) else whole

    joined = (join(pool, points) for (_, pool), (_, points) in zip(x.items(), x_eval.items(), strict=True))
    return gather(x.columns, _read_each(joined, x.columns, len(x)), np.arange(len(x) + len(x_eval)), len(x))


def gather(names: Sequence[Any], columns: Iterable[Any], rows: np.ndarray, pool: int) -> Columns:
    """Gather what ``read_column`` gives. The first ``pool`` of ``rows`` are the pool, and the rest are the points."""
    values = np.empty((len(rows), len(names)), order="F")
    levels = []
    for position, column in enumerate(columns):
        nominal = not isinstance(column, np.ndarray)
        values[:, position] = (np.where(column.codes < 0, np.nan, column.codes) if nominal else column)[rows]
        levels.append(tuple(column.categories) if nominal else None)
    return Columns(tuple(names), tuple(levels), values[:pool], values[pool:])


def fit_encoding(columns: Columns) -> list[dict[str, Any]]:
    """Describe each column by its ``name``, its ``mean`` and ``std`` or its ``levels``, and ``marks_missing``.

    A numeric column is standardised, and a missing value is its mean. A nominal one is one-hot over the pool's
    levels. A column with missing values in the pool gains an input that marks them.
    """
    encoding = []
    for name, levels, column in zip(columns.names, columns.levels, columns.pool.T, strict=True):
        missing = np.isnan(column)
        known = column[~missing] if missing.any() else column
        own: dict[str, Any] = {"name": name.item() if isinstance(name, np.generic) else name}
        if levels is not None:
            own["levels"] = [levels[code] for code in np.flatnonzero(np.bincount(known.astype(int)))]
        elif len(known) and np.ptp(known) > 0:
            own |= {"mean": float(known.mean()), "std": float(known.std())}
        else:  # what is constant in the pool can teach nothing, and stays 0
            own |= {"mean": 0.0, "std": 0.0}
        encoding.append(own | {"marks_missing": bool(missing.any())})
    return encoding


def encode(columns: Columns) -> tuple[Tensor, Tensor]:
    """Return the pool's and the points' float32 inputs."""
    pool = len(columns.pool)
    encoding = columns.encoding or fit_encoding(columns)
    widths = [len(own.get("levels", [0])) + own["marks_missing"] for own in encoding]
    rows = pool + len(columns.points)
    widest = columns.names[int(np.argmax(widths))]
    what = f"{rows:,} rows of {sum(widths):,} encoded inputs"
    limits.check_memory(8 * rows * sum(widths), what, f"use fewer rows, or drop a column such as {widest!r}")
    inputs = np.zeros((rows, sum(widths)), np.float32)
    for position, (own, out) in enumerate(zip(encoding, np.split(inputs, np.cumsum(widths)[:-1], axis=1), strict=True)):
        column = np.concatenate([columns.pool[:, position], columns.points[:, position]])
        if (known := columns.levels[position]) is not None:
            codes = {level: code for code, level in enumerate(known)}
            levels = np.array([codes[level] for level in own["levels"]])
            if len(levels) <= _FEW_LEVELS:
                out[:, : len(levels)] = (levels[:, None] == column).T
            else:
                present = np.flatnonzero(np.isin(column, levels))
                out[present, np.searchsorted(levels, column[present])] = 1
        elif own["std"]:
            scaled = (column - own["mean"]) / own["std"]
            out[:, 0] = scaled if np.isfinite(scaled).all() else np.nan_to_num(scaled)
        if own["marks_missing"]:
            out[:, -1] = np.isnan(column)
    return torch.from_numpy(inputs[:pool]), torch.from_numpy(inputs[pool:])
