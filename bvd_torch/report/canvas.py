"""What the figures of a sweep share: their panels, styles, legend, caption and fonts."""

from __future__ import annotations

import math
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ..results.plots import BLUE, GREEN, GREY, RED, Size, figure_of, new_panels
from .rows import Row, caption, where_given_pool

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
