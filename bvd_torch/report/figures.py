"""The terms of a decomposition along an axis of the grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from ..decompose.spec import get_loss
from ..results.run import Run
from .axes import Curve, Layout, is_number, plain, style_axes
from .rows import Entry, collect, results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, with a marker and a line each, so that print and colour blindness lose nothing.
STYLES: dict[str, dict[str, Any]] = {
    "loss": {"label": "loss", "color": "#000000", "marker": "o", "linestyle": "-"},
    "bias": {"label": "bias", "color": "#0072B2", "marker": "s", "linestyle": "--"},
    "variance": {"label": "variance", "color": "#D55E00", "marker": "^", "linestyle": "-."},
    "noise": {"label": "noise", "color": "#009E73", "marker": "d", "linestyle": (0, (5, 1, 1, 1, 1, 1))},
    "train_error": {"label": "training error", "color": "#777777", "marker": ".", "linestyle": ":"},
}
_TOO_NARROW = "interval too narrow"
_INTERPOLATION = 1e-3


def _threshold(curve: Curve) -> float | None:
    """The first place, coming from the side that does not interpolate, where the members do."""
    known = [(place, v["interpolates"]) for place, v in zip(curve.places, curve.values, strict=True) if v]
    for (before, fitted_before), (after, fitted_after) in pairwise(known):
        if fitted_before != fitted_after:
            return after if fitted_after else before
    return None


def interpolates(run: Run) -> bool:
    """Whether the median member gets at most 0.1% of its labels wrong, or leaves 0.1% of their variance."""
    scale = 1.0 if run.task == "classification" else float(run.target.var(0, correction=0).sum())
    return float(run.train_error.median()) <= _INTERPOLATION * scale


def terms_shown(curves: Sequence[Curve]) -> list[str]:
    return [term for term in STYLES if term != "noise" or any(abs(v) > 1e-6 for c in curves for v in c.of("noise"))]


def plot(
    entries: Sequence[Entry],
    decomposition: str,
    *,
    x: str | None,
    hue: str | None,
    ax: Axes | None,
    threshold: float | str | None,
    level: float | None,
    **options: Any,
) -> Figure:
    import matplotlib.pyplot as plt

    if not (threshold is None or threshold == "auto" or is_number(threshold)):
        raise ValueError(f"threshold must be 'auto', None or a place along x, not {threshold!r}")

    def values(run: Run) -> list[dict[str, Any]]:
        return [results(run, decomposition, level=level, **options) | {"interpolates": interpolates(run)}]

    layout = Layout(collect(entries, values), x, hue)
    curves = layout.curves
    terms = terms_shown(curves)
    marks = [(_threshold(curve) if layout.numeric else None) if threshold == "auto" else threshold for curve in curves]

    if ax is not None:
        panels = [ax]
    elif len(curves) == 1:
        panels = [plt.figure(figsize=(6, 4.2), layout="constrained").subplots()]
    else:
        panels = list(plt.figure(figsize=(3.3 * len(terms), 3.6), layout="constrained").subplots(1, len(terms)))
    if len(curves) == 1:
        _draw_one(panels[0], curves[0], terms, marks[0])
    else:
        _draw_family(panels, curves, terms, marks)
    for panel in panels:
        style_axes(panel, layout)
    panels[0].set_ylabel(get_loss(decomposition).label)
    figure: Figure = panels[0].figure.figure
    return figure


def _draw_term(ax: Axes, curve: Curve, term: str, style: dict[str, Any]) -> None:
    """A line with its interval as a band. A hollow marker says that the band is too narrow there."""
    values, low, high = (curve.of(f"{term}{suffix}") for suffix in ("", "_low", "_high"))
    ax.plot(curve.places, values, markersize=4, **style)
    if not all(map(math.isnan, low)):
        _draw_band(ax, curve.places, values, (low, high), style["color"])
    doubted = [at for at, found in enumerate(curve.values) if found.get("too_narrow") and term == "variance"]
    if doubted:
        places, heights = [curve.places[at] for at in doubted], [values[at] for at in doubted]
        ax.plot(places, heights, "o", color=style["color"], fillstyle="none", markersize=10, label=_TOO_NARROW)


def _draw_band(ax: Axes, places: list[float], values: list[float], edges: Sequence[list[float]], color: Any) -> None:
    """A band gets room for half its line's height; a wider one runs off the panel, lest it flatten the lines."""
    before, line = ax.dataLim.frozen(), np.array(values)
    ax.fill_between(places, edges[0], edges[1], color=color, alpha=0.15, linewidth=0)
    ax.dataLim.set(before)
    room = np.nanmax(np.abs(line)) / 2
    for edge in edges:
        ax.update_datalim(np.column_stack([places, np.clip(edge, line - room, line + room)]))


def _draw_one(ax: Axes, curve: Curve, terms: list[str], mark: Any) -> None:
    for term in terms:
        _draw_term(ax, curve, term, STYLES[term])
    if mark is not None:
        ax.axvline(mark, color="#CC79A7", linewidth=1.2, zorder=0, label="interpolation threshold")
    ax.legend(frameon=False, fontsize="small")


def _draw_family(panels: list[Axes], curves: list[Curve], terms: list[str], marks: list[Any]) -> None:
    """A colour for each curve; and a panel for each term or, in the caller's one panel, a line style."""
    from matplotlib import colormaps
    from matplotlib.lines import Line2D

    colors = [colormaps["viridis"](0.85 * place / (len(curves) - 1)) for place in range(len(curves))]
    for place, term in enumerate(terms):
        panel = panels[place % len(panels)]
        for curve, color in zip(curves, colors, strict=True):
            style: dict[str, Any] = dict(STYLES[term], color=color, label=plain(f"{term}, {curve.label}"))
            _draw_term(panel, curve, term, style)
        if len(panels) > 1:
            panel.set_title(STYLES[term]["label"])
    for panel in panels:
        for mark, color in zip(marks, colors, strict=True):
            if mark is not None:
                panel.axvline(mark, color=color, linewidth=1, alpha=0.5, zorder=0)
    keys = [Line2D([], [], color=color) for color in colors]
    labels = [plain(curve.label) for curve in curves]
    if len(panels) == 1:
        black: list[dict[str, Any]] = [dict(STYLES[term], color="black") for term in terms]
        keys += [Line2D([], [], markersize=4, **style) for style in black]
        labels += [STYLES[term]["label"] for term in terms]
    if any(mark is not None for mark in marks):
        keys.append(Line2D([], [], color="grey", marker="|", markersize=12, linestyle=""))
        labels.append("interpolation threshold")
    if any(found.get("too_narrow") for curve in curves for found in curve.values):
        keys.append(Line2D([], [], color="grey", marker="o", fillstyle="none", markersize=10, linestyle=""))
        labels.append(_TOO_NARROW)
    beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(panels) > 1 else {}
    panels[-1].legend(keys, labels, frameon=False, fontsize="small", **beside)
