"""Grids, their points, and the labels by which points are stored."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Set
from itertools import product
from typing import Any

Point = dict[str, Any]


def read_grid(grid: Any) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping) or not grid:
        raise ValueError(f"grid must map at least one name to its values, as {{'width': [2, 4]}} does, not {grid!r}")
    axes = {}
    for name, given in grid.items():
        if not isinstance(name, str):
            raise ValueError(f"the names of a grid must be text, not {name!r}")
        values = given.tolist() if hasattr(given, "tolist") else given
        if isinstance(values, str | bytes | Set | Mapping) or not isinstance(values, Iterable):
            raise ValueError(f"the values of {name!r} must be a list, not {given!r}")
        axes[name] = list(values)
        if not axes[name]:
            raise ValueError(f"the axis {name!r} has no values")
        keys = [key({name: stored_value(value)}) for value in axes[name]]
        for place, value in enumerate(axes[name]):
            if keys[place] in keys[:place]:
                raise ValueError(f"the values of {name!r} must differ, but {stored_value(value)!r} comes twice")
    return axes


def points(axes: Mapping[str, list[Any]]) -> list[Point]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def stored_value(value: Any) -> Any:
    """What stands for a value in files and tables: itself if JSON can hold it, or else its name."""
    value = value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value
    if isinstance(value, float) and value != value:
        raise ValueError("the values of a grid must not be NaN")
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        return tuple(stored_value(item) for item in value)
    name = getattr(value, "__name__", None) or str(value)
    if " at 0x" in name or name == "<lambda>":
        raise ValueError(
            f"a value of a grid needs a name that lasts between runs, which {value!r} lacks; sweep over "
            "names and look the value up in setup"
        )
    return name


def stored_point(point: Mapping[str, Any]) -> Point:
    return {name: stored_value(value) for name, value in point.items()}


def key(point: Mapping[str, Any]) -> str:
    """The same text for the same labels, whatever the order of the axes and whether 1 is written 1.0."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return json.dumps({name: plain(value) for name, value in point.items()}, sort_keys=True)


def show(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in point.items())


def in_order(found: Iterable[Point], grids: Iterable[Mapping[str, list[Any]]]) -> list[Point]:
    """Stored points in the order of the grid that holds them; numbers that no one grid holds are sorted."""
    found, grids = list(found), list(grids)
    ranks: dict[str, dict[str, int]] = {}
    for name in grids[0]:
        given = sorted(([stored_value(value) for value in grid[name]] for grid in grids), key=len, reverse=True)
        values = list({key({name: value}): value for axis in given for value in axis}.values())
        if len(values) > len(given[0]) and all(isinstance(value, int | float) for value in values):
            values.sort()
        ranks[name] = {key({name: value}): rank for rank, value in enumerate(values)}
    found.sort(key=lambda point: [rank[key({name: point[name]})] for name, rank in ranks.items()])
    return [{name: point[name] for name in ranks} for point in found]
