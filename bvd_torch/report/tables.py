"""A table with a row for each grid point, and the CSV file of a sweep."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..decompose.terms import TERMS
from ..results.run import Run
from .rows import NAMES, Entry, Row, collect, results, set_apart

if TYPE_CHECKING:
    from pandas import DataFrame

RESULTS = ("parameters", "members", "train_error", *TERMS, *(f"{name}_stderr" for name in TERMS), *NAMES)


def result_rows(entries: Sequence[Entry], decomposition: str, most: int | None = None, **options: Any) -> list[Row]:
    return collect(entries, lambda run: [results(run, decomposition, **options)], most)


def csv_text(entries: Sequence[Entry]) -> str:
    """Every decomposition that applies, a row for each at each grid point."""
    return as_csv(frame(collect(entries, _every_decomposition), list(dict.fromkeys(["decomposition", *RESULTS]))))


def as_csv(table: DataFrame) -> str:
    """Write a table with no cell that a spreadsheet would run."""
    counts = {name: "Int64" for name in ("parameters", "members") if "loss_stderr" in table}
    cells = table.astype(counts).astype(object).map(_quoted).rename(columns=_quoted)
    text: str = cells.to_csv(index=False, lineterminator="\n")
    if "\r" in text:  # readers end a row there, and the csv module may have left it unquoted
        text = cells.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_ALL)
    return text


def _every_decomposition(run: Run) -> Iterator[dict[str, Any]]:
    for name in run.losses:
        options: dict[str, Any] = {"unbiased": False} if run.members == 1 else {}
        values = results(run, name, **options)
        if run.members == 1:  # one member has a loss, but no variance to tell from its bias
            del values["bias"], values["variance"]
        yield values


def _quoted(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def frame(rows: Sequence[Row], columns: Sequence[str]) -> DataFrame:
    """Make a data frame of the axes and ``columns``."""
    from ..results.terms_frame import TermsFrame

    axes = set_apart(rows[0].point, (*columns, "caveat", "failure"))
    cells = {column: [row.point[name] for row in rows] for name, column in axes.items()}
    cells |= {column: [row.values.get(column, float("nan")) for row in rows] for column in columns}
    if any("caveat" in row.values for row in rows):
        cells["caveat"] = [row.values.get("caveat", "") for row in rows]
    if any(row.failure for row in rows):
        cells["failure"] = [row.failure or "" for row in rows]
    return TermsFrame(cells)
