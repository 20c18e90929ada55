"""The sources of variance over a sweep, as a table and a stacked figure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..results.analysis import source_variances
from .axes import Layout, plain, style_axes
from .rows import Entry, Row, collect
from .tables import frame

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

# Okabe and Ito's colours, with hatching for the interactions.
_COLORS = {"sample": "#0072B2", "seed": "#E69F00", "label noise": "#009E73", "sample × seed": "#56B4E9"}
_COLORS |= {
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


def plot(entries: Sequence[Entry], decomposition: Any, *, x: str | None, ax: Axes | None) -> Figure:
    import matplotlib.pyplot as plt

    rows, sources = _rows(entries, decomposition)
    layout = Layout(rows, x, None)
    count = len(layout.curves)
    if ax is not None and count > 1:
        raise ValueError(f"the other axes of the grid need {count} panels, so ax cannot be given")
    panels = (
        [ax]
        if ax
        else plt.figure(figsize=(2 + 4.5 * count, 4), layout="constrained").subplots(
            1, count, sharey=True, squeeze=False
        )[0]
    )
    for panel, curve in zip(panels, layout.curves, strict=True):
        # An unbiased estimate can be negative, and is then stacked below 0.
        above, below = np.zeros(len(curve.places)), np.zeros(len(curve.places))
        for name in sources:
            values = np.array(curve.of(name))
            style: dict[str, Any] = {"facecolor": _COLORS[name], "edgecolor": "white", "linewidth": 0.5}
            style["hatch"] = "//" * name.count("×")
            panel.fill_between(curve.places, above, above := above + values.clip(min=0), label=name, **style)
            panel.fill_between(curve.places, below, below := below + values.clip(max=0), **style)
        panel.plot(curve.places, curve.of("variance"), "o-", color="black", markersize=4, label="variance")
        panel.set_title(plain(curve.label))
        style_axes(panel, layout)
    panels[0].set_ylabel("variance")
    panels[-1].legend(frameon=False, fontsize="small", reverse=True, loc="upper left", bbox_to_anchor=(1, 1))
    figure: Figure = panels[0].figure.figure
    return figure
