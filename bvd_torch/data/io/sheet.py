"""A table as a file holds it, and finding it among rows of cells: below any title, with or without a header."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..cells import as_number
from ..columns import join_columns

POSITION = re.compile(r"-?\d+")
NO_HEADER = "no header: the columns are numbered from 0"
SAMPLE = 500  # the rows that show a file's layout
_SAY_HEADER = "say whether the first row is a header with header=True or False (--header, --no-header)"


@dataclass(frozen=True)
class Sheet:
    """A data frame whose index numbers the file's rows of data from 0, and what is known of their origin."""

    source: str
    frame: Any
    line_of: Callable[[int], int] | None = None  # from a row's number to its line
    decimal: str = "."
    notes: tuple[str, ...] = ()  # on what was left out or assumed
    typed: bool = True  # or else a category column is just text
    declared: Mapping[int, str] = field(default_factory=dict)  # the types that the file gives its columns
    row_names: Any = None  # the unnamed first column that pandas and R write
    reread: Callable[[Collection[int]], Sheet] | None = None

    def where(self, position: int) -> str:
        row = int(self.frame.index[position])
        return f"{f'row {row + 1}' if self.line_of is None else f'line {self.line_of(row)}'} of {self.source}"

    def with_text(self, positions: Collection[int]) -> Sheet:
        """Return the sheet with these columns as they are spelt in the file, where they were parsed as numbers."""
        dtypes = self.frame.dtypes.tolist()
        parsed = [position for position in positions if dtypes[position].kind == "f"]
        return self.reread(parsed) if parsed and self.reread else self

    def find(self, name: str | int) -> int:
        """Find a column by name, then by name in any letter case, then by position."""
        names = [str(column) for column in self.frame.columns]
        for fold in (str, lambda text: text.strip().casefold()) if isinstance(name, str) else ():
            found = [position for position, column in enumerate(names) if fold(column) == fold(name)]
            if len(found) > 1:
                raise ValueError(f"{self.source} has columns named {name!r} at positions {found}; give the position")
            if found:
                return found[0]
        if POSITION.fullmatch(str(name)) and -len(names) <= int(name) < len(names):
            return int(name) % len(names)
        raise ValueError(f"{self.source} has no column {name!r}; {self.show_columns()}")

    def show_columns(self) -> str:
        names = list(self.frame.columns)
        more = f" and {len(names) - 30} more" if len(names) > 30 else ""
        advice = ", as it has no header; give a position, such as -1 for the last" if NO_HEADER in self.notes else ""
        return f"its columns are {names[:30]}{more}{advice}"


@dataclass(frozen=True)
class Grid:
    """The first rows that are not blank, with the line on which each starts. A spreadsheet has no ``separator``."""

    source: str
    rows: list[list[str]]
    lines: list[int]
    separator: str = ""


@dataclass(frozen=True)
class Layout:
    """The table begins with the row ``start`` of the grid."""

    grid: Grid
    start: int
    header: bool

    @property
    def body(self) -> int:
        return self.start + self.header

    @property
    def width(self) -> int:
        return len(self.grid.rows[self.start])

    @property
    def filled_width(self) -> int:
        """The fewest cells that a row may have."""
        return 1 + max(position for position, cell in enumerate(self.grid.rows[self.start]) if cell)

    def check_row(self, row: list[str], line: int) -> None:
        first = self.grid.rows[self.start]
        if any(first[len(row) :]) or any(row[len(first) :]):
            raise ValueError(
                f"line {line} of {self.grid.source} has {len(row)} cell(s), but line {self.grid.lines[self.start]} "
                f"has {len(first)}; correct it, quote cells that hold {self.grid.separator!r}, or give another "
                "separator= (--separator)"
            )


def find_layout(grid: Grid, name: str | None, header: bool | None, decimal: str, missing: Collection[str]) -> Layout:
    """Find where the table begins, and whether it has a header.

    ``name`` is that of a column, which shows the header wherever it stands.
    """
    if not grid.rows:
        raise ValueError(f"{grid.source} is empty")
    widths = Counter(map(len, grid.rows))
    width = max(widths, key=lambda count: (widths[count], count))
    named = None if name is None or header is False else _row_naming(grid, name, width)
    start = _below_title(grid, width) if named is None else named
    layout = Layout(grid, start, header is not False)
    for row, line in zip(grid.rows[start:], grid.lines[start:], strict=True):
        layout.check_row(row, line)
    if header is None and named is None:
        padded = [(row + [""] * layout.width)[: layout.width] for row in grid.rows[start : start + SAMPLE]]
        cells = np.array(padded, dtype=object)
        filled = cells[:, [any(column) for column in cells.T]]
        layout = Layout(grid, start, _has_header(filled, decimal, missing, grid.source))
    if layout.body == len(grid.rows):
        raise ValueError(f"{grid.source} has a header but no rows")
    return layout


