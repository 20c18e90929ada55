"""Handing tasks to a backend, and their results to a store."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from .._utils.progress import Progress
from ..results.entry import Entry
from . import grid
from .setups import Experiments, naming
from .store.protocol import ResultStore, TaskStatus
from .tasks import Backend, Failed, Paused, Task, TaskResult

_POLL_SECONDS = 0.5


class Dispatcher:
    """``failures`` has the entry of each grid point that failed, by its key."""

    def __init__(
        self, experiments: Experiments, store: ResultStore, backend: Backend, bar: Progress, tasks: Sequence[Task]
    ) -> None:
        self._experiments = experiments
        self._store = store
        self._backend = backend
        self._bar = bar
        self._progress = dict.fromkeys(tasks, 0.0)
        self._tasks_done = 0
        # Small tasks take longer than their operations suggest, so each also counts as a part of the mean.
        mean_cost = sum(task.cost for task in tasks) / max(1, len(tasks))
        self._weights = {task: (task.cost / mean_cost + 0.25) / (1.25 * len(tasks)) for task in tasks}
        self.failures: dict[str, Entry] = {}

    def run(self) -> None:
        queue = deque(self._progress)
        locked: list[Task] = []
        announced = False
        while queue or self._backend.busy:
            while queue and self._backend.has_room():
                task = queue.popleft()
                if self._try_start(task) is TaskStatus.LOCKED:
                    locked.append(task)
            if locked and not (queue or self._backend.busy or announced):
                announced = True
                self._bar.say(f"waiting for another process, which is training {locked[0]}")
            if locked or self._backend.busy:
                self._backend.wait(_POLL_SECONDS)
            if not queue:
                queue.extend(locked)
                locked.clear()

    def _try_start(self, task: Task) -> TaskStatus:
        status = TaskStatus.DONE if grid.key(task.grid_point) in self.failures else self._store.acquire(task)
        if status is TaskStatus.ACQUIRED:
            self._show(task)
            with naming(task.grid_point):
                experiment = self._experiments.build(task.grid_point)
                self._backend.start(task, experiment, self._store.begin(task, experiment), self)
        elif status is TaskStatus.DONE:
            self._count_done(task)
        return status

    def _show(self, task: Task) -> None:
        self._bar.label(f"{task} ({self._tasks_done} of {len(self._progress)} done)")

    def _count_done(self, task: Task) -> None:
        self._tasks_done += 1
        self._show(task)
        self.on_progress(task, 1.0)

    def on_progress(self, task: Task, progress: float) -> None:
        self._bar.advance((progress - self._progress[task]) * self._weights[task])
        self._progress[task] = progress

    def on_result(self, task: Task, result: TaskResult) -> None:
        self._store.save(task, result)
        if isinstance(result, Paused):
            self.on_progress(task, result.progress)
            return
        if isinstance(result, Failed):
            self.failures.setdefault(grid.key(task.grid_point), Entry(task.grid_point, None, result.reason))
        self._count_done(task)
