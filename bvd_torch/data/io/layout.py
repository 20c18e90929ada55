"""Finding the table in a grid of cells: below any title, with or without a header."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..cells import as_number, find_decimal
from .text import SAMPLE, Grid

_SAY_HEADER = "say whether the first row is a header with header=True or False (--header, --no-header)"


@dataclass(frozen=True)
class Sheet:
    """A data frame as a file holds it, with each row's ``line`` and ``notes`` on what was left out."""

    source: str
    frame: Any
    lines: Sequence[int] | None = None
    decimal: str = "."
    notes: list[str] = field(default_factory=list)

    def where(self, row: int) -> str:
        return f"{f'row {row + 1}' if self.lines is None else f'line {self.lines[row]}'} of {self.source}"


def lay_out(grid: Grid, name: str | None, header: bool | None, decimal: str | None, missing: Collection[str]) -> Sheet:
    """``name`` is that of a column, which shows the header wherever it stands."""
    import pandas as pd

    if not grid.rows:
        raise ValueError(f"{grid.source} is empty")
    widths = Counter(map(len, grid.rows))
    width = max(widths, key=lambda count: (widths[count], count))
    named = None if name is None or header is False else _row_naming(grid, name, width)
    start = _below_title(grid, width) if named is None else named
    first = grid.rows[start]
    for row, line in zip(grid.rows[start:], grid.lines[start:], strict=True):
        if any(first[len(row) :]) or any(row[len(first) :]):
            raise ValueError(
                f"line {line} of {grid.source} has {len(row)} cell(s), but line {grid.lines[start]} has "
                f"{len(first)}; correct it, quote cells that hold {grid.separator!r}, or give another "
                "separator= (--separator)"
            )
    cells = np.full((len(grid.rows) - start, len(first)), "", dtype=object)
    for place, row in enumerate(grid.rows[start:]):
        cells[place, : len(row)] = row[: len(first)]
    cells = cells[:, [any(column) for column in cells.T]]  # the margins of a spreadsheet

    if decimal is None:
        sample = cells[:: max(1, cells.size // 200_000)]
        decimal = find_decimal(sample.flat, grid.separator, grid.source) if grid.separator else "."
    if header is None:
        header = named is not None or _has_header(cells[:SAMPLE], decimal, missing, grid.source)
    notes = [f"skipped {start} line(s) above the table, from line {grid.lines[0]}"] * bool(start)
    notes += ["no header: the columns are numbered from 0"] * (not header) + ["decimal comma"] * (decimal == ",")
    names, body = (list(cells[0]), cells[1:]) if header else (list(map(str, range(cells.shape[1]))), cells)
    if not len(body):
        raise ValueError(f"{grid.source} has a header but no rows")
    if names[0] in ("", "Unnamed: 0") and len(names) > 1 and len(set(body[:, 0])) == len(body):
        names, body = names[1:], body[:, 1:]  # as pandas and R write them
        notes.append("left out the first column, which names the rows")
    frame = pd.DataFrame(body, columns=names, dtype=object)
    return Sheet(grid.source, frame, grid.lines[start + header :], decimal, notes)


def _row_naming(grid: Grid, name: str, width: int) -> int | None:
    """The fullest of the first rows that hold it, as a title may hold it too."""
    rows = grid.rows[:50]
    holding = [at for at, row in enumerate(rows) if name.strip().casefold() in map(str.casefold, row)]
    return max(holding, key=lambda at: min(width, sum(map(bool, rows[at]))), default=None)


def _below_title(grid: Grid, width: int) -> int:
    """A title has far fewer cells than a row, or only words in one or two cells where rows have more."""
    filled = max(sum(map(bool, row)) for row in grid.rows[:SAMPLE])
    for at, row in enumerate(grid.rows):
        own = [cell for cell in row if cell]
        words = all(as_number(cell) is None and as_number(cell, ",") is None for cell in own)
        sparse = len(own) == 1 < filled and (bool(row[0]) or filled > 2)
        if not (row[0].startswith("#") and len(row) != width) and not (words and sparse) and not _short(row, width):
            return at
    return 0


def _short(row: list[str], width: int) -> bool:
    """One cell too few could be a header without a name for the rows' names, which must not pass as a title."""
    return len(row) < width and (len(row) <= 2 or len(row) < width - 1) and as_number(row[0]) is None


def _has_header(cells: np.ndarray, decimal: str, missing: Collection[str], source: str) -> bool:
    absent = {mark.casefold() for mark in missing}

    def kind(cell: str) -> str:
        return "missing" if cell.casefold() in absent else "word" if as_number(cell, decimal) is None else "number"

    first, width = list(cells[0]), cells.shape[1]
    if width > 1 and first == ["", *map(str, range(width - 1))]:
        return True
    if width > 1 and first in ([str(n + start) for n in range(width)] for start in (0, 1)):
        if any(kind(cell) == "word" for cell in cells[1:].flat):
            return True
        raise ValueError(f"the first row of {source} counts from {first[0]}, as a header might; {_SAY_HEADER}")
    kinds = [Counter(map(kind, column[1:])) for column in cells.T]
    numeric = [kind(cell) for cell, found in zip(first, kinds, strict=True) if found["number"] > found["word"]]
    if "word" in numeric and "number" in numeric and numeric.count("word") <= numeric.count("number"):
        raise ValueError(f"the first row of {source} has words and numbers above columns of numbers; {_SAY_HEADER}")
    if "word" in numeric or "number" in numeric:
        return "word" in numeric
    # In columns of words alone, a value comes again and a name does not.
    return 2 * sum(column[0] in column[1:] for column in cells.T) < width
