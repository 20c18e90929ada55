"""A table as a file holds it, and finding it among rows of cells: below any title, and without rows of totals."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..cells import as_number
from ..columns import join_columns

POSITION = re.compile(r"-?\d+")
NO_HEADER = "no header: the columns are numbered from 0"
SAMPLE = 500  # the rows that show a file's layout
_SAY_HEADER = "say whether the first row is a header with header=True or False (--header, --no-header)"

_TOTAL = r"(?:grand |sub-? ?|overall )?(?:totals?|sums?)|gesamt|summe|totale|totaal|somme|suma|итого|合計|合计|总计"
_LABEL = re.compile(rf"(?:{_TOTAL}|average|avg|mean)\W*", re.IGNORECASE)
_STATISTIC = re.compile(
    r"(?:mean|average|avg|median|mode|min(?:imum)?|max(?:imum)?|range|iqr|count|n|var(?:iance)?|s\.?[de]|sem|cv"
    r"|(?:std?|standard)[ ._]*(?:dev(?:iation)?|err(?:or)?)?|mittelwert|moyenne)\W*",
    re.IGNORECASE,
)
_WITHIN_LABEL = re.compile(rf"\b(?:{_TOTAL})\b", re.IGNORECASE)
_ENDS = 3  # a row of totals may have one of means below it
_BLOCK = 12  # the rows at either end in which statistics of the columns may stand

# A row that is not blank: the line on which it starts, and its cells.
Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Sheet:
    """A data frame whose index numbers the file's rows of data from 0, and what is known of their origin."""

    source: str
    frame: Any
    lines: Any = None  # on which the rows start, where the file has lines
    decimal: str = "."
    notes: tuple[str, ...] = ()  # on what was left out or assumed
    typed: bool = True  # or else a column of text may hold numbers
    declared: Mapping[int, str] = field(default_factory=dict)  # the types that the file gives its columns
    row_names: Any = None  # the unnamed first column that pandas and R write
    reread: Callable[[Collection[int]], Sheet] | None = None  # with these columns as text too

    def where(self, position: int) -> str:
        row = int(self.frame.index[position])
        return f"row {row + 1} of {self.source}" if self.lines is None else f"line {self.lines[row]} of {self.source}"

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
class Layout:
    """The first rows of a table, from any header on, and notes on how they were found."""

    source: str
    rows: Sequence[Row]
    header: bool
    notes: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return len(self.rows[0][1])

    @property
    def last_named(self) -> int:
        """The position of the first row's last filled cell, which every row must reach."""
        return max(position for position, cell in enumerate(self.rows[0][1]) if cell)

    @property
    def body(self) -> Sequence[Row]:
        return self.rows[self.header :]

    def make_sheet(
        self,
        columns: Sequence[np.ndarray],
        lines: Any,
        decimal: str,
        reread: Callable[[set[int]], Sheet] | None = None,
    ) -> Sheet:
        """Make a sheet of the body's columns, which are float64 or text, without a spreadsheet's empty margins."""
        import pandas as pd

        def is_used(position: int) -> bool:
            return any(any(row[position : position + 1]) for _, row in self.rows) or is_filled(columns[position]).any()

        notes = [*self.notes, "decimal comma"] if decimal == "," else list(self.notes)
        kept = list(filter(is_used, range(self.width)))
        names = [self.rows[0][1][position] if self.header else str(number) for number, position in enumerate(kept)]
        series = [pd.Series(columns[position], dtype=columns[position].dtype, copy=False) for position in kept]
        row_names = None
        if names[0] in ("", "Unnamed: 0") and len(names) > 1 and series[0].is_unique:
            row_names = series.pop(0)
            del names[0], kept[0]
            notes.append("the first column names the rows")
        return Sheet(
            self.source,
            join_columns(series, names),
            lines,
            decimal,
            tuple(notes),
            typed=False,
            row_names=row_names,
            reread=None if reread is None else lambda positions: reread({kept[at] for at in positions}),
        )


def is_filled(column: np.ndarray) -> Any:
    return column != "" if column.dtype == object else ~np.isnan(column)


def find_layout(
    source: str, rows: Sequence[Row], name: str | None, header: bool | None, decimal: str, missing: Collection[str]
) -> Layout:
    """Find where the table begins, and whether it has a header.

    ``name`` is that of a column, which shows the header wherever it stands.
    """
    if not rows:
        raise ValueError(f"{source} is empty")
    cells = [row for _, row in rows]
    widths = Counter(map(len, cells))
    width = max(widths, key=lambda count: (widths[count], count))
    named = None if name is None or header is False else _row_naming(cells, name, width)
    start = _below_title(cells, width) if named is None else named
    even = [fit_row(row, rows[start], source) for row in rows[start:]]
    if header is None:
        header = named is not None or _has_header(even[:SAMPLE], decimal, missing, source)
    if header and len(even) == 1:
        raise ValueError(f"{source} has a header but no rows")
    notes = [f"skipped {start} line(s) above the table, from line {rows[0][0]}"] if start else []
    return Layout(source, rows[start:], header, (*notes, *([] if header else [NO_HEADER])))


