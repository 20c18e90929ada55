"""A grid's points, the values by which they are stored, and the experiment that ``setup`` builds at each."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from .._utils import seeds
from .._utils.arguments import check_int
from ..data import Data
from ..identity import preserved
from ..learners import Learner
from ..measuring import check_setup
from ..plans import DEFAULT_PLAN, Crossed, Plan

GridPoint = dict[str, Any]
Axes = dict[str, list[Any]]
Setup = Callable[..., tuple[Learner, Data, Plan] | tuple[Learner, Data]]


@dataclass(frozen=True, eq=False)
class Experiment:
    """What one grid point measures. ``grid_point`` has the stored values."""

    grid_point: GridPoint
    learner: Learner
    data: Data
    plan: Plan
    seed: int
    keep_modules: bool = False
    predict_pool: bool = False

    @property
    def levels(self) -> tuple[int, ...]:
        """The levels of a crossed plan, by which its members are numbered. Other plans have none."""
        plan = self.plan
        return (plan.samples, plan.seeds, plan.noise_draws) if isinstance(plan, Crossed) else ()

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """Put back the global generators, and what the user's functions capture, after trying the learner out."""
        with seeds.fork_rng(torch.device("cpu")), preserved(self.learner):
            yield


class Experiments:
    """The experiments of a grid, which are built on demand. ``options`` are further fields of each.

    ``setup`` may set state that its functions read, so only the one that was built last is kept.

    Attributes:
        grid_points: the stored values of each grid point, by its key.
        axes: the stored values of each name, in the order in which they first come.
        defaults: the values that a list of settings takes from the defaults of ``setup``.
    """

    def __init__(self, setup: Setup, grid: Any, seed: int | str, version: Any, **options: bool) -> None:
        if not callable(setup):
            raise ValueError(f"setup must be a function that returns (learner, data, plan), not {type(setup).__name__}")
        points = _read_grid(grid, setup)
        self._given = _by_key(points, "the settings of a grid")
        for point in points:
            check_int(point.get(seed, seed) if isinstance(seed, str) else seed, "seed", least=0)
        for name, value in options.items():
            if not isinstance(value, bool):
                raise ValueError(f"{name} must be True or False, not {value!r}")
        self.grid_points = {point_key: stored_point(point) for point_key, point in self._given.items()}
        stored = self.grid_points.values()
        self.axes = {name: [*{key({name: at[name]}): at[name] for at in stored}.values()] for name in points[0]}
        self.is_list = not isinstance(grid, Mapping)
        listed = zip(grid, points, strict=True) if self.is_list else ()
        self.defaults = {name: point[name] for given, point in listed for name in point.keys() - given.keys()}
        self.version = version
        self._setup = setup
        self._seed = seed
        self._options = options
        self._last: Experiment | None = None

    def build(self, grid_point: GridPoint) -> Experiment:
        """Call ``setup`` at a stored grid point, which may lie outside the grid."""
        if self._last is not None and key(self._last.grid_point) == key(grid_point):
            return self._last
        self._last = None  # frees its data first
        arguments = self._given.get(key(grid_point)) or {
            name: self._given_value(name, value) for name, value in grid_point.items()
        }
        with naming(grid_point):
            returned = self._setup(**arguments)
            if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
                raise ValueError(f"setup must return (learner, data) or (learner, data, plan), not {returned!r:.100}")
            learner, data, *given = returned
            plan: Any = given[0] if given and given[0] is not None else DEFAULT_PLAN
            check_setup(learner, data, plan, self._options["predict_pool"])
        seed = int(arguments[self._seed] if isinstance(self._seed, str) else self._seed)
        self._last = Experiment(grid_point, learner, data, plan, seed, **self._options)
        return self._last

    def _given_value(self, name: str, stored: Any) -> Any:
        """Return the user's own object for a stored value, if the grid has one."""
        values = {key({name: stored_value(point[name])}): point[name] for point in self._given.values()}
        return values.get(key({name: stored}), stored)


@contextmanager
def naming(grid_point: GridPoint) -> Iterator[None]:
    """Add the grid point to any error."""
    try:
        yield
    except Exception as error:
        if (note := f"at the grid point {show(grid_point)}") not in getattr(error, "__notes__", ()):
            error.add_note(note)
        raise


def _read_grid(grid: Any, setup: Setup) -> list[GridPoint]:
    """List the grid points: every combination of a mapping's values, or the settings in a list."""
    if isinstance(grid, Mapping) and grid:
        axes = [_read_axis(_check_name(name), values) for name, values in grid.items()]
        return [dict(zip(grid, values, strict=True)) for values in product(*axes)]
    if not (isinstance(grid, Sequence) and all(isinstance(point, Mapping) for point in grid) and any(grid)):
        raise ValueError(
            "grid must map at least one name to its values, as {'width': [2, 4]} does, or list settings, as "
            f"[{{'width': 2}}, {{'width': 4}}] does, not {grid!r:.200}"
        )
    names = dict.fromkeys(_check_name(name) for point in grid for name in point)
    return [{name: point[name] if name in point else _default(setup, name, point) for name in names} for point in grid]


def _check_name(name: Any) -> str:
    if not isinstance(name, str):
        raise ValueError(f"the names of a grid must be strings, not {name!r}")
    return name


def _read_axis(name: str, given: Any) -> list[Any]:
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, str | bytes | Set | Mapping) or not isinstance(values, Iterable):
        raise ValueError(f"the values of {name!r} must be a list, not {given!r}")
    points = _by_key(({name: value} for value in values), f"the values of {name!r}")
    if not points:
        raise ValueError(f"the axis {name!r} has no values")
    return [point[name] for point in points.values()]


def _default(setup: Setup, name: str, point: Mapping[str, Any]) -> Any:
    parameter = inspect.signature(setup).parameters.get(name)
    if parameter is None or parameter.default is parameter.empty:
        raise ValueError(
            f"the setting {dict(point)!r:.200} lacks {name!r}; give it there, or give it a default in setup"
        )
    return parameter.default


def _by_key(points: Iterable[GridPoint], what: str) -> dict[str, GridPoint]:
    """Index grid points by their keys, and refuse any that come twice."""
    found = {}
    for point in points:
        if (point_key := key(stored_point(point))) in found:
            raise ValueError(f"{what} must differ, but {show(stored_point(point))} comes twice")
        found[point_key] = point
    return found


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
