"""The columns of a table as they are, and their encoding as inputs, which is fitted on the pool."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils import limits
from .cells import Reading, UnusableColumn, check_not_row_numbers, read_column, refuse_columns
from .features import check_not_empty


@dataclass(frozen=True, eq=False)
class Columns:
    """A table's values at the ``pool`` and the ``points``: float64 ``(rows, columns)``, with NaN where one is missing.

    A nominal column holds positions in its ``levels``; a numeric one has None there. ``encoding`` stands in for a
    pool that is no longer at hand.
    """

    names: tuple[Any, ...]
    levels: tuple[tuple[str, ...] | None, ...]
    pool: np.ndarray
    points: np.ndarray
    encoding: list[dict[str, Any]] | None = None

    @classmethod
    def gather(cls, names: Sequence[Any], columns: Iterable[Any], pool: np.ndarray, points: np.ndarray) -> Columns:
        """Gather the rows ``pool`` and ``points`` of columns that ``read_column`` gave."""
        rows = np.concatenate([pool, points])
        values = np.empty((len(rows), len(names)), order="F")
        levels = []
        for position, column in enumerate(columns):
            nominal = not isinstance(column, np.ndarray)
            values[:, position] = (positions_of(column) if nominal else column)[rows]
            levels.append(tuple(column.categories) if nominal else None)
        return cls(tuple(names), tuple(levels), values[: len(pool)], values[len(pool) :])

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
        """Turn rows like those of ``pool`` back into a data frame of numbers and text."""
        columns = [
            column if levels is None else np.array([*levels, np.nan], object)[_codes_of(column)]
            for column, levels in zip(values.T, self.levels, strict=True)
        ]
        return join_columns(columns, list(self.names)).copy()


def positions_of(categorical: Any) -> np.ndarray:
    """Return each cell's position among the categories, or NaN where it is missing."""
    return np.where(categorical.codes < 0, np.nan, categorical.codes)


def _codes_of(positions: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(positions), -1, positions).astype(int)


def is_frame(values: Any) -> bool:
    return hasattr(values, "iloc") and hasattr(values, "columns")


def join_columns(columns: list[Any], names: Any) -> Any:
    """Make a data frame that shares the columns' memory. Names may repeat."""
    import pandas as pd

    frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
    frame.columns = names
    return frame


def read_frame(x: Any) -> Any:
    """Read each column of a data frame as float64 or as categories."""
    check_not_empty(x.shape, "x")
    columns = list(_read_each((column for _, column in x.items()), len(x)))
    _check_no_row_numbers(x)
    return join_columns(columns, x.columns)


def read_frames(x: Any, x_eval: Any) -> Columns:
    """Read the pool's frame and the points' as one, so that each column is numeric in both or nominal in both."""
    import pandas as pd

    if not (is_frame(x) and is_frame(x_eval)):
        raise ValueError(
            "x and x_eval must both be data frames or neither, as only frames are scaled, but they are "
            f"{type(x).__name__} and {type(x_eval).__name__}"
        )
    check_not_empty(x.shape, "x")
    check_not_empty(x_eval.shape, "x_eval")
    if list(x.columns) != list(x_eval.columns):
        if differing := set(x.columns) ^ set(x_eval.columns):
            raise ValueError(f"x and x_eval must have the same columns, but only one has {sorted(map(str, differing))}")
        if not (x.columns.is_unique and x_eval.columns.is_unique):
            raise ValueError("x and x_eval order their columns differently, and repeated names cannot be matched")
        x_eval = x_eval[list(x.columns)]

    def join(pool: Any, points: Any) -> Any:
        whole = pd.concat([pool, points], ignore_index=True)
        return whole.astype("category") if "category" in (pool.dtype.name, points.dtype.name) else whole

    joined = (join(pool, points) for (_, pool), (_, points) in zip(x.items(), x_eval.items(), strict=True))
    table = Columns.gather(x.columns, _read_each(joined, len(x)), np.arange(len(x)), len(x) + np.arange(len(x_eval)))
    _check_no_row_numbers(*[x] if x is x_eval else [x, x_eval])
    return table


def _read_each(columns: Iterable[Any], pool: int) -> Iterator[Any]:
    """Read each column, whose rows from ``pool`` on are those of ``x_eval``. Unusable ones are refused together."""
    reading = Reading(lambda row: f"row {row}" if row < pool else f"row {row - pool} of x_eval")
    errors = {}
    for column in columns:
        try:
            yield read_column(column, reading)
        except UnusableColumn as error:
            errors[column.name] = error
    if errors:
        raise refuse_columns(list(errors.values()), f"To go on without: .drop(columns={list(errors)})")


def _check_no_row_numbers(*frames: Any) -> None:
    """Refuse a column of integers that only numbers the rows of these data frames, unless it is the only input."""
    for position, (name, dtype) in enumerate(frames[0].dtypes.items()):
        if dtype.kind in "iu" and frames[0].shape[1] > 1:
            values = [frame.iloc[:, position].to_numpy(float, na_value=np.nan) for frame in frames]
            check_not_row_numbers(np.concatenate(values), name, "convert it with .astype(float)")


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
            places = {level: place for place, level in enumerate(own["levels"])}
            hot = np.array([*(places.get(level, -1) for level in known), -1])[_codes_of(column)]
            out[np.flatnonzero(hot >= 0), hot[hot >= 0]] = 1
        elif own["std"]:
            scaled = (column - own["mean"]) / own["std"]
            out[:, 0] = scaled if np.isfinite(scaled).all() else np.nan_to_num(scaled)
        if own["marks_missing"]:
            out[:, -1] = np.isnan(column)
    return torch.from_numpy(inputs[:pool]), torch.from_numpy(inputs[pool:])
