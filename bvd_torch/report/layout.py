"""Which axis of the grid goes along a figure, and which tell its curves apart."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._utils.arguments import check_choice
from .rows import RUN_AXES, Row, axes_of
from .text import is_number, show_point

MOST_CURVES = 12  # that colours can tell apart


@dataclass(frozen=True)
class Curve:
    """The grid points that differ only along x, in order. A failed one has no values."""

    point: Mapping[str, Any]
    places: list[float] = field(default_factory=list)
    values: list[Mapping[str, Any]] = field(default_factory=list)

    def of(self, name: str) -> list[float]:
        return [values.get(name, math.nan) for values in self.values]


class Layout:
    """``places`` gives each value of the axis ``x`` its position. There is a curve for each value of ``others``."""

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
        merged.append(Row({**rest, "setting": show_point(changes) or "baseline"}, row.values, row.failure))
    return merged


def _roles(axes: dict[str, list[Any]], x: str | None, hue: str | None) -> tuple[str, list[str]]:
    """The axis along x, and those that tell the curves apart, ``hue`` first."""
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
    """A failed grid point gets the others' epochs and evaluation sets, to leave a gap in each of their curves."""
    finished = [row for row in rows if row.values]
    repeated = []
    for row in rows:
        unknown = [name for name in RUN_AXES if not row.values and row.point.get(name, 0) is None]
        if not (unknown and finished):
            repeated.append(row)
            continue
        for values in dict.fromkeys(tuple(other.point[name] for name in unknown) for other in finished):
            repeated.append(Row({**row.point, **dict(zip(unknown, values, strict=True))}, {}, row.failure))
    return repeated
