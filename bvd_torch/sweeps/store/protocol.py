"""What a sweep needs of the place where it keeps its results."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import Protocol

from ...results.entry import Entry
from ..setups import Experiment
from ..tasks import Resume, Task, TaskResult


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
        """For an acquired task, with its experiment as it was built again for the training."""

    def save(self, task: Task, result: TaskResult) -> None: ...

    def finish(self, keys: Collection[str]) -> dict[str, Entry]:
        """Return the entries of the grid points with these keys, which are whole."""

    def close(self) -> None: ...
