"""Tables for people: each value with its error bar, and the caveats as notes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from ..decompose.terms import TERMS
from .rows import Row, caption, set_apart
from .terms import check_terms, choose_terms
from .text import show

COUNTS = ("parameters", "members")
NOTEBOOK_ROWS = 60


@dataclass(frozen=True)
class Display:
    """Cells as plain text. The first ``axes`` columns say which grid point a row is."""

    header: list[str]
    cells: list[list[str]]
    axes: int
    notes: list[str]


def of_results(rows: Sequence[Row], terms: Sequence[str] | None = None) -> Display:
    """By default the counts, the training error and the terms, less a noise of 0."""
    default = [*COUNTS, "train_error", *choose_terms(rows, None, train_error=False)]
    names = default if terms is None else check_terms(terms, (*COUNTS, "train_error", *TERMS))
    columns = {name: [_result(row, name) for row in rows] for name in names}
    includes_noise = "bias" in names and "noise" not in default
    notes = [caption(rows)] if set(names) & set(TERMS) else []
    return display(rows, columns, notes + ["The bias includes any noise in the labels."] * includes_noise)


def _result(row: Row, name: str) -> str:
    if name in COUNTS:
        return f"{row.values[name]:,}" if name in row.values else ""
    return with_error(row.values.get(name, math.nan), row.values.get(f"{name}_stderr", math.nan))


def display(rows: Sequence[Row], columns: Mapping[str, Sequence[str]], notes: Sequence[str]) -> Display:
    """The axes, then ``columns``, then a mark for each row's failure or caveat."""
    axes = set_apart(rows[0].point, [*columns, "note"])
    remarks = ["; ".join(filter(None, [row.failure, row.values.get("caveat")])) for row in rows]
    marks = {remark: f"[{number}]" for number, remark in enumerate(dict.fromkeys(filter(None, remarks)), 1)}
    table = {column: [show(row.point[name]) for row in rows] for name, column in axes.items()}
    table |= {name: list(cells) for name, cells in columns.items()}
    if marks:
        table["note"] = [marks.get(remark, "") for remark in remarks]
    cells = [list(line) for line in zip(*table.values(), strict=True)]
    return Display(
        list(table), cells, len(axes), [*(f"{mark} {remark}" for remark, mark in marks.items()), *filter(None, notes)]
    )


def with_error(value: float, error: float) -> str:
    """To the second digit of the error."""
    if not math.isfinite(value) or not 0 < error < math.inf:
        return "" if math.isnan(value) else f"{value:.4g}"
    places = 1 - math.floor(math.log10(error))
    return f"{value:.{places}f} ± {error:.{places}f}" if 0 <= places <= 6 else f"{value:.4g} ± {error:.2g}"


def as_text(table: Display) -> str:
    import pandas as pd

    lines = [pd.DataFrame(table.cells, columns=table.header).to_string(index=False)] if table.cells else []
    return "\n".join([*lines, *table.notes])


def as_html(table: Display, most: int | None = None) -> str:
    """With at most ``most`` rows."""
    abridged = most is not None and len(table.cells) > most
    notes = [f"Only the first {most} rows are shown.", *table.notes] if abridged else table.notes
    return "\n".join(
        [
            # Notebooks would read what lies between dollar signs as a formula.
            '<div class="tex2jax_ignore mathjax_ignore"><table class="results">',
            f"<thead>{_row(table.header, 'th')}</thead><tbody>",
            *(_row(cells, "td") for cells in table.cells[:most]),
            "</tbody></table>",
            *(f"<p>{escape(note)}</p>" for note in notes),
            "</div>",
        ]
    )


def _row(cells: Iterable[str], tag: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
