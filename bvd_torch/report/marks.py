"""One term of one curve on a panel, with its intervals."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from ..results.plots import figure_of
from .layout import Curve
from .styles import Style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.transforms import Transform

TOO_NARROW = "interval too narrow"
TOO_NARROW_STYLE: Style = {"marker": "o", "fillstyle": "none", "markersize": 10, "linestyle": ""}
_MOST_MARKERS = 30


def draw_with_band(ax: Axes, curve: Curve, term: str, style: Style) -> None:
    """The band has an outline, so that it can be followed through another."""
    from matplotlib.colors import to_rgba

    values, low, high = _columns(curve, term)
    _draw_values(ax, curve, term, style, ax.transData, _marked(curve, 0))
    if not np.isnan(low).all():
        limits = ax.dataLim.frozen()
        color = style["color"]
        ax.fill_between(curve.places, low, high, facecolor=to_rgba(color, 0.1), edgecolor=to_rgba(color, 0.4), lw=0.5)
        ax.dataLim.set(limits)
    _make_room(ax, curve.places, values, low, high)


def draw_with_bars(ax: Axes, curve: Curve, term: str, style: Style, index: int, count: int, spread: float) -> None:
    """Series ``index`` of ``count``. They stand side by side over ``spread`` points, so that no bar hides another."""
    from matplotlib.collections import LineCollection
    from matplotlib.transforms import offset_copy

    shift = spread * ((index + 0.5) / count - 0.5)
    shifted = offset_copy(ax.transData, figure_of(ax), x=shift, units="points")
    values, low, high = _columns(curve, term)
    marked = _marked(curve, index / count) if style["linestyle"] else list(range(len(values)))
    _draw_values(ax, curve, term, style, shifted, marked)
    bars = [[(curve.places[at], low[at]), (curve.places[at], high[at])] for at in marked if not math.isnan(low[at])]
    if bars:
        ax.add_collection(LineCollection(bars, colors=[style["color"]], linewidths=1, transform=shifted), autolim=False)
    _make_room(ax, curve.places, values, low, high)


def too_narrow(curve: Curve) -> list[int]:
    return [at for at, values in enumerate(curve.values) if values.get("too_narrow")]


def _columns(curve: Curve, term: str) -> list[np.ndarray]:
    return [np.array(curve.of(name), dtype=float) for name in (term, f"{term}_low", f"{term}_high")]


def _marked(curve: Curve, phase: float) -> list[int]:
    """The places that get a marker: all, or on a dense curve some, which ``phase`` in [0, 1) staggers."""
    count = len(curve.places)
    step = 1 if count <= _MOST_MARKERS else math.ceil(2 * count / _MOST_MARKERS)
    return list(range(int(phase * step), count, step))


def _draw_values(ax: Axes, curve: Curve, term: str, style: Style, transform: Transform, marked: list[int]) -> None:
    values = curve.of(term)
    ax.plot(curve.places, values, markersize=4, markevery=marked, transform=transform, **style)
    doubted = too_narrow(curve) if term == "variance" else []
    if doubted:
        places = [curve.places[at] for at in doubted]
        heights = [values[at] for at in doubted]
        ax.plot(places, heights, color=style["color"], label=TOO_NARROW, transform=transform, **TOO_NARROW_STYLE)


def _make_room(ax: Axes, places: list[float], values: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """An interval gets room for half its line's height. A wider one runs off the panel, lest it flatten the lines."""
    room = np.abs(values[np.isfinite(values)]).max(initial=0) / 2
    for edge in (values, low, high):
        ax.update_datalim(np.column_stack([places, np.clip(edge, values - room, values + room)]))