def as_categories(cells: np.ndarray) -> Any:
    """Turn text into a ``Categorical``, so that each different cell is looked at once."""
    import pandas as pd

    codes, distinct = pd.factorize(cells)
    return pd.Categorical.from_codes(codes, pd.Index(distinct, dtype=object))


def is_empty(column: Any) -> np.ndarray:
    return np.asarray(column == "" if column.dtype == "category" else np.isnan(column))


def make_sheet(
    layout: Layout, columns: Sequence[Any], decimal: str, line_of: Callable[[int], int]
) -> tuple[Sheet, list[int]]:
    """Make a sheet of the body's columns, floats or categories. Also return the positions of those kept."""
    import pandas as pd

    grid = layout.grid
    notes = []
    if layout.start:
        notes.append(f"skipped {layout.start} line(s) above the table, from line {grid.lines[0]}")
    if not layout.header:
        notes.append(NO_HEADER)
    if decimal == ",":
        notes.append("decimal comma")

    def filled(position: int) -> bool:
        if any(row[position] for row in grid.rows[layout.start :] if position < len(row)):
            return True
        return not is_empty(columns[position]).all()

    kept = [position for position in range(layout.width) if filled(position)]  # without a spreadsheet's margins
    names = [grid.rows[layout.start][at] if layout.header else str(number) for number, at in enumerate(kept)]
    series = [pd.Series(columns[position], copy=False) for position in kept]
    row_names = None
    if names[0] in ("", "Unnamed: 0") and len(names) > 1 and series[0].is_unique:
        row_names = series.pop(0)
        del names[0], kept[0]
        notes.append("the first column names the rows")
    return Sheet(
        grid.source, join_columns(series, names), line_of, decimal, tuple(notes), row_names=row_names, typed=False
    ), kept


def _row_naming(grid: Grid, name: str, width: int) -> int | None:
    """Find the fullest of the first rows that hold the name, as a title may hold it too."""
    rows = grid.rows[:50]
    holding = [at for at, row in enumerate(rows) if name.strip().casefold() in map(str.casefold, row)]
    return max(holding, key=lambda at: min(width, sum(map(bool, rows[at]))), default=None)


def _below_title(grid: Grid, width: int) -> int:
    """Find the first row below any title.

    A title has far fewer cells than a row, or only words in one or two cells where rows have more.
    """
    filled = max(sum(map(bool, row)) for row in grid.rows[:SAMPLE])
    for at, row in enumerate(grid.rows):
        own = [cell for cell in row if cell]
        words = all(as_number(cell) is None and as_number(cell, ",") is None for cell in own)
        sparse = len(own) == 1 < filled and (bool(row[0]) or filled > 2)
        if not (row[0].startswith("#") and len(row) != width) and not (words and sparse) and not _short(row, width):
            return at
    return 0


def _short(row: list[str], width: int) -> bool:
    """Tell whether a row is short enough for a title.

    One cell too few could be a header without a name for the rows' names, which must not pass as a title.
    """
    return len(row) < width and (len(row) <= 2 or len(row) < width - 1) and as_number(row[0]) is None


def _has_header(cells: np.ndarray, decimal: str, missing: Collection[str], source: str) -> bool:
    absent = {mark.casefold() for mark in missing}

    def kind(cell: str) -> str:
        return "missing" if cell.casefold() in absent else "word" if as_number(cell, decimal) is None else "number"

    first = list(cells[0])
    width = cells.shape[1]
    if width > 1 and first == ["", *map(str, range(width - 1))]:
        return True
    if width > 1 and first in ([str(n + start) for n in range(width)] for start in (0, 1)):
        if any(kind(cell) == "word" for cell in cells[1:].flat):
            return True
        raise ValueError(f"the first row of {source} counts from {first[0]}, as a header might; {_SAY_HEADER}")
    kinds = [Counter(map(kind, column[1:][column[1:] != ""][:100])) for column in cells.T]
    numeric = [kind(cell) for cell, found in zip(first, kinds, strict=True) if found["number"] > found["word"]]
    if "word" in numeric and "number" in numeric and numeric.count("word") <= numeric.count("number"):
        raise ValueError(f"the first row of {source} has words and numbers above columns of numbers; {_SAY_HEADER}")
    if "word" in numeric or "number" in numeric:
        return "word" in numeric
    # In columns of words alone, a value comes again and a name does not.
    return 2 * sum(column[0] in column[1:] for column in cells.T) < width
