"""Further inputs and sets of points, checked against the pool and prepared as it was.

A learner is handed all the points joined, and its outputs are cut apart again.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import columns, features, lazy
from .cells import Reading, as_number, read_column
from .columns import Columns
from .lazy import LazyRows, example_of
from .origin import Origin, origin_of
from .splitting import read_clusters

MAIN = "main"  # the name of x_eval and y_eval among the sets


@dataclass(frozen=True, eq=False)
class EvalSet:
    """Points with their labels, as on ``Data``. ``table_values`` are a table's before their encoding."""

    x: Any
    y: Tensor
    clusters: Tensor | None = None
    table_values: np.ndarray | None = None
    origin: Origin = field(default_factory=Origin)


def check_names(eval_sets: Any) -> Mapping[str, Any]:
    if not isinstance(eval_sets, Mapping):
        raise ValueError(f"eval_sets must map names to sets of points, but is a {type(eval_sets).__name__}")
    for name in eval_sets:
        if not isinstance(name, str) or name in ("", MAIN):
            raise ValueError(f"a set's name must be text other than {MAIN!r}, which is x_eval's, not {name!r}")
    return eval_sets


def read_eval_set(
    name: str, given: Any, preprocessing: Preprocessing, read_labels: Callable[[Any, str], Tensor]
) -> tuple[EvalSet, Columns | None]:
    """Return the set, and the table with any nominal levels that only this set has."""
    what = f"eval_sets[{name!r}]"
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise ValueError(f"{what} must be (x, y) or (x, y, clusters), not a {type(given).__name__}")
    if preprocessing.table is not None and not columns.is_frame(given[0]):
        raise ValueError(f"x of {what} must be a data frame, as the pool is a table, not a {type(given[0]).__name__}")
    x, table = preprocessing.read(given[0], f"x of {what}")
    rows = lazy.count_rows(x)
    y = read_labels(given[1], f"y of {what}")
    if len(y) != rows:
        raise ValueError(f"{what} has {rows} rows of x but {len(y)} of y")
    clusters = read_clusters(given[2], f"the clusters of {what}", rows) if len(given) == 3 else None
    if table is None:
        return EvalSet(x, y, clusters), None
    return EvalSet(x, y, clusters, table.points, origin_of(given[0])), table


def join(sets: Sequence[EvalSet]) -> EvalSet:
    tables = [own.table_values for own in sets if own.table_values is not None]
    return EvalSet(
        x=lazy.concatenate([own.x for own in sets]),
        y=torch.cat([own.y for own in sets]),
        table_values=np.concatenate(tables) if tables else None,
    )


def match_rows(pool: Any, x: Any, name: str) -> Any:
    """Read ``x`` as inputs like the pool's."""
    if isinstance(x, LazyRows):
        return replace(x, example=features.match_inputs(example_of(pool), x.example, name))
    return features.match_inputs(example_of(pool), features.read_columns(x, name), name)


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """``pool`` needs only one row. ``raw_points`` are the table's points as they were read."""

    pool: Any
    table: Columns | None
    raw_points: Any

    def read(self, x: Any, name: str) -> tuple[Any, Columns | None]:
        """Return the inputs, and for a data frame the table with its rows as the points."""
        if not columns.is_frame(x):
            return match_rows(self.pool, x, name), None
        if self.table is None:
            raise ValueError(f"{name} is a data frame, but the pool is none; pass an array like the pool")
        table = _read_frame(x, name, self.table, self.raw_points)
        return columns.encode(table)[1], table

    def then(self, predict: Callable[[Any], Tensor], x: Any) -> Tensor:
        if self.table is not None and not (columns.is_frame(x) or isinstance(x, Tensor)):
            raise ValueError(f"x must be a data frame, as the pool is a table, not a {type(x).__name__}")
        return predict(self.read(x, "the x to predict at")[0])


def _read_frame(x: Any, name: str, table: Columns, raw_points: Any) -> Columns:
    if not len(x):
        raise ValueError(f"{name} has no rows (shape {x.shape})")
    reading = Reading(
        lambda row: f"row {row} of {name}",
        declare="make it so in the pool too",
        drop="drop it from the pool too",
        mark_missing="replace it by NaN",
    )
    values = np.empty((len(x), len(table.names)), order="F")
    levels = list(table.levels)
    for place, column in enumerate(_matching_columns(x, name, table.names)):
        if (known := levels[place]) is not None:
            values[:, place], levels[place] = _nominal(column, known, reading)
        elif column.dtype.kind in "mM":
            values[:, place] = _seconds(column, raw_points[column.name], table.points[:, place])
        else:
            values[:, place] = _numeric(column, name, reading)
    return replace(table, levels=tuple(levels), points=values)


def _matching_columns(frame: Any, name: str, names: tuple[Any, ...]) -> list[Any]:
    """Find the pool's columns in a frame.

    They come in the pool's order, and others, such as the target, are ignored.
    """
    if tuple(frame.columns) == names:
        return [column for _, column in frame.items()]
    for wanted in names:
        if (count := list(frame.columns).count(wanted)) != 1 or names.count(wanted) != 1:
            raise ValueError(f"{name} must have each column of the pool once, but has {count} named {wanted!r}")
    return [frame[wanted] for wanted in names]


def _nominal(column: Any, known: tuple[str, ...], reading: Reading) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return positions in the known levels, after which any new ones are put."""
    # What the pool has as a level, such as "NA", is no mark of a missing value.
    taken = {level.casefold() for level in known}
    reading = replace(reading, missing=[mark for mark in reading.missing if mark.casefold() not in taken])
    read = read_column(column, column.name, reading, nominal=True)
    levels = tuple(dict.fromkeys([*known, *read.categories]))
    _check_not_respelt(known, levels[len(known) :], column.name)
    codes = read.set_categories(levels).codes
    return np.where(codes < 0, np.nan, codes), levels


def _check_not_respelt(known: tuple[str, ...], new: tuple[str, ...], name: object) -> None:
    """Refuse a known level in another spelling, such as 1 for 01, which would be encoded as one never seen."""

    def meaning(level: str) -> object:
        number = as_number(level)
        return level.casefold() if number is None else number

    spellings = {meaning(level): level for level in known}
    for level in new:
        if meaning(level) in spellings:
            raise ValueError(f"column {name!r} holds {level!r}, which the pool spells {spellings[meaning(level)]!r}")


def _numeric(column: Any, name: str, reading: Reading) -> np.ndarray:
    read = read_column(column.astype(object) if column.dtype == "category" else column, column.name, reading)
    if not isinstance(read, np.ndarray):
        raise ValueError(f"column {column.name!r} is numeric in the pool, but in {name} holds {read.categories[0]!r}")
    return read


def _seconds(times: Any, raw: Any, seconds: np.ndarray) -> np.ndarray:
    """Count seconds from the table's earliest time, which is any point's ``raw`` time less its ``seconds``."""
    known = int(np.isnan(seconds).argmin())
    if raw.dtype.kind != times.dtype.kind or np.isnan(seconds[known]):
        raise ValueError(f"column {times.name!r} holds times ({times.dtype}), but among the points it does not")
    elapsed: np.ndarray = (times - raw.iloc[known]).dt.total_seconds().to_numpy(float, na_value=np.nan)
    return elapsed + seconds[known]
