"""A row for each grid point, and the CSV file of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..arguments import one_of
from ..decompose.terms import TERMS
from ..run import Run

if TYPE_CHECKING:
    from pandas import DataFrame

DECOMPOSITIONS = ("zero_one", "squared")
RESULTS = ("parameters", "members", "train_error", *TERMS)
_RESERVED = (*RESULTS, "decomposition", "failure")


@dataclass(frozen=True)
class Entry:
    """A grid point with a way to get its run, or with the reason that it has none."""

    point: Mapping[str, Any]
    load: Callable[[], Run] | None
    failure: str | None = None


def axis_columns(names: Iterable[str]) -> dict[str, str]:
    """Each axis's column. One named like a result column gets the prefix ``grid_``."""
    columns = {name: name for name in names}
    for name in columns:
        while columns[name] in _RESERVED or (columns[name] != name and columns[name] in columns):
            columns[name] = f"grid_{columns[name]}"
    return columns


def results(run: Run, decomposition: str, **options: Any) -> dict[str, Any]:
    one_of(decomposition, "decomposition", DECOMPOSITIONS)
    facts = {"parameters": run.parameters, "members": run.members, "train_error": run.train_error.mean().item()}
    return facts | getattr(run, decomposition)(**options).as_dict()


def table(entries: Sequence[Entry], decomposition: str, **options: Any) -> DataFrame:
    rows = [(e, results(e.load(), decomposition, **options) if e.load else {}) for e in entries]
    return _frame(rows, RESULTS)


def csv_text(entries: Sequence[Entry]) -> str:
    """Every decomposition that applies, a row for each at each point."""
    rows: list[tuple[Entry, dict[str, Any]]] = []
    for entry in entries:
        if entry.load is None:
            rows.append((entry, {}))
            continue
        run = entry.load()
        for name in DECOMPOSITIONS if run.task == "classification" else ("squared",):
            values = results(run, name, unbiased=run.members > 1)
            if run.members == 1:  # one member has a loss, but no variance to tell from its bias
                del values["bias"], values["variance"]
            rows.append((entry, {"decomposition": name, **values}))
    frame = _frame(rows, ("decomposition", *RESULTS)).astype({"parameters": "Int64", "members": "Int64"})
    text: str = frame.astype(object).map(_as_text).rename(columns=_as_text).to_csv(index=False, lineterminator="\n")
    return text


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _frame(rows: Sequence[tuple[Entry, Mapping[str, Any]]], columns: Sequence[str]) -> DataFrame:
    import pandas as pd

    axes = axis_columns(rows[0][0].point)
    cells = {column: [entry.point[name] for entry, _ in rows] for name, column in axes.items()}
    cells |= {column: [values.get(column, float("nan")) for _, values in rows] for column in columns}
    if any(entry.failure for entry, _ in rows):
        cells["failure"] = [entry.failure or "" for entry, _ in rows]
    return pd.DataFrame(cells)
