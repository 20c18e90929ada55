"""How an axis of the grid is drawn: its scale, its ticks and its frame."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from .layout import Layout
from .text import letters, plain, show

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LETTER_INCHES = 0.09
_MOST_GRID_TICKS = 30  # a denser grid gets matplotlib's round ticks


def is_logarithmic(values: Sequence[float], name: str) -> bool:
    """Whether a sorted grid reads better on a log scale. It may start at 0, as weight decay does."""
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
    """In decades. A leading 0 stands one typical step before the next value, and a tenth of the axis at least."""
    logs = [math.log10(value) for value in values if value > 0]
    if values[0] > 0:
        return logs
    step = (logs[-1] - logs[0]) / min(len(logs) - 1, 10) if len(logs) > 1 else 1
    return [logs[0] - step, *logs]


def style_axes(ax: Axes, layout: Layout, xscale: str | None = None) -> None:
    if layout.numeric:
        _number_axis(ax, sorted(layout.places), layout.x, xscale)
    else:
        ax.set_xticks(range(len(layout.places)), [plain(show(value)) for value in layout.places])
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
    if (1 + max(letters(label.get_text()) for label in labels)) * _LETTER_INCHES * len(labels) > _inches(ax):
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
    """Two slashes across the axis, which say that 0 is not to scale."""
    box = {"facecolor": ax.get_facecolor(), "linewidth": 0, "pad": 0}
    ax.text(place, 0, "//", transform=ax.get_xaxis_transform(), ha="center", va="center", bbox=box)


def _thin(values: list[float], places: Sequence[float], inches: float) -> list[float]:
    """The grid's own values as ticks, less those whose labels would touch."""
    kept = [0]
    for index in range(1, len(values)):
        room = 0.5 + (len(show(values[index])) + len(show(values[kept[-1]]))) / 2
        if (places[index] - places[kept[-1]]) * inches >= (places[-1] - places[0]) * room * _LETTER_INCHES:
            kept.append(index)
    return [values[index] for index in kept]


def _inches(ax: Axes) -> float:
    return float(ax.bbox.width / ax.figure.dpi)
