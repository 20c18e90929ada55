"""What all figures share: their panels, the scale of a grid's axis, and their legend, caption and fonts."""

from __future__ import annotations

import math
import textwrap
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING

from ..results.plots import figure_of
from ..results.plots import new_panels as new_panels
from .curves import Layout
from .rows import Row, caption, letters, plain, show, where_given_pool, wrapped

if TYPE_CHECKING:
    from collections.abc import Iterable

    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LEGEND_ROWS = 16
_CAPTION_LETTERS = 15  # to an inch


def finish(
    panels: Sequence[Axes], keys: Sequence[tuple[Artist, str]], rows: Sequence[Row], *, own_figure: bool, gap: float = 0
) -> Figure:
    """Put a legend of ``keys``, if any, ``gap`` inches to the right of the last panel, and say what ``rows`` are.

    Our own figure gets a caption. The caller's panel only says where its terms are given the pool, and gives up room
    for the legend as it would for a colour bar.
    """
    from matplotlib.transforms import ScaledTranslation

    ax = panels[-1]
    figure = figure_of(ax)
    has_room = ax.get_legend() is not None or figure.get_layout_engine() is not None
    legend = None
    if keys:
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
    if own_figure:
        letters = int(_CAPTION_LETTERS * figure.get_figwidth())
        text = textwrap.fill(caption(rows), letters, max_lines=4, placeholder=" …")
        texts.append(figure.supxlabel(plain(text), fontsize="small", color="#444444"))
    elif (scope := plain(where_given_pool(rows))) and scope not in [text.get_text() for text in ax.texts]:
        ax.text(0.99, 0.99, scope, transform=ax.transAxes, ha="right", va="top", fontsize="x-small", color="#555555")
    add_fallback_fonts(texts)  # before any text is measured

    if legend is not None:
        width = gap * figure.dpi + legend.get_window_extent().width
        if own_figure:
            place = ax.get_subplotspec()
            spare_cell = place is not None and not place.is_last_col()
            legend.set_in_layout(not (spare_cell and width < ax.bbox.width))
        elif not has_room:
            ax.set_position(ax.get_position().shrunk(1 - min(width / ax.bbox.width, 0.5), 1))
            ax.set_in_layout(True)  # set_position takes it out of a later tight_layout
    return figure


# Matplotlib's placeholder boxes. Where a text names this font, its characters raise no warning each.
_PLACEHOLDERS = "Last Resort"


def add_fallback_fonts(artists: Iterable[Artist]) -> None:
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


_LETTER_INCHES = 0.09
_MOST_GRID_TICKS = 30  # a denser grid gets matplotlib's round ticks


def is_logarithmic(values: Sequence[float], name: str) -> bool:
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


def style_axes(ax: Axes, layout: Layout, xscale: str | None = None) -> None:
    if layout.numeric:
        _number_axis(ax, sorted(layout.places), layout.x, xscale)
    else:
        ax.set_xticks(range(len(layout.places)), [plain(wrapped(show(value), 20)) for value in layout.places])
        ax.set_xlim(-0.5, len(layout.places) - 0.5)
        slant_crowded_labels(ax)
    ax.set_xlabel(plain(layout.x))
    ax.update_datalim([(min(layout.places.values()), 0)])
    ax.autoscale_view()
    style_frame(ax)


def style_frame(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    ax.grid(axis="y", color="#EEEEEE")


def slant_crowded_labels(ax: Axes) -> None:
    labels = ax.get_xticklabels()
    if (1 + max(letters(line) for label in labels for line in label.get_text().split("\n"))) * _LETTER_INCHES * len(
        labels
    ) > _inches(ax):
        for label in labels:
            label.set(rotation=40, horizontalalignment="right", rotation_mode="anchor")


def _number_axis(ax: Axes, values: list[float], name: str, xscale: str | None) -> None:
    log = is_logarithmic(values, name) if xscale is None else xscale == "log" and values[-1] > 0
    places = _log_places(values) if log else values
    if log and values[0] == 0:
        # Matplotlib makes the linear part linscale / (1 - 1 / 10) decades long.
        ax.set_xscale("symlog", linthresh=values[1], linscale=0.9 * (places[1] - places[0]))
        _mark_break(ax, values[1] / 2)
    elif log:
        ax.set_xscale("log")
    ax.minorticks_off()
    if len(values) <= _MOST_GRID_TICKS:
        ticks = _thin(values, places, _inches(ax))
        ax.set_xticks(ticks, [show(tick) for tick in ticks])
    elif log and places[-1] - places[0] < 2:  # too short for a tick a decade
        ticks = _thin(values, places, _inches(ax) / 2)
        ax.set_xticks(ticks, [show(tick) for tick in ticks])


def _mark_break(ax: Axes, place: float) -> None:
    """Draw two slashes across the axis, which say that 0 is not to scale."""
    box = {"facecolor": ax.get_facecolor(), "linewidth": 0, "pad": 0}
    ax.text(place, 0, "//", transform=ax.get_xaxis_transform(), ha="center", va="center", bbox=box)


def _thin(values: list[float], places: Sequence[float], inches: float) -> list[float]:
    """Choose the grid's own values as ticks, less those whose labels would touch."""
    kept = [0]
    for index in range(1, len(values)):
        room = 0.5 + (len(show(values[index])) + len(show(values[kept[-1]]))) / 2
        if (places[index] - places[kept[-1]]) * inches >= (places[-1] - places[0]) * room * _LETTER_INCHES:
            kept.append(index)
    return [values[index] for index in kept]


def _inches(ax: Axes) -> float:
    return float(ax.bbox.width / ax.figure.dpi)
