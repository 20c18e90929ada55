"""The sources of variance over a sweep, as a table and a stacked figure."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..results.analysis import source_variances
from ..results.plots import BLUE, GREEN, ORANGE, PURPLE, SKY
from ..results.run import Entry, Run
from .canvas import Canvas, Key, Style, plain
from .layout import Curve, Layout, by_setting
from .rows import NAMES, Row, Values, collect, names_of, select, show_point
from .tables import frame

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

_COLORS = {
    "sample": BLUE,
    "seed": ORANGE,
    "label noise": GREEN,
    "sample × seed": SKY,
    "sample × label noise": PURPLE,
    "seed × label noise": "#F0E442",
    "sample × seed × label noise": "#999999",
}


def _rows(entries: Iterable[Entry], decomposition: Any) -> tuple[list[Row], list[str]]:
    """Return the rows, and the sources that any of them has."""

    def compute(run: Run) -> list[Values]:
        loss = run.losses[0] if decomposition is None else decomposition
        variances = source_variances(run._predictions, loss)
        return [{**variances, "variance": sum(variances.values()), **names_of(run.decompose(loss), loss, {})}]

    rows = collect(entries, compute)
    # A factor that one point does not vary adds nothing to its variance.
    zeros = {name: 0.0 for name in _COLORS if any(name in row.values for row in rows)}
    return [replace(row, values={**zeros, **row.values}) if row.values else row for row in rows], list(zeros)


def table(entries: Iterable[Entry], decomposition: Any) -> DataFrame:
    rows, sources = _rows(entries, decomposition)
    return frame(rows, (*sources, "variance", *NAMES))


def plot(entries: Iterable[Entry], decomposition: Any, canvas: Canvas, x: str | None, where: Values) -> Figure:
    rows, sources = _rows(entries, decomposition)
    rows = select(rows, where)
    layout = Layout(by_setting(rows, x), x, None)
    count = len(layout.curves)
    if canvas.ax is not None and count > 1:
        raise ValueError(f"the other axes of the grid need {count} panels, so leave out ax, or fix them with where=")
    panels = canvas.panels(count, sharey=True)
    for panel, curve in zip(panels, layout.curves, strict=True):
        keys = _draw_stack(panel, curve, sources, joined=layout.numeric and len(layout.places) > 1)
        panel.set_title(plain(show_point(curve.point)))
        layout.draw_axis(panel)
        canvas.label_x(panel, layout.x)
    canvas.label_y(panels[0], "variance")
    return canvas.finish(panels, keys[::-1], rows)


def _draw_stack(ax: Axes, curve: Curve, sources: Sequence[str], *, joined: bool) -> list[Key]:
    """Draw areas along numbers or bars over names, and return the legend's keys."""

    def stack(base: np.ndarray, heights: np.ndarray, **style: Any) -> Any:
        if joined:
            return ax.fill_between(curve.places, base, base + heights, **style)
        return ax.bar(curve.places, heights, 0.6, base, **style)

    above = below = np.zeros(len(curve.places))
    keys = []
    for name in sources:
        values = curve.of(name)
        style: Style = {"facecolor": _COLORS[name], "edgecolor": "white", "linewidth": 0.5}
        style["hatch"] = "//" * name.count("×")
        keys.append((stack(above, values.clip(min=0), label=name, **style), name))
        stack(below, values.clip(max=0), **style)  # an unbiased estimate can be negative
        above = above + values.clip(min=0)
        below = below + values.clip(max=0)
    ax.use_sticky_edges = False
    (total,) = ax.plot(curve.places, curve.of("variance"), "ko-" if joined else "ko", markersize=4, label="variance")
    return [*keys, (total, "variance")]
