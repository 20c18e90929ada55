"""The sources of variance over a sweep, as a table and a stacked figure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..results.analysis import source_variances
from .finishing import figure_of, finish
from .layout import Curve, Layout
from .rows import Entry, Row, collect, select
from .scales import style_axes
from .styles import Style
from .tables import frame
from .text import plain, show_point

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
    rows = collect(entries, lambda run: [source_variances(run._predictions, decomposition)])
    sources = [name for name in _COLORS if any(name in row.values for row in rows)]
    # A factor that one point does not vary adds nothing to its variance.
    filled = [
        Row(row.point, dict.fromkeys(sources, 0.0) | {**row.values, "variance": sum(row.values.values())}, None)
        if row.values
        else row
        for row in rows
    ]
    return filled, sources


def table(entries: Sequence[Entry], decomposition: Any) -> DataFrame:
    rows, sources = _rows(entries, decomposition)
    return frame(rows, (*sources, "variance"))


def plot(
    entries: Sequence[Entry],
    decomposition: Any,
    *,
    x: str | None,
    ax: Axes | None,
    where: Mapping[str, Any] | None,
    xlabel: str | None,
    ylabel: str | None,
) -> Figure:
    import matplotlib.pyplot as plt

    rows, sources = _rows(entries, decomposition)
    layout = Layout(select(rows, where), x, None)
    count = len(layout.curves)
    if ax is None:
        figure = plt.figure(figsize=(0.5 + 4.5 * count, 4), layout="constrained")
        panels = list(figure.subplots(1, count, sharey=True, squeeze=False)[0])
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
    finish(panels, keys[::-1], own_figure=ax is None)
    return figure_of(panels[0])


def _draw_stack(ax: Axes, curve: Curve, sources: Sequence[str], *, joined: bool) -> list[tuple[Any, str]]:
    """Areas along numbers, and bars over names. It returns the legend's keys."""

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