def fit_row(row: Row, first: Row, source: str) -> list[str]:
    """Return a row's cells, as many as the ``first`` row has. The two may differ only by empty cells at their ends."""
    (line, cells), (first_line, names) = row, first
    if any(names[len(cells) :]) or any(cells[len(names) :]):
        raise ValueError(
            f"line {line} of {source} has {len(cells)} cell(s), but line {first_line} has {len(names)}; correct it, "
            "quote cells that hold the separator, or give another separator= (--separator)"
        )
    return cells[: len(names)] + [""] * (len(names) - len(cells))


def _row_naming(rows: list[list[str]], name: str, width: int) -> int | None:
    """Find the fullest of the first rows that hold the name, as a title may hold it too."""
    holding = [at for at, row in enumerate(rows[:50]) if name.strip().casefold() in map(str.casefold, row)]
    return max(holding, key=lambda at: min(width, sum(map(bool, rows[at]))), default=None)


def _below_title(rows: list[list[str]], width: int) -> int:
    """Find the first row below any title.

    A title is a comment, has far fewer cells than a row, or has words in one cell where rows have more.
    """
    filled = max(sum(map(bool, row)) for row in rows[:SAMPLE])

    def is_title(row: list[str]) -> bool:
        own = [cell for cell in row if cell]
        comment = row[0].startswith("#") and len(row) != width
        # One cell too few could be a header without a name for the rows' names, which must not pass as a title.
        short = len(row) < width and (len(row) <= 2 or len(row) < width - 1) and as_number(row[0]) is None
        lone = len(own) == 1 < filled and (bool(row[0]) or filled > 2)
        return comment or short or (lone and as_number(own[0]) is None and as_number(own[0], ",") is None)

    return next((at for at, row in enumerate(rows) if not is_title(row)), 0)


def _has_header(rows: list[list[str]], decimal: str, missing: Collection[str], source: str) -> bool:
    """Tell whether the first row is a header, from words above columns of numbers, or refuse where that is unclear."""
    marks = {mark.casefold() for mark in missing}

    def kind(cell: str) -> str:
        return "missing" if cell.casefold() in marks else "word" if as_number(cell, decimal) is None else "number"

    def holds_numbers(cells: Sequence[str]) -> bool:
        found = Counter(map(kind, list(filter(None, cells))[:100]))
        return found["number"] > found["word"]

    columns = [column for column in zip(*rows, strict=True) if any(column)]
    first = [column[0] for column in columns]
    width = len(columns)
    if width > 1 and first == ["", *map(str, range(width - 1))]:
        return True
    if width > 1 and first in ([str(n + start) for n in range(width)] for start in (0, 1)):
        if any(kind(cell) == "word" for column in columns for cell in column[1:]):
            return True
        raise ValueError(f"the first row of {source} counts from {first[0]}, as a header might; {_SAY_HEADER}")
    above_numbers = Counter(kind(column[0]) for column in columns if holds_numbers(column[1:]))
    if 0 < above_numbers["word"] <= above_numbers["number"]:
        raise ValueError(f"the first row of {source} has words and numbers above columns of numbers; {_SAY_HEADER}")
    if above_numbers["word"] or above_numbers["number"]:
        return above_numbers["word"] > 0
    # In columns of words alone, a value comes again and a name does not.
    return 2 * sum(column[0] in column[1:] for column in columns) < width


def remove_totals(sheet: Sheet, totals: bool | None) -> Sheet:
    """Leave out the rows that are labelled as totals and add up. With only one of those signs, ``totals`` must say."""
    if totals is False or len(sheet.frame) < 4:
        return sheet
    columns = [column for _, column in sheet.frame.items()]
    labels = columns if sheet.row_names is None else [*columns, sheet.row_names]
    named, hinted = _labelled_rows(labels)
    statistics = _rows_of_statistics(labels)
    named |= statistics
    candidates = sorted({0, len(sheet.frame) - 1} | named | hinted)
    amounts = [column for column in columns if column.dtype != "category"]
    numbers = [values for column in amounts if (values := _numbers(column, candidates, sheet.decimal)) is not None]

    data, doubtful = _find_totals(len(sheet.frame), numbers, named, hinted, statistics)
    if doubtful and totals is None:
        row, reason = min(doubtful.items())
        raise ValueError(
            f"{sheet.where(row)} looks like a row of totals or statistics, as {reason}; leave it out with totals=True "
            "(--totals), or keep it as data with totals=False (--no-totals)"
        )
    if totals and data.all():
        data[-1] = False
    if data.all():
        return sheet
    note = f"left out {(~data).sum()} row(s) of totals, from {sheet.where(int(data.argmin()))}"
    row_names = None if sheet.row_names is None else sheet.row_names[data]
    return replace(sheet, frame=sheet.frame[data], row_names=row_names, notes=(*sheet.notes, note))


