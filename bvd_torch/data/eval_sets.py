"""Further inputs and sets of points, checked against the pool and prepared as it was."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from .cells import MISSING, Reading, as_number, read_column
from .columns import Columns, encode, is_frame, positions_of
from .features import check_not_empty
from .lazy import match_rows
from .origin import Origin

MAIN = "main"  # the name of x_eval and y_eval among the sets


@dataclass(frozen=True, eq=False)
class EvalSet:
    """A set of points with their labels, as on ``Data``. ``table_values`` are a table's before their encoding."""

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


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """What new inputs must match: one row of the ``pool`` and, for a ``table``, its points as they were read."""

    pool: Any
    table: Columns | None
    raw_points: Any

    def read(self, x: Any, name: str) -> tuple[Any, Columns | None]:
        """Return the inputs, and for a data frame the table with its rows as the points and with any new levels."""
        if not is_frame(x):
            return match_rows(self.pool, x, name), None
        if self.table is None:
            raise ValueError(f"{name} is a data frame, but the pool is none; pass an array like the pool")
        check_not_empty(x.shape, name)
        reading = Reading(
            lambda row: f"row {row} of {name}", declare="make it so in the pool too", drop="drop it from the pool too"
        )
        values = np.empty((len(x), len(self.table.names)), order="F")
        levels = list(self.table.levels)
        for place, column in enumerate(_matching_columns(x, name, self.table.names)):
            if (known := levels[place]) is not None:
                values[:, place], levels[place] = _nominal(column, known, reading)
            elif column.dtype.kind in "mM":
                values[:, place] = _seconds(column, self.raw_points[column.name], self.table.points[:, place])
            else:
                values[:, place] = _numeric(column, name, reading)
        table = replace(self.table, levels=tuple(levels), points=values)
        return encode(table)[1], table

    def then(self, predict: Callable[[Any], Tensor], x: Any) -> Tensor:
        """Prepare ``x``, and predict at it. The tensor of a table's inputs counts as encoded."""
        if self.table is not None and not (is_frame(x) or isinstance(x, Tensor)):
            raise ValueError(f"x must be a data frame, as the pool is a table, not a {type(x).__name__}")
        return predict(self.read(x, "the x to predict at")[0])


def _matching_columns(frame: Any, name: str, names: tuple[Any, ...]) -> list[Any]:
    """Find the pool's columns in a frame, in the pool's order. Others, such as the target, are ignored."""
    if tuple(frame.columns) == names:
        return [column for _, column in frame.items()]
    for wanted in names:
        if (count := list(frame.columns).count(wanted)) != 1 or names.count(wanted) != 1:
            raise ValueError(f"{name} must have each column of the pool once, but has {count} named {wanted!r}")
    return [frame[wanted] for wanted in names]


def _nominal(column: Any, known: tuple[str, ...], reading: Reading) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the cells' positions among the levels, and the levels: the known ones, and then any new ones."""
    # What the pool has as a level, such as "NA", is no mark of a missing value.
    taken = {level.casefold() for level in known}
    reading = replace(reading, missing=[mark for mark in MISSING if mark.casefold() not in taken])
    read = read_column(column, reading, nominal=True)
    levels = tuple(dict.fromkeys([*known, *read.categories]))
    # A known level in another spelling, such as 1 for 01, would be encoded as one that was never seen.
    spellings = {_meaning(level): level for level in known}
    for level in levels[len(known) :]:
        if (spelling := spellings.get(_meaning(level))) is not None:
            raise ValueError(f"column {column.name!r} holds {level!r}, which the pool spells {spelling!r}")
    return positions_of(read.set_categories(levels)), levels


def _meaning(level: str) -> str | float:
    number = as_number(level)
    return level.casefold() if number is None else number


def _numeric(column: Any, name: str, reading: Reading) -> np.ndarray:
    read = read_column(column.astype(object) if column.dtype == "category" else column, reading)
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
