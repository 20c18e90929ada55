"""Rows of totals, which spreadsheets have below, above or among the data."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from ..cells import as_number
from .sheet import Sheet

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


def remove_totals(sheet: Sheet, totals: bool | None) -> Sheet:
    """Leave out the rows that are labelled as totals and add up. With only one of those signs, ``totals`` must say."""
    if totals is False or len(sheet.frame) < 4:
        return sheet
    columns = [column for _, column in sheet.frame.items()]
    labels = columns if sheet.row_names is None else [*columns, sheet.row_names]
    named, hinted = _labelled_rows(labels)
    statistics = _rows_of_statistics(labels)
    named |= statistics
    last = len(sheet.frame) - 1
    candidates = sorted({0, last} | named | hinted)
    amounts = [column for column in columns if column.dtype != "category"]
    numbers = [values for column in amounts if (values := _numbers(column, candidates, sheet.decimal)) is not None]

    data, doubtful = _classify(candidates, named, hinted, numbers, last + 1, statistics)
    if doubtful and totals is None:
        row, reason = min(doubtful.items())
        raise ValueError(
            f"{sheet.where(row)} looks like a row of totals or statistics, as {reason}; leave it out with totals=True "
            "(--totals), or keep it as data with totals=False (--no-totals)"
        )
    if totals and data.all():
        data[last] = False
    if data.all():
        return sheet
    note = f"left out {(~data).sum()} row(s) of totals, from {sheet.where(int(data.argmin()))}"
    row_names = None if sheet.row_names is None else sheet.row_names[data]
    return replace(sheet, frame=sheet.frame[data], row_names=row_names, notes=(*sheet.notes, note))


def _classify(
    candidates: list[int], named: set[int], hinted: set[int], numbers: list[np.ndarray], rows: int, statistics: set[int]
) -> tuple[np.ndarray, dict[int, str]]:
    """Return which rows are data, and of the others those that are in doubt, with the reason to suspect them."""
    ends = {*range(_ENDS), *range(rows - _ENDS, rows), *statistics}
    ends |= {row + side for row in statistics for side in (-1, 1)}
    data = np.ones(rows, bool)
    data[list(named & ends)] = False
    previous_total = -1
    doubtful = {}
    for row in sorted(candidates, key=lambda row: row or rows):  # subtotals before the totals that skip them
        labelled = row in named or row in hinted
        others = data & (np.arange(rows) != row)
        is_total = row in ends and _adds_up(numbers, row, others, 2 if labelled else 4)
        others[: previous_total + 1] = False
        others[row:] = False
        below_total = row in named and row in ends and row - 1 == previous_total >= 0
        if labelled and (is_total or below_total or _adds_up(numbers, row, others, 2)):
            previous_total = row
        elif is_total:
            doubtful[row] = "its numbers are the sums of their columns"
        elif row in named and row in ends:
            doubtful[row] = "it is labelled so"
        else:
            continue
        data[row] = False
    return data, doubtful


def _labelled_rows(columns: list[Any]) -> tuple[set[int], set[int]]:
    """Find the rows with the only cell that is "Total" or the like, and others that hold the word, as "North total"."""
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
        ends = {
            row: column.iloc[row]
            for row in (*range(min(_BLOCK, rows // 2)), *range(max(rows - _BLOCK, rows // 2), rows))
        }
        labels = {row: cell for row, cell in ends.items() if isinstance(cell, str) and _STATISTIC.fullmatch(cell)}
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
