"""Rows as tables: a data frame and CSV for programs, and text, HTML and LaTeX for people."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..decompose.terms import TERMS, html_table
from ..results.analysis import terms_frame
from ..results.run import Entry, Run
from .rows import NAMES, Row, caption, choose_terms, has_noise, results, rows_at, set_apart, show, with_run_axes

if TYPE_CHECKING:
    from pandas import DataFrame

_COUNTS = ("parameters", "members")
RESULTS = (*_COUNTS, "train_error", *TERMS, *(f"{name}_stderr" for name in TERMS), *NAMES)
NOTEBOOK_ROWS = 60


def frame(rows: Sequence[Row], columns: Sequence[str]) -> DataFrame:
    """Make a data frame of the axes and ``columns``."""
    axes = set_apart(rows[0].point, (*columns, "caveat", "failure"))
    records = [{**row.values, "failure": row.failure} | {axes[name]: row.point[name] for name in axes} for row in rows]
    return terms_frame(records, [*axes.values(), *columns])


def csv_text(entries: Sequence[Entry], map_entries: Callable[..., Iterable[Any]] = map) -> str:
    """Write a row for each decomposition that applies at each grid point. ``map_entries`` may be an executor's."""
    rows = with_run_axes([row for own in map_entries(csv_rows, entries) for row in own])
    return as_csv(frame(rows, list(dict.fromkeys(["decomposition", *RESULTS]))))


def csv_rows(entry: Entry) -> list[Row]:
    """Compute one grid point's part of ``csv_text``."""
    return list(rows_at(entry, _every_decomposition))


def _every_decomposition(run: Run) -> Iterator[dict[str, Any]]:
    for name in run.losses:
        if run.members > 1:
            yield results(run, name)
        else:  # one member has a loss, but no variance to tell from its bias
            yield results(run, name, unbiased=False) | {"bias": math.nan, "variance": math.nan}


def as_csv(table: DataFrame) -> str:
    """Write a table with no cell that a spreadsheet would run."""
    counts = {name: "Int64" for name in _COUNTS if "loss_stderr" in table}
    cells = table.astype(counts).astype(object).map(_quoted).rename(columns=_quoted)
    text: str = cells.to_csv(index=False, lineterminator="\n")
    if "\r" in text:  # readers end a row there, and the csv module may have left it unquoted
        text = cells.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_ALL)
    return text


def _quoted(cell: Any) -> Any:
    """Put a quote before a cell that starts like a formula, which a spreadsheet would run."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


@dataclass(frozen=True)
class Display:
    """A display is a table for people, in plain text. Its first ``axes`` columns say which grid point a row is."""

    header: list[str]
    cells: list[list[str]]
    axes: int
    notes: list[str]


def of_results(rows: Sequence[Row], terms: Sequence[str] | None = None) -> Display:
    """Lay out results for people: by default the counts, the training error and the terms, less a noise of 0."""
    names = choose_terms(rows, terms, (*_COUNTS, "train_error", *TERMS))
    notes = [caption(rows)] if set(names) & set(TERMS) else []
    if "bias" in names and not has_noise(rows):
        notes.append("The bias includes any noise in the labels.")
    return display(rows, {name: [_result(row, name) for row in rows] for name in names}, notes)


def _result(row: Row, name: str) -> str:
    if name in _COUNTS:
        return f"{row.values[name]:,}" if name in row.values else ""
    return with_error(row.values.get(name, math.nan), row.values.get(f"{name}_stderr", math.nan))


def display(rows: Sequence[Row], columns: Mapping[str, Sequence[str]], notes: Sequence[str]) -> Display:
    """Lay out the axes, then ``columns``, then a mark for each row's failure or caveat."""
    axes = set_apart(rows[0].point, [*columns, "note"])
    remarks = ["; ".join(filter(None, [row.failure, row.values.get("caveat")])) for row in rows]
    marks = {remark: f"[{number}]" for number, remark in enumerate(dict.fromkeys(filter(None, remarks)), 1)}
    table = {**{column: [show(row.point[name]) for row in rows] for name, column in axes.items()}, **columns}
    if marks:
        table["note"] = [marks.get(remark, "") for remark in remarks]
    cells = [list(line) for line in zip(*table.values(), strict=True)]
    footnotes = [f"{mark} {remark}" for remark, mark in marks.items()]
    return Display(list(table), cells, len(axes), [*footnotes, *filter(None, notes)])


