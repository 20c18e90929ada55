"""The last steps of every figure: its legend, its fonts, and room for both."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .fonts import add_fallback_fonts

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LEGEND_ROWS = 16


def finish(panels: Sequence[Axes], keys: Sequence[tuple[Artist, str]], *, own_figure: bool, gap: float = 0) -> None:
    """Put a legend of ``keys``, if any, ``gap`` inches to the right of the last panel, where it covers no data.

    Our own figure grows to hold the legend and any slanted labels. In the caller's figure the panel gives up the
    room, as it does for a colour bar.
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
    add_fallback_fonts(panels)  # before any text is measured

    width = 0 if legend is None else gap * figure.dpi + legend.get_window_extent().width
    if own_figure:
        slanted = [label.get_window_extent().height for label in ax.get_xticklabels() if label.get_rotation()]
        figure.set_figwidth(figure.get_figwidth() + width / figure.dpi)
        figure.set_figheight(figure.get_figheight() + max(slanted, default=0) / figure.dpi)
    elif not has_room:
        ax.set_position(ax.get_position().shrunk(1 - min(width / ax.bbox.width, 0.5), 1))
        ax.set_in_layout(True)  # set_position takes it out of a later tight_layout


def figure_of(ax: Axes) -> Figure:
    """The whole figure, where ``ax`` may be in a subfigure."""
    figure: Figure = ax.figure.figure
    return figure
