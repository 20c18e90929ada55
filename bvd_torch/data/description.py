"""What was understood of the data, in words."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .lazy import layout

if TYPE_CHECKING:
    from .data import Data

_NAMES_SHOWN = 40


def describe(data: Data) -> str:
    pool = len(data.y)
    points = len(data.y_eval)
    lines = [f"{pool + points:,} rows: a pool of {pool:,} and {points:,} points"]
    if data._out_of_bag:
        lines = [f"{pool:,} rows, each evaluated by the members that do not train on it"]
    if (table := data._columns) is None:
        lines.append(f"x: {layout(data.x)}")
    else:
        pairs = list(zip(table.names, table.levels, strict=True))
        lines.append(_listing("numeric column(s)", [repr(name) for name, levels in pairs if levels is None]))
        lines.append(_listing("nominal column(s)", [f"{n!r} ({len(v)})" for n, v in pairs if v is not None]))
        missing = np.isnan(table.pool).sum() + (0 if data._out_of_bag else np.isnan(table.points).sum())
        lines.append(f"{missing:,} missing value(s); {data.inputs:,} inputs after encoding")
    if data.classes:
        lines.append(f"classification, {_listing('classes', list(map(repr, data.classes)))}")
    else:
        lines.append(f"regression, {data.outputs} output(s) from {data.y.min():g} to {data.y.max():g} in the pool")
    if not data._is_plain:
        ignored = "" if data.ignore_index is None else f"; labels of {data.ignore_index} are ignored"
        lines.append(f"a row's target has shape {tuple(data.y.shape[1:])}{ignored}")
    for clusters, where in ((data.clusters, "in the pool"), (data.eval_clusters, "among the points")):
        if clusters is not None:
            lines.append(f"{int(clusters.max()) + 1:,} clusters {where}")
    for name, own in data.eval_sets.items():
        clustered = "" if own.clusters is None else f" in {int(own.clusters.max()) + 1:,} clusters"
        if own.clusters is None and data.eval_clusters is not None:
            clustered = " without clusters"
        lines.append(f"evaluation set {name!r}: {len(own.y):,} points{clustered}")
    return "\n".join([*lines, *data._notes])


def outline(data: Data) -> str:
    """Describe the data by its counts alone, for a run's settings, which are stored and shared."""
    what = f"{data.outputs:,} classes" if data.classes else f"{data.outputs:,} output(s)"
    points = "out of bag" if data._out_of_bag else f"{len(data.y_eval):,} points"
    return f"{data.task}, {what}, {data.inputs:,} inputs; a pool of {len(data.y):,} rows, {points}"


def summarise(data: Data) -> str:
    """In one line, but for a table, whose reading is worth a look."""
    if data._columns is not None:
        return "Data({})".format(describe(data).replace("\n", "\n     "))
    what = f"{data.outputs} classes" if data.classes else f"{data.outputs} output(s)"
    return f"Data({data.task}, {what}, pool of {len(data.y)}, {len(data.y_eval)} points, x {layout(data.x)})"


def _listing(what: str, names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return f"{len(names):,} {what}{': ' if names else ''}{', '.join(names[:_NAMES_SHOWN])}{more}"
