"""A forest plot: each grid point's difference from its baseline, with a panel for each term."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..results.plots import Size
from .curves import TERM_STYLES, TOO_NARROW, TOO_NARROW_STYLE, legend_key
from .panels import finish, new_panels
from .rows import Row, axes_of, plain, show_point, wrapped

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ROW_INCHES = 0.28
_MOST_LABELS = 28


def plot(
    rows: Sequence[Row],
    loss: str,
    baseline: Mapping[str, Any],
    level: float,
    terms: Sequence[str],
    *,
    ax: Axes | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    legend: bool = True,
    figsize: Size = None,
) -> Figure:
    """Draw the rows of ``compare_rows``. ``loss`` is the label of their loss."""
    labels = _labels(rows, baseline)
    panel_each = ax is None
    lines = min(max(sum(1 + label.count("\n") for label in labels), 3), _MOST_LABELS)
    height = 1.6 + _ROW_INCHES * lines
    panels = [ax] if ax is not None else new_panels(len(terms), figsize, columns=len(terms), height=height, sharey=True)

    for index, term in enumerate(terms):
        shift = 0 if panel_each else 0.7 * ((index + 0.5) / len(terms) - 0.5)
        _draw_term(panels[index if panel_each else 0], rows, term, shift, 1 - level)
        if panel_each:
            panels[index].set_title(term)
    for panel in panels:
        panel.axvline(0, color="#777777", linewidth=1, zorder=0)
        panel.spines[["top", "right"]].set_visible(False)
        panel.locator_params(axis="x", nbins=3)
    step = math.ceil(len(rows) / _MOST_LABELS)
    panels[0].set_yticks(range(0, len(rows), step), [plain(label) for label in labels[::step]])
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    panels[0].set_ylabel(ylabel or "")
    if xlabel is None:
        xlabel = plain(wrapped(f"{loss}: difference from {show_point(baseline)}", 60))
    panels[len(panels) // 2].set_xlabel(xlabel)

    keys = [] if panel_each else [legend_key(**{**TERM_STYLES[term], "linestyle": ""}) for term in terms]
    marker = {"color": "black", "marker": "o", "markersize": 5, "linestyle": ""}
    keys.append(legend_key(f"{100 * level:g}% interval", color="black"))
    keys.append(legend_key(f"Holm's p ≤ {1 - level:.3g}", **marker))
    keys.append(legend_key("not significant", markerfacecolor="white", **marker))
    if "variance" in terms and any(row.values.get("too_narrow") for row in rows):
        keys.append(legend_key(TOO_NARROW, color="grey", **TOO_NARROW_STYLE))
    if panel_each and legend:  # above the panels, which need the page's width
        handles, texts = zip(*keys, strict=True)
        panels[0].figure.legend(handles, texts, loc="outside upper center", ncols=4, frameon=False, fontsize="small")
    return finish(panels, keys if legend and not panel_each else [], rows, own_figure=panel_each)


def _labels(rows: Sequence[Row], baseline: Mapping[str, Any]) -> list[str]:
    """Name each row by how it differs from its baseline, and by the axes that are held equal, a few to a line."""
    held = [name for name, values in axes_of(rows).items() if len(values) > 1 and name not in baseline]
    labels = []
    for row in rows:
        own = {name: value for name, value in row.point.items() if name in held or baseline.get(name, value) != value}
        label = show_point(own or row.point) + " (failed)" * (not row.values)
        labels.append(wrapped(label))
    return labels


def _draw_term(ax: Axes, rows: Sequence[Row], term: str, shift: float, alpha: float) -> None:
    names = (term, f"{term}_low", f"{term}_high", f"{term}_p_holm")
    values, low, high, p = (np.array([row.values.get(name, math.nan) for row in rows]) for name in names)
    places = np.arange(len(rows)) + shift
    style = {**TERM_STYLES[term], "linestyle": "", "markersize": 5}
    ax.hlines(places, low, high, color=style["color"], linewidth=1.2)
    significant = p <= alpha
    ax.plot(values[significant], places[significant], **style)
    style |= {"markerfacecolor": "white", "label": f"{term}, not significant"}
    ax.plot(values[~significant], places[~significant], **style)
    doubted = [at for at, row in enumerate(rows) if term == "variance" and row.values.get("too_narrow")]
    if doubted:
        ax.plot(values[doubted], places[doubted], color=style["color"], label=TOO_NARROW, **TOO_NARROW_STYLE)
