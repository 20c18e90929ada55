"""A table with a row for each grid point, and the CSV file of a sweep."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..decompose.spec import get_loss
from ..decompose.terms import TERMS
from ..results.run import Run
from .rows import Entry, Row, collect, results, set_apart
from .text import show

if TYPE_CHECKING:
    from pandas import DataFrame

RESULTS = ("parameters", "members", "train_error", *TERMS, *(f"{name}_stderr" for name in TERMS))


def table(entries: Sequence[Entry], decomposition: str, **options: Any) -> DataFrame:
    return frame(collect(entries, lambda run: [results(run, decomposition, **options)]), RESULTS)


def csv_text(entries: Sequence[Entry]) -> str:
    """Every decomposition that applies, a row for each at each point."""
    return as_csv(frame(collect(entries, _every_decomposition), ("decomposition", *RESULTS)))


def as_csv(table: DataFrame) -> str:
    cells = table.astype({"parameters": "Int64", "members": "Int64"}).astype(object)
    text: str = cells.map(_quoted).rename(columns=_quoted).to_csv(index=False, lineterminator="\n")
    return text


def shown(table: DataFrame) -> tuple[DataFrame, list[str]]:
    """A table as text for people, each term with its standard error; and the notes that its marks stand for."""
    axes = list(table.columns[: table.columns.get_loc("parameters")])
    cells = table[axes].astype(object).map(show)
    for name in ("parameters", "members"):
        cells[name] = ["" if math.isnan(value) else f"{value:,.0f}" for value in table[name]]
    cells["train_error"] = [_with_error(value, math.nan) for value in table["train_error"]]
    noisy = bool((table["noise"].abs() > 1e-6).any())
    for name in TERMS[: 3 + noisy]:
        cells[name] = list(map(_with_error, table[name], table[f"{name}_stderr"]))
    remarks = table.reindex(columns=["failure", "caveat"], fill_value="").agg("".join, axis=1)
    marks = {remark: f"[{number}]" for number, remark in enumerate(dict.fromkeys(filter(None, remarks)), 1)}
    if marks:
        cells.insert(cells.shape[1], "note", [marks.get(remark, "") for remark in remarks], allow_duplicates=True)
    notes = [f"{mark} {remark}" for remark, mark in marks.items()]
    return cells, notes + ["The bias includes any noise in the labels."] * (not noisy)


def as_text(table: DataFrame) -> str:
    cells, notes = shown(table)
    return "\n".join([cells.to_string(index=False), *notes])


def _with_error(value: float, error: float) -> str:
    """To the second digit of the error."""
    if not math.isfinite(value) or not 0 < error < math.inf:
        return "" if math.isnan(value) else f"{value:.4g}"
    places = 1 - math.floor(math.log10(error))
    return f"{value:.{places}f} ± {error:.{places}f}" if 0 <= places <= 6 else f"{value:.4g} ± {error:.2g}"


def _every_decomposition(run: Run) -> Iterator[dict[str, Any]]:
    for name in run.losses:
        options: dict[str, Any] = {"unbiased": False} if run.members == 1 and get_loss(name).quadratic else {}
        values = results(run, name, **options)
        if run.members == 1:  # one member has a loss, but no variance to tell from its bias
            del values["bias"], values["variance"]
        yield {"decomposition": name, **values}


def _quoted(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def frame(rows: Sequence[Row], columns: Sequence[str]) -> DataFrame:
    import pandas as pd

    axes = set_apart(rows[0].point, (*columns, "caveat", "failure"))
    cells = {column: [row.point[name] for row in rows] for name, column in axes.items()}
    cells |= {column: [row.values.get(column, float("nan")) for row in rows] for column in columns}
    if any("caveat" in row.values for row in rows):
        cells["caveat"] = [row.values.get("caveat", "") for row in rows]
    if any(row.failure for row in rows):
        cells["failure"] = [row.failure or "" for row in rows]
    return pd.DataFrame(cells)
