"""How a sweep's figure is laid out: its panels, legend, caption and fonts, and its curves along a scaled axis."""

from __future__ import annotations

import math
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any
from unicodedata import east_asian_width

import numpy as np

from .._utils.arguments import check_choice
from ..results.plots import BLUE, GREEN, GREY, RED, Size, figure_of, new_panels
from .rows import RUN_AXES, Row, Setting, Values, axes_of, caption, is_number, show, show_point, where_given_pool

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Style = dict[str, Any]
Key = tuple["Artist", str]  # of a legend

TERM_STYLES: dict[str, Style] = {
    "loss": {"label": "loss", "color": "black", "marker": "o", "linestyle": "-"},
    "bias": {"label": "bias", "color": BLUE, "marker": "s", "linestyle": "--"},
    "variance": {"label": "variance", "color": RED, "marker": "^", "linestyle": "-."},
    "noise": {"label": "noise", "color": GREEN, "marker": "d", "linestyle": (0, (5, 1, 1, 1, 1, 1))},
    "train_error": {"label": "training error", "color": GREY, "marker": ".", "linestyle": ":"},
}
RING: Style = {"label": "interval too narrow", "marker": "o", "fillstyle": "none", "markersize": 10, "linestyle": ""}

MOST_CURVES = 12  # that colours can tell apart
_LETTER_INCHES = 0.09
_MOST_GRID_TICKS = 30  # a denser grid gets matplotlib's round ticks
_LEGEND_ROWS = 16
_CAPTION_LETTERS = 15  # to an inch
_PLACEHOLDERS = "Last Resort"  # matplotlib's boxes; where a text names this font, its characters raise no warning each


@dataclass(frozen=True)
class Canvas:
    """A canvas is the caller's panel or a new figure, with the caller's choices for it, as in ``Sweep.plot``."""

    ax: Axes | None = None
    figsize: Size = None
    xlabel: str | None = None
    ylabel: str | None = None
    legend: bool = True

    def panels(self, count: int, **layout: Any) -> list[Axes]:
        """Return the caller's one panel, or else ``count`` panels of a new figure."""
        return new_panels(count, self.figsize, **layout) if self.ax is None else [self.ax]

    def label_x(self, panel: Axes, default: str) -> None:
        panel.set_xlabel(plain(default) if self.xlabel is None else self.xlabel)

    def label_y(self, panel: Axes, default: str) -> None:
        panel.set_ylabel(plain(default) if self.ylabel is None else self.ylabel)

    def finish(self, panels: Sequence[Axes], keys: Sequence[Key], rows: Sequence[Row], gap: float = 0) -> Figure:
        """Put a legend of ``keys`` to the right of the last panel, after ``gap`` inches, and say what ``rows`` are.

        A new figure gets a caption. The caller's panel only says where its terms are given the pool, and gives up
        room for the legend as it would for a colour bar.
        """
        from matplotlib.transforms import ScaledTranslation

        ax = panels[-1]
        figure = figure_of(ax)
        has_room = ax.get_legend() is not None or figure.get_layout_engine() is not None
        legend = None
        if keys and self.legend:
            legend = ax.legend(
                [handle for handle, _ in keys],
                [wrapped(label) for _, label in keys],
                loc="upper left",
                bbox_to_anchor=(1, 1),
                bbox_transform=ax.transAxes + ScaledTranslation(gap, 0, figure.dpi_scale_trans),
                frameon=False,
                fontsize="small",
                ncols=math.ceil(len(keys) / _LEGEND_ROWS),
            )
        texts: list[Artist] = [*panels]
        if self.ax is None:
            letters = int(_CAPTION_LETTERS * figure.get_figwidth())
            text = textwrap.fill(caption(rows), letters, max_lines=4, placeholder=" …")
            texts.append(figure.supxlabel(plain(text), fontsize="small", color="#444444"))
        elif (scope := plain(where_given_pool(rows))) and scope not in [text.get_text() for text in ax.texts]:
            ax.text(
                0.99, 0.99, scope, transform=ax.transAxes, ha="right", va="top", fontsize="x-small", color="#555555"
            )
        _add_fallback_fonts(texts)  # before any text is measured

        if legend is not None:
            width = gap * figure.dpi + legend.get_window_extent().width
            if self.ax is None:
                place = ax.get_subplotspec()
                spare_cell = place is not None and not place.is_last_col()
                legend.set_in_layout(not (spare_cell and width < ax.bbox.width))
            elif not has_room:
                ax.set_position(ax.get_position().shrunk(1 - min(width / ax.bbox.width, 0.5), 1))
                ax.set_in_layout(True)  # set_position takes it out of a later tight_layout
        return figure