def _find_totals(
    rows: int, numbers: list[np.ndarray], named: set[int], hinted: set[int], statistics: set[int]
) -> tuple[np.ndarray, dict[int, str]]:
    """Return a mask of the rows that are data, and of the others those in doubt, with the reason to suspect them.

    A total stands near an end and sums all of the data. A subtotal sums the rows since the one before it.
    """
    ends = {*range(_ENDS), *range(rows - _ENDS, rows), *(row + side for row in statistics for side in (-1, 0, 1))}
    data = np.ones(rows, bool)
    data[list(named & ends)] = False
    previous = -1  # the last total or subtotal
    doubtful = {}
    for row in [*sorted(({rows - 1} | named | hinted) - {0}), 0]:  # subtotals before the totals that skip them
        labelled = row in named or row in hinted
        others = data.copy()
        others[row] = False
        is_total = row in ends and _adds_up(numbers, row, others, 2 if labelled else 4)
        others[: previous + 1] = others[row:] = False
        follows_total = row in named and row in ends and row - 1 == previous >= 0
        if labelled and (is_total or follows_total or _adds_up(numbers, row, others, 2)):
            previous = row
        elif is_total or (row in named and row in ends):
            doubtful[row] = "its numbers are the sums of their columns" if is_total else "it is labelled so"
        else:
            continue
        data[row] = False
    return data, doubtful


def _labelled_rows(columns: list[Any]) -> tuple[set[int], set[int]]:
    """Find the rows that are *named* by their column's only "Total" or the like, and those that only *hint* at it."""
    named: set[int] = set()
    hinted: set[int] = set()
    for column in columns:
        if column.dtype.kind != "O":
            continue
        try:
            distinct = [cell for cell in column.unique().tolist() if isinstance(cell, str)]
        except TypeError:  # cells that are lists are refused later
            continue
        for label in filter(_LABEL.fullmatch, distinct):
            rows = np.flatnonzero(column.isin([label]))
            (named if len(rows) == 1 else hinted).update(rows.tolist())
        if phrases := [cell for cell in distinct if len(cell) < 60 and _WITHIN_LABEL.search(cell)]:
            rows = np.flatnonzero(column.isin(phrases))
            (named if rows.tolist() == [len(column) - 1] else hinted).update(rows.tolist())
    # A category named so, such as a total replacement beside a partial one, is data.
    return named, hinted if 3 * len(hinted) <= len(columns[0]) + 3 and len(hinted) <= 1000 else set()


def _rows_of_statistics(columns: list[Any]) -> set[int]:
    """Find rows such as Minimum and SD at the top, and at the bottom all from the first of them on.

    A short label, such as Max or SD, may be a name or a state, so it counts only beside another.
    """
    for column in (column for column in columns if column.dtype.kind == "O"):
        rows = len(column)
        ends = [*range(min(_BLOCK, rows // 2)), *range(max(rows - _BLOCK, rows // 2), rows)]
        cells = zip(ends, column.iloc[ends], strict=True)
        labels = {row: cell for row, cell in cells if isinstance(cell, str) and _STATISTIC.fullmatch(cell)}
        found = {row for row, label in labels.items() if column.isin([label]).sum() == 1}
        found = {row for row in found if len(labels[row]) > 4 or found & {row - 1, row + 1}}
        if found:
            return found | {*range(min((row for row in found if row >= rows // 2), default=rows), rows)}
    return set()


def _numbers(column: Any, rows: list[int], decimal: str) -> np.ndarray | None:
    """Read a column as numbers, with NaN for words. Return None if it has no number in these rows."""
    import pandas as pd

    def read(cell: Any) -> float | None:
        return as_number(cell, decimal) if isinstance(cell, str) else None

    if column.dtype.kind in "iuf":
        return np.asarray(column.to_numpy(dtype=float, na_value=np.nan))
    if all(read(cell) is None for cell in column.iloc[rows]):
        return None
    codes, distinct = pd.factorize(column)
    return np.array([*map(read, distinct.tolist()), None], dtype=float)[codes]


def _adds_up(numbers: list[np.ndarray], row: int, rows: np.ndarray, least: int) -> bool:
    """Tell whether most of a row's numbers are sums of at least ``least`` values of their columns, up to rounding."""
    filled = [values for values in numbers if np.isfinite(values[row]) and values[row] != 0]
    sums = 0
    for tried, values in enumerate(filled):
        parts = values[rows]
        parts = parts[np.isfinite(parts) & (parts != 0)]
        total = abs(values[row])
        if len(parts) >= least and total > np.abs(parts).max():
            sums += abs(parts.sum() - values[row]) <= 0.002 * total
        if 2 * (tried + 1 - sums) > len(filled):
            return False
    return sums > 0
