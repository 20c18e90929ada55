"""The first and last steps of every figure: its size and panels, and then its legend, caption and fonts."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..results.plots import PAGE_INCHES, Size, check_size, figure_of
from .fonts import add_fallback_fonts
from .rows import Row, caption, where_given_pool
from .text import plain

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LEGEND_ROWS = 16
_CAPTION_LETTERS = 15  # to an inch


def new_panels(
    count: int, figsize: Size, *, columns: int = 2, height: float | None = None, **shared: Any
) -> list[Axes]:
    """Make a figure as wide as a page, unless it is given a size. A wide one has all its panels in one row."""
    import matplotlib.pyplot as plt

    columns = min(count, columns)
    if figsize is None:
        lines = math.ceil(count / columns)
        figsize = PAGE_INCHES, height or (4.0 if count == 1 else 0.5 + 2.3 * lines)
    else:
        figsize = check_size(figsize)
        columns = min(count, max(1, round(math.sqrt(count * figsize[0] / figsize[1]))))
    figure = plt.figure(figsize=figsize, layout="constrained")
    cells = list(figure.subplots(math.ceil(count / columns), columns, squeeze=False, **shared).flat)
    for spare in cells[count:]:
        spare.remove()
    return cells[:count]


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
            [label for _, label in keys],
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