def legend_key(label: str, **style: Any) -> Key:
    from matplotlib.lines import Line2D

    return Line2D([], [], **{"markersize": 4, **style}), label


def plain(text: str) -> str:
    """Escape dollar signs, between which matplotlib would read a formula."""
    return text.replace("$", r"\$")


def wrapped(text: str, width: int = 28) -> str:
    """Break a label into lines, but never at the equals sign between a name and its value."""
    return textwrap.fill(text.replace(" = ", "\0=\0"), width, break_long_words=False).replace("\0", " ")


def _add_fallback_fonts(artists: Iterable[Artist]) -> None:
    """Give the texts of ``artists`` the installed fonts that they need, and warn once if there is none."""
    from matplotlib import font_manager, get_cachedir
    from matplotlib.text import Text

    texts = [text for artist in artists for text in artist.findobj(Text)]
    missing: set[str] = set()
    for text in texts:
        if not text.get_text().isascii():
            missing |= set(text.get_text()) - _characters(font_manager.findfont(text.get_fontproperties()))
    missing = {character for character in missing if character.isprintable()}
    if not missing:
        return

    fonts = font_manager.fontManager.ttflist
    placeholders = [font.name for font in fonts if font.name.startswith(_PLACEHOLDERS)]
    upright = {font.name: font.fname for font in fonts if font.style == "normal" and font.name not in placeholders}
    coverage = {name: missing & _characters(path) for name, path in upright.items()}
    families = []
    for name in sorted(coverage, key=lambda name: (-len(coverage[name]), "Sans" not in name, name)):
        if coverage[name] & missing:
            families.append(name)
            missing -= coverage[name]
    if missing:
        families += placeholders
        warnings.warn(
            f"no font that matplotlib knows has the characters {''.join(sorted(missing)[:10])!r}, so they are drawn "
            "as boxes. Install one (Noto Sans CJK for Chinese, Japanese and Korean), and delete matplotlib's list "
            f"of fonts, fontlist-*.json in {get_cachedir()}",
            stacklevel=2,
        )
    for text in texts:
        text.set_fontfamily([*text.get_fontfamily(), *families])


@lru_cache(maxsize=8)
def _characters(path: str) -> frozenset[str]:
    from matplotlib.ft2font import FT2Font

    with suppress(OSError, RuntimeError):  # matplotlib's list may name a font that has been removed
        return frozenset(map(chr, FT2Font(path).get_charmap()))
    return frozenset()


@dataclass(frozen=True)
class Curve:
    """A curve holds the grid points that differ only along x, in order. A failed one has no values."""

    point: Values
    places: list[float] = field(default_factory=list)
    values: list[Values] = field(default_factory=list)

    def of(self, name: str) -> np.ndarray:
        return np.array([values.get(name, math.nan) for values in self.values], dtype=float)


