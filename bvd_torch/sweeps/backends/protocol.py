"""What a sweep needs of whatever trains its tasks."""

from __future__ import annotations

from typing import Protocol

from ..setups import Experiment
from ..tasks import Resume, Task, TaskResult


class Listener(Protocol):
    def on_progress(self, task: Task, progress: float) -> None:
        """The share ``progress`` of the task is done."""

    def on_result(self, task: Task, result: TaskResult) -> None:
        """After ``Paused``, the backend continues the task by itself."""


class Backend(Protocol):
    cuda: bool

    @property
    def busy(self) -> bool: ...

    def has_room(self) -> bool: ...

    def start(self, task: Task, experiment: Experiment, resume: Resume, listener: Listener) -> None: ...

    def wait(self, seconds: float) -> None:
        """Until a task reports, or for ``seconds``."""

    def close(self) -> None: ...
