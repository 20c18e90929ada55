"""Calling the user's ``setup`` at a grid point."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from .._utils import seeds
from .._utils.arguments import check_int
from ..data import Data
from ..identity import generators_in, preserved
from ..learners import Learner
from ..measuring import check_setup
from ..plans import DEFAULT_PLAN, Crossed, Plan
from . import grid
from .grid import GridPoint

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
        """Those of a crossed plan, by which its members are numbered. Other plans have none."""
        plan = self.plan
        return (plan.samples, plan.seeds, plan.noise_draws) if isinstance(plan, Crossed) else ()

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """Put back the global generators, and what the user's functions capture, after trying the learner out."""
        with seeds.fork_rng(torch.device("cpu")), preserved(self.learner):
            yield

    def seeding_own_generators(self) -> AbstractContextManager[None]:
        return seeds.including(generators_in(self.learner))


class Experiments:
    """Builds the experiment of each grid point. ``options`` are further fields of each.

    ``setup`` may set state that its functions read, so only the one that was built last is kept.
    """

    def __init__(self, setup: Setup, settings: Any, seed: int | str, **options: bool) -> None:
        if not callable(setup):
            raise ValueError(f"setup must be a function that returns (learner, data, plan), not {type(setup).__name__}")
        points = grid.read_grid(settings, setup)
        for point in points:
            check_int(point.get(seed, seed) if isinstance(seed, str) else seed, "seed", least=0)
        for name, value in options.items():
            if not isinstance(value, bool):
                raise ValueError(f"{name} must be True or False, not {value!r}")
        self._setup = setup
        self._seed = seed
        self._options = options
        self._last: Experiment | None = None
        stored = list(map(grid.stored_point, points))
        self.grid_points = {grid.key(point): point for point in stored}
        self.axes = grid.axes_of(stored)
        self.is_list = not isinstance(settings, Mapping)
        listed = zip(settings, points, strict=True) if self.is_list else ()
        self.defaults = {name: point[name] for given, point in listed for name in point.keys() - given.keys()}
        self._given_points = dict(zip(self.grid_points, points, strict=True))
        self._originals = {
            grid.key({name: grid.stored_value(value)}): value for point in points for name, value in point.items()
        }

    def build(self, grid_point: GridPoint) -> Experiment:
        """Call ``setup`` with the user's own values, or with the stored ones where they lie outside the grid."""
        if self._last is not None and grid.key(self._last.grid_point) == grid.key(grid_point):
            return self._last
        self._last = None  # frees its data first
        arguments = self._given_points.get(grid.key(grid_point)) or {
            name: self._originals.get(grid.key({name: value}), value) for name, value in grid_point.items()
        }
        returned = self._setup(**arguments)
        if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
            raise ValueError(f"setup must return (learner, data) or (learner, data, plan), not {returned!r:.100}")
        learner, data, *given = returned
        plan: Any = given[0] if given and given[0] is not None else DEFAULT_PLAN
        check_setup(learner, data, plan, self._options.get("predict_pool", False))
        seed = int(arguments[self._seed] if isinstance(self._seed, str) else self._seed)
        self._last = Experiment(grid_point, learner, data, plan, seed, **self._options)
        return self._last


@contextmanager
def naming(grid_point: GridPoint) -> Iterator[None]:
    """Add the grid point to any error."""
    try:
        yield
    except Exception as error:
        error.add_note(f"at the grid point {grid.show(grid_point)}")
        raise
