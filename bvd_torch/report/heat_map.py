"""The terms of a decomposition over two axes of the grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..results.plots import Size
from .curves import TERM_STYLES, Layout
from .panels import finish, new_panels, slant_crowded_labels
from .rows import Row, choose_terms, is_number, plain, show, train_error_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(
    rows: Sequence[Row],
    loss: str,
    *,
    x: str | None = None,
    y: str | None = None,
    terms: Sequence[str] | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    figsize: Size = None,
) -> Figure:
    """Draw the rows of ``figure_rows``, whose loss has the label ``loss``. See ``Sweep.plot_heat_map``."""
    layout = Layout(rows, x, y)
    if len(layout.others) != 1:
        raise ValueError(
            f"a heat map needs exactly two axes that vary, but they are {[layout.x, *layout.others]}"
            + ("; fix the others with where=" if layout.others else "")
        )
    (y,) = layout.others
    columns = sorted(layout.places, key=layout.places.__getitem__)
    shown = choose_terms(rows, terms, train_error=True)
    panels = new_panels(len(shown), figsize, sharey=True)
    for panel, term in zip(panels, shown, strict=True):
        by_place = [dict(zip(curve.places, curve.of(term), strict=True)) for curve in layout.curves]
        cells = np.array([[row.get(layout.places[column], np.nan) for column in columns] for row in by_place])
        image = panel.imshow(cells, origin="lower", aspect="auto", cmap="viridis", interpolation="nearest")
        panel.figure.colorbar(image, ax=panel, label=(term == "train_error" and train_error_label(rows)) or loss)
        panel.set_title(TERM_STYLES[term]["label"])
        panel.set_xlabel(plain(layout.x) if xlabel is None else xlabel)
        panel.set_xticks(*_ticks(columns, 6))
        if any(label.get_visible() for label in panel.get_yticklabels()):
            panel.set_ylabel(plain(y) if ylabel is None else ylabel)
        slant_crowded_labels(panel)
    panels[0].set_yticks(*_ticks([curve.point[y] for curve in layout.curves], 12))
    return finish(panels, [], rows, own_figure=True)


def _ticks(values: list[Any], most: int) -> tuple[list[int], list[str]]:
    """Choose the ticks: every name, or at most ``most`` numbers."""
    step = math.ceil(len(values) / most) if all(map(is_number, values)) else 1
    places = list(range(0, len(values), step))
    return places, [plain(show(values[place])) for place in places]
