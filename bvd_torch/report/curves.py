"""The curves of a figure: which grid points form them, and how they are styled and drawn."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from .._utils.arguments import check_choice
from ..results.plots import figure_of
from .rows import RUN_AXES, Row, Setting, axes_of, is_number, show_point

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.transforms import Transform

MOST_CURVES = 12  # that colours can tell apart


@dataclass(frozen=True)
class Curve:
    """The grid points that differ only along x, in order. A failed one has no values."""

    point: Mapping[str, Any]
    places: list[float] = field(default_factory=list)
    values: list[Mapping[str, Any]] = field(default_factory=list)

    def of(self, name: str) -> list[float]:
        return [values.get(name, math.nan) for values in self.values]


class Layout:
    """``places`` gives each value of the axis ``x`` its position. There is a curve for each value of ``others``."""

    def __init__(self, rows: Sequence[Row], x: str | None, hue: str | None) -> None:
        rows = _repeat_failures(rows)
        axes = axes_of(rows)
        self.x, self.others = _roles(axes, x, hue)
        self.numeric = all(map(is_number, axes[self.x]))
        self.places: dict[Any, float] = {
            value: value if self.numeric else index for index, value in enumerate(axes[self.x])
        }
        curves: dict[tuple[Any, ...], Curve] = {}
        for row in sorted(rows, key=lambda row: self.places[row.point[self.x]]):
            point = {name: row.point[name] for name in self.others}
            curve = curves.setdefault(tuple(point.values()), Curve(point))
            curve.places.append(self.places[row.point[self.x]])
            curve.values.append(row.values)
        keys = sorted(curves) if all(is_number(value) for key in curves for value in key) else list(curves)
        self.curves = [curves[key] for key in keys]


def by_setting(rows: Sequence[Row], *chosen: str | None) -> Sequence[Row]:
    """Merge the grid's axes into the one axis ``setting``, if its points are too scattered to form curves.

    That is so for an ablation. Each setting is named by how it differs from the first. Axes that the caller has
    ``chosen`` stay as they are.
    """
    axes = [name for name, values in axes_of(rows).items() if name not in (*RUN_AXES, *chosen) and len(values) > 1]

    def count(names: list[str]) -> int:
        return len({tuple(row.point[name] for name in names) for row in rows})

    if len(axes) < 2 or any(2 * count([other for other in axes if other != name]) <= count(axes) for name in axes):
        return rows
    first = rows[0].point
    merged = []
    for row in rows:
        changes = {name: row.point[name] for name in axes if row.point[name] != first[name]}
        rest = {name: value for name, value in row.point.items() if name not in axes}
        merged.append(Row({**rest, "setting": Setting(show_point(changes) or "baseline")}, row.values, row.failure))
    return merged


def _roles(axes: dict[str, list[Any]], x: str | None, hue: str | None) -> tuple[str, list[str]]:
    """Choose the axis along x, and those that tell the curves apart, ``hue`` first."""
    for role, name in (("x", x), ("hue", hue)):
        if name is not None:
            check_choice(name, role, list(axes))
    free = [name for name in axes if name != hue]
    if (x is not None and x == hue) or not free:
        raise ValueError(f"x and hue must be different axes, but both would be {hue!r}")

    def suits_x(name: str) -> tuple[int, ...]:
        count = len(axes[name])
        too_many_for_curves = count if count > MOST_CURVES else 0
        return count > 1, all(map(is_number, axes[name])), too_many_for_curves, name == "width"

    if x is None:
        x = max(free, key=suits_x)
    varying = [name for name in free if name != x and len(axes[name]) > 1]
    return x, [hue, *varying] if hue else varying


def _repeat_failures(rows: Sequence[Row]) -> list[Row]:
    """Give a failed grid point the others' epochs and evaluation sets, to leave a gap in each of their curves."""
    finished = [row for row in rows if row.values]
    repeated = []
    for row in rows:
        unknown = [name for name in RUN_AXES if not row.values and row.point.get(name, 0) is None]
        if not (unknown and finished):
            repeated.append(row)
            continue
        for values in dict.fromkeys(tuple(other.point[name] for name in unknown) for other in finished):
            repeated.append(Row({**row.point, **dict(zip(unknown, values, strict=True))}, {}, row.failure))
    return repeated


Style = dict[str, Any]

# The colours are Okabe and Ito's.
TERM_STYLES: dict[str, Style] = {
    "loss": {"label": "loss", "color": "#000000", "marker": "o", "linestyle": "-"},
    "bias": {"label": "bias", "color": "#0072B2", "marker": "s", "linestyle": "--"},
    "variance": {"label": "variance", "color": "#D55E00", "marker": "^", "linestyle": "-."},
    "noise": {"label": "noise", "color": "#009E73", "marker": "d", "linestyle": (0, (5, 1, 1, 1, 1, 1))},
    "train_error": {"label": "training error", "color": "#777777", "marker": ".", "linestyle": ":"},
}
THRESHOLD_COLOR = "#CC79A7"
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^dvPX<>"
_LINES = ("-", "--", ":", "-.")


def colors_for(values: Sequence[Any]) -> list[Any]:
    """Choose ordered colours for numbers, and distinct ones for names."""
    from matplotlib import colormaps

    if len(values) <= len(_COLORS) and not all(map(is_number, values)):
        return list(_COLORS[: len(values)])
    return [colormaps["viridis"](0.85 * index / max(len(values) - 1, 1)) for index in range(len(values))]


def curve_styles(curves: Sequence[Curve]) -> list[Style]:
    """Choose a colour by the first axis, a line by any others, and a marker that differs from the next curve's."""
    keys = [tuple(curve.point.values()) for curve in curves]
    hues = list(dict.fromkeys(key[0] for key in keys))
    rests = list(dict.fromkeys(key[1:] for key in keys))
    colors = dict(zip(hues, colors_for(hues), strict=True))
    styles = []
    for index, key in enumerate(keys):
        rest = rests.index(key[1:])
        marker = _MARKERS[(rest if len(rests) > 1 else index) % len(_MARKERS)]
        styles.append({"color": colors[key[0]], "marker": marker, "linestyle": _LINES[rest % len(_LINES)]})
    return styles


def legend_key(label: str, **style: Any) -> tuple[Artist, str]:
    from matplotlib.lines import Line2D

    return Line2D([], [], **{"markersize": 4, **style}), label


TOO_NARROW = "interval too narrow"
TOO_NARROW_STYLE: Style = {"marker": "o", "fillstyle": "none", "markersize": 10, "linestyle": ""}
_MOST_MARKERS = 30


def draw_with_band(ax: Axes, curve: Curve, term: str, style: Style) -> None:
    """Draw a term with its interval as a band, whose outline can be followed through another."""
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
    """Draw series ``index`` of ``count``. They are spread over ``spread`` points, so that no bar hides another."""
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
    """List the places that get a marker: all, or on a dense curve some, which ``phase`` in [0, 1) staggers."""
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
    """Give an interval room for half its line's height. A wider one runs off the panel, lest it flatten the lines."""
    room = np.abs(values[np.isfinite(values)]).max(initial=0) / 2
    for edge in (values, low, high):
        ax.update_datalim(np.column_stack([places, np.clip(edge, values - room, values + room)]))
