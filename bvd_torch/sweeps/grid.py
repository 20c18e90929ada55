"""Grids, their grid points, and the values by which those are stored."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from itertools import product
from typing import Any

GridPoint = dict[str, Any]
Axes = dict[str, list[Any]]


def read_grid(grid: Any, setup: Callable[..., Any]) -> list[GridPoint]:
    """List the grid points: every combination of a mapping's values, or the settings in a list."""
    if isinstance(grid, Mapping) and grid:
        axes = {name: _read_axis(name, values) for name, values in grid.items()}
        return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    if not (isinstance(grid, Sequence) and all(isinstance(point, Mapping) for point in grid) and any(grid)):
        raise ValueError(
            "grid must map at least one name to its values, as {'width': [2, 4]} does, or list settings, as "
            f"[{{'width': 2}}, {{'width': 4}}] does, not {grid!r:.200}"
        )
    names = dict.fromkeys(_check_name(name) for point in grid for name in point)
    points = [
        {name: point[name] if name in point else _default(setup, name, point) for name in names} for point in grid
    ]
    keys = [key(stored_point(point)) for point in points]
    if (twice := next((place for place, own in enumerate(keys) if own in keys[:place]), None)) is not None:
        raise ValueError(f"the settings of a grid must differ, but {show(stored_point(points[twice]))} comes twice")
    return points


def _default(setup: Callable[..., Any], name: str, point: Mapping[str, Any]) -> Any:
    parameter = inspect.signature(setup).parameters.get(name)
    if parameter is None or parameter.default is parameter.empty:
        raise ValueError(
            f"the setting {dict(point)!r:.200} lacks {name!r}; give it there, or give it a default in setup"
        )
    return parameter.default


def _check_name(name: Any) -> str:
    if not isinstance(name, str):
        raise ValueError(f"the names of a grid must be strings, not {name!r}")
    return name


def _read_axis(name: Any, given: Any) -> list[Any]:
    _check_name(name)
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, str | bytes | Set | Mapping) or not isinstance(values, Iterable):
        raise ValueError(f"the values of {name!r} must be a list, not {given!r}")
    axis = {}
    for value in values:
        stored = stored_value(value)
        if (value_key := key({name: stored})) in axis:
            raise ValueError(f"the values of {name!r} must differ, but {stored!r} comes twice")
        axis[value_key] = value
    if not axis:
        raise ValueError(f"the axis {name!r} has no values")
    return list(axis.values())


def axes_of(points: Sequence[GridPoint]) -> Axes:
    """Collect the values that stored grid points have, in the order in which they come."""
    return {name: [*{key({name: point[name]}): point[name] for point in points}.values()] for name in points[0]}


def stored_value(value: Any) -> Any:
    """Return what stands for a value in files and tables: itself if JSON can hold it, or else its name."""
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


def stored_point(grid_point: Mapping[str, Any]) -> GridPoint:
    return {name: stored_value(value) for name, value in grid_point.items()}


def key(grid_point: Mapping[str, Any]) -> str:
    """Give the same text for the same stored values, whatever the order of the axes and whether 1 is written 1.0."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return json.dumps({name: plain(value) for name, value in grid_point.items()}, sort_keys=True)


def show(grid_point: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in grid_point.items())


def in_order(found: Iterable[GridPoint], grids: Sequence[Axes]) -> list[GridPoint]:
    """Sort stored grid points as the grid that holds them does. Numbers that no one grid holds are sorted by size."""
    ranks = {name: _rank_values(name, [grid[name] for grid in grids]) for name in grids[0]}

    def position(grid_point: GridPoint) -> list[int]:
        return [rank[key({name: grid_point[name]})] for name, rank in ranks.items()]

    return [{name: grid_point[name] for name in ranks} for grid_point in sorted(found, key=position)]


def _rank_values(name: str, axes: list[list[Any]]) -> dict[str, int]:
    """Rank the values of one axis, in the order of the longest of ``axes``."""
    axes = sorted(axes, key=len, reverse=True)
    values = {key({name: stored_value(value)}): value for axis in axes for value in axis}
    keys = list(values)
    if len(values) > len(axes[0]) and all(isinstance(value, int | float) for value in values.values()):
        keys.sort(key=values.__getitem__)
    return {value_key: rank for rank, value_key in enumerate(keys)}
