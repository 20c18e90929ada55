"""The terms of a decomposition over two axes of the grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..decompose.spec import get_loss
from .axes import Layout, is_number, plain, show
from .figures import STYLES, terms_shown
from .rows import Entry, collect, results

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(entries: Sequence[Entry], decomposition: str, *, x: str | None, y: str | None, **options: Any) -> Figure:
    import matplotlib.pyplot as plt

    layout = Layout(collect(entries, lambda run: [results(run, decomposition, **options)]), x, y)
    if len(layout.others) != 1:
        raise ValueError(f"a heat map needs exactly two axes that vary, but they are {[layout.x, *layout.others]}")
    curves, columns = layout.curves, sorted(layout.places, key=layout.places.__getitem__)
    if all(is_number(curve.key[0]) for curve in curves):
        curves = sorted(curves, key=lambda curve: curve.key)
    terms = terms_shown(curves)
    figure = plt.figure(figsize=(3.6 * len(terms), 3.4), layout="constrained")
    panels = figure.subplots(1, len(terms), sharey=True)
    for panel, term in zip(panels, terms, strict=True):
        found = [dict(zip(curve.places, curve.of(term), strict=True)) for curve in curves]
        cells = np.array([[row.get(layout.places[column], np.nan) for column in columns] for row in found])
        figure.colorbar(panel.imshow(cells, origin="lower", aspect="auto", cmap="viridis"), ax=panel)
        panel.set(title=STYLES[term]["label"], xlabel=plain(layout.x))
        panel.set_xticks(*_ticks(columns, 7))
    panels[0].set_yticks(*_ticks([curve.key[0] for curve in curves], 12))
    panels[0].set_ylabel(plain(layout.others[0]))
    figure.suptitle(get_loss(decomposition).label, fontsize="medium")
    return figure


def _ticks(values: list[Any], most: int) -> tuple[list[int], list[str]]:
    places = list(range(0, len(values), -(-len(values) // most) if all(map(is_number, values)) else 1))
    return places, [plain(show(values[place])) for place in places]
