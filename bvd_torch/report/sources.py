"""The sources of variance over a sweep, as a table and a stacked figure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..results.analysis import loss_of, source_variances
from ..results.plots import Size
from ..results.run import Run
from .curves import Curve, Layout, Style, by_setting
from .panels import finish, new_panels, style_axes
from .rows import NAMES, Entry, Row, collect, names_of, plain, select, show_point
from .tables import frame

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

# Okabe and Ito's colours, with hatching for the interactions.
_COLORS = {
    "sample": "#0072B2",
    "seed": "#E69F00",
    "label noise": "#009E73",
    "sample × seed": "#56B4E9",
    "sample × label noise": "#CC79A7",
    "seed × label noise": "#F0E442",
    "sample × seed × label noise": "#999999",
}


def _rows(entries: Sequence[Entry], decomposition: Any) -> tuple[list[Row], list[str]]:
    def compute(run: Run) -> list[dict[str, Any]]:
        variances = source_variances(run._predictions, decomposition)
        loss = loss_of(run._predictions, decomposition).name
        return [{**variances, "variance": sum(variances.values()), **names_of(run.decompose(loss), loss, {})}]

    rows = collect(entries, compute)
    sources = [name for name in _COLORS if any(name in row.values for row in rows)]
    # A factor that one point does not vary adds nothing to its variance.
    filled = [
        Row(row.point, {**dict.fromkeys(sources, 0.0), **row.values}, None) if row.values else row for row in rows
    ]
    return filled, sources


def table(entries: Sequence[Entry], decomposition: Any) -> DataFrame:
    rows, sources = _rows(entries, decomposition)
    return frame(rows, (*sources, "variance", *NAMES))


def plot(
    entries: Sequence[Entry],
    decomposition: Any,
    *,
    x: str | None,
    ax: Axes | None,
    where: Mapping[str, Any] | None,
    xlabel: str | None,
    ylabel: str | None,
    figsize: Size,
) -> Figure:
    rows, sources = _rows(entries, decomposition)
    rows = select(rows, where)
    layout = Layout(by_setting(rows, x), x, None)
    count = len(layout.curves)
    if ax is None:
        panels = new_panels(count, figsize, sharey=True)
    elif count == 1:
        panels = [ax]
    else:
        raise ValueError(f"the other axes of the grid need {count} panels, so leave out ax, or fix them with where=")
    for panel, curve in zip(panels, layout.curves, strict=True):
        keys = _draw_stack(panel, curve, sources, joined=layout.numeric and len(layout.places) > 1)
        panel.set_title(plain(show_point(curve.point)))
        style_axes(panel, layout)
        if xlabel is not None:
            panel.set_xlabel(xlabel)
    panels[0].set_ylabel("variance" if ylabel is None else ylabel)
    return finish(panels, keys[::-1], rows, own_figure=ax is None)


def _draw_stack(ax: Axes, curve: Curve, sources: Sequence[str], *, joined: bool) -> list[tuple[Any, str]]:
    """Draw areas along numbers or bars over names, and return the legend's keys."""

    def stack(base: np.ndarray, heights: np.ndarray, **style: Any) -> Any:
        if joined:
            return ax.fill_between(curve.places, base, base + heights, **style)
        return ax.bar(curve.places, heights, 0.6, base, **style)

    above = below = np.zeros(len(curve.places))
    keys = []
    for name in sources:
        values = np.array(curve.of(name))
        style: Style = {"facecolor": _COLORS[name], "edgecolor": "white", "linewidth": 0.5}
        style["hatch"] = "//" * name.count("×")
        keys.append((stack(above, values.clip(min=0), label=name, **style), name))
        stack(below, values.clip(max=0), **style)  # an unbiased estimate can be negative
        above = above + values.clip(min=0)
        below = below + values.clip(max=0)
    ax.use_sticky_edges = False
    (total,) = ax.plot(curve.places, curve.of("variance"), "ko-" if joined else "ko", markersize=4, label="variance")
    return [*keys, (total, "variance")]
