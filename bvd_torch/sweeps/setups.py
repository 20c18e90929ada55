"""Calling the user's ``setup`` at a grid point."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .._utils.arguments import check_int
from ..data import Data
from ..fingerprint import Tree
from ..learners import Learner
from ..measuring import check_setup
from ..plans import Plan
from . import grid
from .grid import Point
from .identity import fingerprint

Setup = Callable[..., tuple[Learner, Data, Plan]]


@dataclass(frozen=True, eq=False)
class Built:
    """What one grid point measures. ``label`` is the point as it is stored."""

    label: Point
    learner: Learner
    data: Data
    plan: Plan
    seed: int
    version: Any

    @cached_property
    def fingerprint(self) -> Tree:
        return fingerprint(self.learner, self.data, self.plan, self.seed, self.version)


class Setups:
    """The points of a grid by their keys.

    ``setup`` may set state that its functions read, so only the point that was built last is kept.
    """

    def __init__(self, setup: Setup, axes: dict[str, list[Any]], seed: int | str, version: Any) -> None:
        if not callable(setup):
            raise ValueError(f"setup must be a function that returns (learner, data, plan), not {type(setup).__name__}")
        for value in axes[seed] if isinstance(seed, str) and seed in axes else [seed]:
            check_int(value, "seed", least=0)
        self._setup, self._seed, self._version, self._last = setup, seed, version, dict[str, Built]()
        self.points = {grid.key(grid.stored_point(point)): point for point in grid.points(axes)}
        self.axes = {name: [grid.stored_value(value) for value in values] for name, values in axes.items()}

    def build(self, label: Point) -> Built:
        """A stored point may lie outside the grid; it then gets the grid's values where their labels are its own."""
        key = grid.key(label)
        if key not in self._last:
            self._last = {}
            point = self.points.get(key) or self._outside(label)
            made = self._setup(**point)
            if not isinstance(made, tuple | list) or len(made) != 3:
                raise ValueError(f"setup must return (learner, data, plan), but returns {made!r:.100}")
            check_setup(*made)
            seed = int(point[self._seed] if isinstance(self._seed, str) else self._seed)
            self._last = {key: Built(label, *made, seed, self._version)}
        return self._last[key]

    def _outside(self, label: Point) -> Point:
        same = {
            (name, grid.stored_value(value)): value for point in self.points.values() for name, value in point.items()
        }
        return {name: same.get((name, value), value) for name, value in label.items()}


@contextmanager
def at(label: Point) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"at the grid point {grid.show(label)}")
        raise