class Layout:
    """A layout gives each value of the axis ``x`` one of ``places``, and each value of the ``others`` a curve."""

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

    def draw_axis(self, ax: Axes, xscale: str | None = None) -> None:
        """Give a panel the scale and ticks of ``x``, a y axis that reaches 0, and a light grid."""
        if self.numeric:
            _number_axis(ax, sorted(self.places), self.x, xscale)
        else:
            ax.set_xticks(range(len(self.places)), [plain(wrapped(show(value), 20)) for value in self.places])
            ax.set_xlim(-0.5, len(self.places) - 0.5)
            slant_crowded_labels(ax)
        ax.update_datalim([(min(self.places.values()), 0)])
        ax.autoscale_view()
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_axisbelow(True)
        ax.grid(axis="y", color="#EEEEEE")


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
        merged.append(replace(row, point={**rest, "setting": Setting(show_point(changes) or "baseline")}))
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
        if row.values or not finished:
            repeated.append(row)
            continue
        unknown = [name for name in RUN_AXES if name in row.point and row.point[name] is None]
        for place in dict.fromkeys(tuple((name, other.point[name]) for name in unknown) for other in finished):
            repeated.append(replace(row, point={**row.point, **dict(place)}))
    return repeated


def _number_axis(ax: Axes, values: list[float], name: str, xscale: str | None) -> None:
    """Scale an axis of sorted numbers, and put ticks at the grid's own values."""
    log = _is_logarithmic(values, name) if xscale is None else xscale == "log" and values[-1] > 0
    places = _log_places(values) if log else values
    if log and values[0] == 0:
        # Matplotlib makes the linear part linscale / (1 - 1 / 10) decades long.
        ax.set_xscale("symlog", linthresh=values[1], linscale=0.9 * (places[1] - places[0]))
        # Two slashes across the axis say that 0 is not to scale.
        box = {"facecolor": ax.get_facecolor(), "linewidth": 0, "pad": 0}
        ax.text(values[1] / 2, 0, "//", transform=ax.get_xaxis_transform(), ha="center", va="center", bbox=box)
    elif log:
        ax.set_xscale("log")
    ax.minorticks_off()
    dense = len(values) > _MOST_GRID_TICKS
    if not dense or (log and places[-1] - places[0] < 2):  # the latter is too short for a tick a decade
        ticks = _thin(values, places, inches(ax) / (2 if dense else 1))
        ax.set_xticks(ticks, [show(tick) for tick in ticks])


def _is_logarithmic(values: Sequence[float], name: str) -> bool:
    """Tell whether a sorted grid reads better on a log scale. It may start at 0, as weight decay does."""
    positive = [value for value in values if value > 0]
    if values[0] < 0 or not positive:
        return False
    span = positive[-1] / positive[0]
    if span >= 100 or (name == "width" and values[0] > 0):
        return True
    return span >= 10 and _unevenness(_log_places(values)) < _unevenness(values)


def _unevenness(places: Sequence[float]) -> float:
    return sum((after - before) ** 2 for before, after in pairwise(places)) / (places[-1] - places[0]) ** 2


def _log_places(values: Sequence[float]) -> list[float]:
    """Place values in decades. A leading 0 stands a typical step before the next, and a tenth of the axis at least."""
    logs = [math.log10(value) for value in values if value > 0]
    if values[0] > 0:
        return logs
    step = (logs[-1] - logs[0]) / min(len(logs) - 1, 10) if len(logs) > 1 else 1
    return [logs[0] - step, *logs]


def _thin(values: list[float], places: Sequence[float], width: float) -> list[float]:
    """Choose the grid's own values as ticks, less those whose labels would touch."""
    kept = [0]
    for index in range(1, len(values)):
        room = 0.5 + (len(show(values[index])) + len(show(values[kept[-1]]))) / 2
        if (places[index] - places[kept[-1]]) * width >= (places[-1] - places[0]) * room * _LETTER_INCHES:
            kept.append(index)
    return [values[index] for index in kept]


def slant_crowded_labels(ax: Axes) -> None:
    """Slant the labels along x if they would touch. A Chinese or Japanese character is as wide as two letters."""
    labels = ax.get_xticklabels()
    lines = [line for label in labels for line in label.get_text().split("\n")]
    letters = max(sum(2 if east_asian_width(character) in "WF" else 1 for character in line) for line in lines)
    if (1 + letters) * _LETTER_INCHES * len(labels) > inches(ax):
        for label in labels:
            label.set(rotation=40, horizontalalignment="right", rotation_mode="anchor")


def inches(ax: Axes) -> float:
    """Return a panel's width."""
    return float(ax.bbox.width / ax.figure.dpi)
