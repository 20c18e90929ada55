"""Colours, markers and lines that survive print and colour blindness."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .layout import Curve
from .text import is_number

if TYPE_CHECKING:
    from matplotlib.artist import Artist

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
    """Ordered colours for numbers, and distinct ones for names."""
    from matplotlib import colormaps

    if len(values) <= len(_COLORS) and not all(map(is_number, values)):
        return list(_COLORS[: len(values)])
    return [colormaps["viridis"](0.85 * index / max(len(values) - 1, 1)) for index in range(len(values))]


def curve_styles(curves: Sequence[Curve]) -> list[Style]:
    """The first axis sets the colour, and any others the line. Neighbouring curves differ in their markers."""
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
