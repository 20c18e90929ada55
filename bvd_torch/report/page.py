"""The report's HTML page, which needs no other file, and its suspect rows. All of a user's text is escaped."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from ..results.run import Run
from .rows import show_point
from .tables import Display, as_html

if TYPE_CHECKING:
    from pandas import DataFrame

Facts = tuple[str, dict[str, dict[str, str]]]

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin-top: 2rem }
img { display: block; max-width: 100%; max-height: 36rem; margin: 1rem 0 }
ul { list-style: none; padding: 0 } li { margin: 1rem 0 }
div { overflow-x: auto } table { border-collapse: collapse }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top }
thead th { border-bottom: 2px solid #888 } tbody th { white-space: nowrap }
div td { white-space: nowrap; font-variant-numeric: tabular-nums }
.facts td { white-space: pre-line; overflow-wrap: anywhere }
"""
_SHOWN_SUSPECTS = 50
_CAPTIONS = {
    "figure": "The terms along an axis of the grid",
    "heat_map": "The terms over both axes of the grid",
    "comparison": "The differences from the baseline",
}


def facts_of(point: Mapping[str, Any], run: Run) -> Facts:
    """Return the grid point's name and, by heading, what produced its run."""
    engine = {"engine": run.engine} | {f"why not {name}": why for name, why in run.passed_over.items()}
    sections = {"Settings": {**run.settings, "seed": run.seed}, "Provenance": {**run.provenance, **engine}}
    name = ", ".join(f"{axis} = {value}" for axis, value in point.items())
    return name, {heading: dict(_flatten(values)) for heading, values in sections.items()}


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name} ")
        elif value not in ([], None):
            yield f"{prefix}{name}".removesuffix(" type"), str(value)


def html(title: str, tables: Mapping[str, Display], images: Mapping[str, bytes], facts: Sequence[Facts]) -> str:
    """Write the page. ``tables`` are by heading, and ``images`` are PNG files by the names of ``_CAPTIONS``."""
    parts = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">',
        f"<title>Bias and variance</title><style>{_STYLE}</style></head><body>",
        f"<h1>Bias and variance</h1><p>{escape(title)}</p>",
        *(
            f'<img alt="{_CAPTIONS[kind]}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
            for kind, png in images.items()
        ),
        "<p>Bands and bars are 95% intervals, and ± is one standard error. Both cover the sampling of members and of "
        "points. Terms over fresh training sets cover the choice of pool too.</p>",
        *(f"<h2>{escape(heading)}</h2>{as_html(table)}" for heading, table in tables.items()),
    ]
    for heading in facts[0][1]:
        parts += [f'<h2>{heading}</h2><table class="facts"><tbody>', *_fact_rows(facts, heading), "</tbody></table>"]
    return "\n".join([*parts, "</body></html>\n"])


def _fact_rows(facts: Sequence[Facts], heading: str) -> Iterator[str]:
    """Write a row for each fact. Where grid points differ in it, each value names the first that has it."""
    for name in dict.fromkeys(name for _, sections in facts for name in sections[heading]):
        points: dict[str, list[str]] = {}
        for point, sections in facts:
            points.setdefault(sections[heading].get(name, "none"), []).append(point)
        lines = [
            f"{value}  (at {where[0]}{f', and {len(where) - 1} more' * (len(where) > 1)})" if len(points) > 1 else value
            for value, where in points.items()
        ]
        yield f"<tr><th>{escape(name)}</th><td>{escape(chr(10).join(lines))}</td></tr>"


class Suspects:
    """The rows of the pool that one grid point's members suspect, the most doubtful first.

    ``misfit`` says how badly those members predict the labels of rows that they did not train on.
    """

    def __init__(self, point: Mapping[str, Any], run: Run) -> None:
        rows = run.by_row()
        if run.classes is None:
            doubt = np.square(rows["residual"].tolist()).reshape(len(rows), -1).sum(1)
        else:
            doubt = -np.log(rows["label_probability"].to_numpy() + 1e-6)
        ranked = rows.iloc[np.argsort(-doubt, kind="stable")]
        self.table: DataFrame = ranked[ranked["suspect"]].drop(columns="suspect")
        self.misfit = float(np.nanmean(doubt))
        where = f" at {show_point(point)}" if point else ""
        self._notes = [
            f"{len(self.table):,} of the pool's {len(rows):,} rows are suspect to the members{where} that did not "
            "train on them. That is the models' opinion, and no proof of a wrong label.",
            "Rows count from 0, after the header. suspect_rows.csv lists them all, with any columns named in --keep.",
        ]

    def display(self) -> Display:
        estimates = ("label_probability", "prediction", "residual", "memorisation", "memorisation_stderr")
        cells = [
            [f"{own:.3g}" if name in estimates and isinstance(own, float) else str(own) for name, own in row.items()]
            for row in self.table[:_SHOWN_SUSPECTS].to_dict("records")
        ]
        return Display(list(map(str, self.table.columns)), cells, 1, self._notes)