def with_error(value: float, error: float) -> str:
    """Show a value ± its error, or alone where it has none. NaN is an empty cell."""
    if not math.isfinite(value) or not 0 < error < math.inf:
        return "" if math.isnan(value) else f"{value:.4g}"
    return f"{rounded(value, error)} ± {rounded(error, error, digits=2)}"


def rounded(value: float, error: float, digits: int = 4) -> str:
    """Round a value to its error's second digit or, where that lies too far from the point, to ``digits`` digits."""
    if 0 < error < math.inf and abs(places := 1 - math.floor(math.log10(error))) <= 6:
        return f"{round(value, places):.{max(0, places)}f}"
    return f"{value:.{digits}g}"


def as_text(table: Display) -> str:
    import pandas as pd

    lines = [pd.DataFrame(table.cells, columns=table.header).to_string(index=False)] if table.cells else []
    return "\n".join([*lines, *table.notes])


def as_html(table: Display, most: int | None = None, title: str = "") -> str:
    """Write a table as HTML, with at most ``most`` rows."""
    abridged = most is not None and len(table.cells) > most
    notes = [f"Only the first {most} rows are shown.", *table.notes] if abridged else table.notes
    return html_table(title, [table.header, *table.cells[:most]], notes)


_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    # At the start of a row, these would be taken as options of the \\ before them.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
_NUMBER = r"-?\d[\d,]*(\.\d+)?(e[+-]\d\d+)?"
_NUMBERS = re.compile(rf"(< )?{_NUMBER}( ± {_NUMBER})?|\[{_NUMBER}, {_NUMBER}\]")


def as_latex(table: Display, caption: str | None = None, label: str | None = None) -> str:
    """Write an escaped ``tabular`` for booktabs, inside a floating ``table`` if there is a caption or a label."""
    if label is not None and not re.fullmatch(r"[\w:.+/ -]+", label):
        raise ValueError(f"label may hold letters, digits, spaces and _:.+/- only, but is {label!r}")
    count = len(table.header)
    header = [_latex_text(name) for name in table.header[: table.axes]]
    header += [_latex_text(name.replace("train_error", "training error")) for name in table.header[table.axes :]]
    lines = [
        rf"\begin{{tabular}}{{{'l' * table.axes}{'r' * (count - table.axes)}}}",
        r"\toprule",
        _latex_row(header),
        r"\midrule",
        *(_latex_row([_latex_cell(cell) for cell in cells]) for cells in table.cells),
        r"\bottomrule",
        *(rf"\multicolumn{{{count}}}{{p{{0.6\linewidth}}}}{{\footnotesize {_latex_text(n)}}} \\" for n in table.notes),
        r"\end{tabular}",
    ]
    if caption is not None or label is not None:
        head = [r"\begin{table}", r"\centering", rf"\caption{{{_latex_text(caption or '')}}}"]
        head += [] if label is None else [rf"\label{{{label}}}"]
        lines = [*head, *lines, r"\end{table}"]
    return "\n".join(lines) + "\n"


def _latex_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _latex_cell(text: str) -> str:
    """Escape text, and set numbers as mathematics for their minus signs and powers of ten."""
    if not _NUMBERS.fullmatch(text):
        return _latex_text(text)
    text = re.sub(r"e([+-]\d+)", lambda found: rf" \times 10^{{{int(found[1])}}}", text)
    text = re.sub(r",(?=\d)", "{,}", text)
    return "$" + text.replace("±", r"\pm") + "$"


def _latex_text(text: str) -> str:
    """Escape a user's text, so that it is set as it reads."""
    words = "".join(_ESCAPES.get(character, character if character.isprintable() else " ") for character in text)
    return re.sub(r"([-,'])(?=\1)", r"\1{}", words)  # or -- would become a dash
