"""What a sweep needs of the place where it keeps its results, and the simplest such place."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import Protocol

from ..._utils import limits
from ...results.entry import Entry
from ...results.joining import join_members
from ...results.run import Run
from .. import grid
from ..setups import Experiment
from ..tasks import Finished, Resume, Task, TaskResult


class TaskStatus(Enum):
    ACQUIRED = auto()  # this process is to train it
    LOCKED = auto()  # another process is training it
    DONE = auto()


class ResultStore(Protocol):
    """A sweep calls these in the order in which they stand."""

    def register(self, experiment: Experiment) -> list[range]:
        """Take note of a grid point before anything is trained, and return the members that it lacks."""

    def prepare(self, tasks: Sequence[Task]) -> None:
        """Refuse now what would waste the training: results of other settings, or too little room."""

    def acquire(self, task: Task) -> TaskStatus: ...

    def begin(self, task: Task, experiment: Experiment) -> Resume:
        """Return what an acquired task resumes from, given its experiment as it was built for the training."""

    def save(self, task: Task, result: TaskResult) -> None: ...

    def finish(self, keys: Collection[str]) -> dict[str, Entry]:
        """Return the entries of the grid points with these keys, which are whole."""

    def close(self) -> None: ...


class MemoryStore:
    """The store of a sweep without a folder."""

    def __init__(self) -> None:
        self._runs: dict[str, dict[Task, Run]] = {}

    def register(self, experiment: Experiment) -> list[range]:
        return [range(experiment.plan.members)]

    def prepare(self, tasks: Sequence[Task]) -> None:
        size = sum(task.stored_bytes for task in tasks)
        limits.check_memory(size, "the sweep's predictions", "store them with out=, or use fewer members or points")

    def acquire(self, task: Task) -> TaskStatus:
        return TaskStatus.ACQUIRED

    def begin(self, task: Task, experiment: Experiment) -> Resume:
        return Resume()

    def save(self, task: Task, result: TaskResult) -> None:
        if isinstance(result, Finished):
            self._runs.setdefault(grid.key(task.grid_point), {})[task] = result.run

    def finish(self, keys: Collection[str]) -> dict[str, Entry]:
        return {key: _join(self._runs.pop(key)) for key in keys}

    def close(self) -> None:
        self._runs.clear()


def _join(runs: dict[Task, Run]) -> Entry:
    tasks = sorted(runs, key=lambda task: task.members.start)
    run = join_members([(runs[task], slice(None)) for task in tasks])
    return Entry(tasks[0].grid_point, lambda: run)
