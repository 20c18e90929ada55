"""Calling the user's ``setup`` at a grid point."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from .._utils import seeds
from .._utils.arguments import check_int
from .._utils.python_state import preserved
from ..data import Data
from ..learners import Aggregated, Learner
from ..measuring import check_setup
from ..plans import DEFAULT_PLAN, Plan
from . import grid
from .grid import Axes, GridPoint

Setup = Callable[..., tuple[Learner, Data, Plan] | tuple[Learner, Data]]


@dataclass(frozen=True, eq=False)
class Experiment:
    """What one grid point measures. ``grid_point`` has the stored values."""

    grid_point: GridPoint
    learner: Learner
    data: Data
    plan: Plan
    seed: int

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """For trying the learner out: the global generators, and what the user's functions capture, are put back."""
        learners = [self.learner]
        while isinstance(learners[-1], Aggregated):
            learners.append(learners[-1].learner)
        settings = [setting for learner in learners for setting in vars(learner).values()]
        with seeds.fork_rng(torch.device("cpu")), preserved(*settings):
            yield


class Experiments:
    """Builds the experiment of each grid point.

    ``setup`` may set state that its functions read, so only the one that was built last is kept.
    """

    def __init__(self, setup: Setup, axes: Axes, seed: int | str) -> None:
        if not callable(setup):
            raise ValueError(f"setup must be a function that returns (learner, data, plan), not {type(setup).__name__}")
        for value in axes[seed] if isinstance(seed, str) and seed in axes else [seed]:
            check_int(value, "seed", least=0)
        self._setup = setup
        self._seed = seed
        self._last: Experiment | None = None
        self._originals = {
            grid.key({name: grid.stored_value(value)}): value for name, values in axes.items() for value in values
        }
        self.axes = {name: [grid.stored_value(value) for value in values] for name, values in axes.items()}
        self.grid_points = {grid.key(grid_point): grid_point for grid_point in grid.grid_points(self.axes)}

    def build(self, grid_point: GridPoint) -> Experiment:
        """``setup`` gets the user's own values, or the stored ones where they lie outside the grid."""
        if self._last is not None and grid.key(self._last.grid_point) == grid.key(grid_point):
            return self._last
        self._last = None  # frees its data first
        arguments = {name: self._original(name, value) for name, value in grid_point.items()}
        returned = self._setup(**arguments)
        if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
            raise ValueError(f"setup must return (learner, data) or (learner, data, plan), not {returned!r:.100}")
        learner, data, plan = (*returned, None)[:3]
        plan = DEFAULT_PLAN if plan is None else plan
        check_setup(learner, data, plan)
        seed = int(arguments[self._seed] if isinstance(self._seed, str) else self._seed)
        self._last = Experiment(grid_point, learner, data, plan, seed)
        return self._last

    def _original(self, name: str, stored: Any) -> Any:
        return self._originals.get(grid.key({name: stored}), stored)


@contextmanager
def naming(grid_point: GridPoint) -> Iterator[None]:
    """Adds the grid point to any error."""
    try:
        yield
    except Exception as error:
        error.add_note(f"at the grid point {grid.show(grid_point)}")
        raise
