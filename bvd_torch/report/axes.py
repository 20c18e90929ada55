"""Which axis of the grid goes along a figure, and how it is drawn."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._utils.arguments import check_choice
from .rows import Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LETTER_INCHES = 0.09


@dataclass(frozen=True)
class Curve:
    """The points that differ only along x, in order. A failed point has no values."""

    key: tuple[Any, ...]
    label: str
    places: list[float]
    values: list[Mapping[str, Any]]

    def of(self, name: str) -> list[float]:
        return [values.get(name, math.nan) for values in self.values]


class Layout:
    """``places`` gives each value of the axis ``x`` its position; there is a curve for each value of the others."""

    def __init__(self, rows: Sequence[Row], x: str | None, hue: str | None) -> None:
        rows = _spread_failures(rows)
        axes = {name: list(dict.fromkeys(row.point[name] for row in rows)) for name in rows[0].point}
        self.x, others = _roles(axes, x, hue)
        self.numeric = all(map(is_number, axes[self.x]))
        self.places: dict[Any, float] = {v: v if self.numeric else place for place, v in enumerate(axes[self.x])}
        curves: dict[tuple[Any, ...], Curve] = {}
        for row in sorted(rows, key=lambda row: self.places[row.point[self.x]]):
            key = tuple(row.point[name] for name in others)
            label = ", ".join(f"{name} = {show(value)}" for name, value in zip(others, key, strict=True))
            curve = curves.setdefault(key, Curve(key, label, [], []))
            curve.places.append(self.places[row.point[self.x]])
            curve.values.append(row.values)
        self.curves, self.others = list(curves.values()), others


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _roles(axes: dict[str, list[Any]], x: str | None, hue: str | None) -> tuple[str, list[str]]:
    """The axis along x, and those that tell the curves apart, ``hue`` first."""
    for role, name in (("x", x), ("hue", hue)):
        if name is not None:
            check_choice(name, role, list(axes))
    free = [name for name in axes if name != hue]
    if (x is not None and x == hue) or not free:
        raise ValueError(f"x and hue must be different axes, but both would be {hue!r}")
    if x is None:
        x = max(free, key=lambda n: (len(axes[n]) > 1, all(map(is_number, axes[n])), n == "width"))
    return x, ([hue] if hue else []) + [name for name in free if name != x and len(axes[name]) > 1]


def _spread_failures(rows: Sequence[Row]) -> list[Row]:
    """A failed point has no epochs, so it gets those of the others, to leave a gap in each of their curves."""
    epochs = list(dict.fromkeys(row.point.get("epoch") for row in rows if not row.failure))
    return [
        Row({**row.point, "epoch": epoch}, {}, row.failure) if epoch is not None else row
        for row in rows
        for epoch in (epochs if row.failure and epochs and row.point.get("epoch") is None else [None])
    ]


def style_axes(ax: Axes, layout: Layout) -> None:
    x, places, numeric = layout.x, layout.places, layout.numeric
    ticks = sorted(places, key=places.__getitem__)
    log = numeric and ticks[0] > 0 and (x == "width" or ticks[-1] >= 10 * ticks[0])
    if log:
        ax.set_xscale("log")
        ax.minorticks_off()
    if numeric:
        ticks = _thin(ticks, log, inches=ax.bbox.width / ax.figure.dpi)
    ax.set_xticks([places[value] for value in ticks], [plain(show(value)) for value in ticks])
    ax.set_xlabel(plain(x))
    ax.update_datalim([(places[ticks[0]], 0)])
    ax.autoscale_view()
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    ax.grid(axis="y", color="#EEEEEE")


def _thin(values: list[float], log: bool, inches: float) -> list[float]:
    """The grid's own values as ticks, less those whose labels would touch."""
    at = [math.log(value) if log else value for value in values]
    kept = [0]
    for place in range(1, len(values)):
        letters = 0.5 + (len(show(values[place])) + len(show(values[kept[-1]]))) / 2
        if (at[place] - at[kept[-1]]) * inches >= (at[-1] - at[0]) * letters * _LETTER_INCHES:
            kept.append(place)
    return [values[place] for place in kept]


def show(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def plain(text: str) -> str:
    """Matplotlib would read what lies between dollar signs as a formula."""
    return text.replace("$", r"\$")
