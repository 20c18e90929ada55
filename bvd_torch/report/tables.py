"""A table with a row for each grid point, and the CSV file of a sweep."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..decompose.terms import TERMS
from ..run import Run
from .rows import Entry, Row, collect, results, set_apart

if TYPE_CHECKING:
    from pandas import DataFrame

RESULTS = ("parameters", "members", "train_error", *TERMS, *(f"{name}_stderr" for name in TERMS))


def table(entries: Sequence[Entry], decomposition: str, **options: Any) -> DataFrame:
    return frame(collect(entries, lambda run: [results(run, decomposition, **options)]), RESULTS)


def csv_text(entries: Sequence[Entry]) -> str:
    """Every decomposition that applies, a row for each at each point."""
    cells = frame(collect(entries, _every_decomposition), ("decomposition", *RESULTS))
    cells = cells.astype({"parameters": "Int64", "members": "Int64"}).astype(object)
    text: str = cells.map(_as_text).rename(columns=_as_text).to_csv(index=False, lineterminator="\n")
    return text


def _every_decomposition(run: Run) -> Iterator[dict[str, Any]]:
    names = ["zero_one"] * (run.task == "classification") + ["squared"] + ["cross_entropy"] * run.logits
    for name in names:
        options: dict[str, Any] = {"unbiased": False} if run.members == 1 and name != "cross_entropy" else {}
        values = results(run, name, **options)
        if run.members == 1:  # one member has a loss, but no variance to tell from its bias
            del values["bias"], values["variance"]
        yield {"decomposition": name, **values}


def _as_text(cell: Any) -> Any:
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
