"""A sweep's unit of work, the ways in which one can end, and what a sweep needs of whatever trains it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from ..results.run import Run
from ..training import Snapshot
from . import grid
from .grid import GridPoint
from .setups import Experiment


@dataclass(frozen=True, eq=False)
class Task:
    """Some members of one grid point."""

    grid_point: GridPoint
    members: range
    total_members: int
    cost: float  # about its operations
    stored_bytes: float
    levels: tuple[int, ...] = ()  # of a crossed plan, by which ``members`` are numbered
    divisible: bool = True  # whether its training may be paused, and resumed in another process
    checks_state: bool = False  # whether to make sure that its training does not act on the other tasks' members

    def __str__(self) -> str:
        if len(self.members) == self.total_members:
            return grid.show(self.grid_point)
        return f"{grid.show(self.grid_point)}, members {self.members.start} to {self.members.stop - 1}"


@dataclass(frozen=True)
class Resume:
    """What is stored for a task: its saved state, and the engine that trained its grid point's other members."""

    state: Snapshot | None = None
    engine: str | None = None


@dataclass(frozen=True)
class Finished:
    run: Run


@dataclass(frozen=True)
class Failed:
    """A member failed, which costs its grid point and no other."""

    reason: str
    stored_reason: str  # without the text of the user's exception, which may hold any value


@dataclass(frozen=True)
class Paused:
    """The state to resume from, after the share ``progress`` of the task."""

    state: Snapshot
    progress: float


TaskResult = Finished | Failed | Paused


class Listener(Protocol):
    def on_progress(self, task: Task, progress: float) -> None:
        """Note that the share ``progress`` of the task is done."""

    def on_result(self, task: Task, result: TaskResult) -> None:
        """Take a task's result. After ``Paused``, the backend continues the task by itself."""


class Backend(Protocol):
    cuda: bool

    @property
    def busy(self) -> bool: ...

    def has_room(self) -> bool: ...

    def start(self, task: Task, experiment: Experiment, resume: Resume, listener: Listener) -> None: ...

    def wait(self, seconds: float) -> None:
        """Wait until a task reports, or for ``seconds``."""

    def close(self) -> None: ...
