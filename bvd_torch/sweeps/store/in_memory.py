"""The store of a sweep without a folder."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..._utils import limits
from ...results.entry import Entry
from ...results.joining import join_members
from ...results.run import Run
from .. import grid
from ..setups import Experiment
from ..tasks import Finished, Resume, Task, TaskResult
from .protocol import TaskStatus


class MemoryStore:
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
