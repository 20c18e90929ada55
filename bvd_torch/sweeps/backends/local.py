"""What a sweep needs of whatever trains its tasks, and the pool that is this process."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Protocol

import torch

from ...learners import FitContext
from ...measuring import DivergenceError, measure_members
from ...results.run import Run
from ...training import Snapshot
from ..planning import Task
from ..setups import Built
from ..stopping import Stop


class Listener(Protocol):
    def reached(self, task: Task, share: float) -> None:
        """``share`` of the task is done."""

    def paused(self, task: Task, state: Snapshot) -> None: ...

    def ended(self, task: Task, result: Run | str) -> None:
        """With a run, or with why its members diverged."""


class Backend(Protocol):
    cuda: bool

    @property
    def busy(self) -> bool: ...

    def has_room(self) -> bool: ...

    def start(
        self, task: Task, built: Built, state: Snapshot | None, engine: str | None, listener: Listener
    ) -> None: ...

    def wait(self, seconds: float) -> None:
        """Until a task reports, or for ``seconds``."""

    def close(self) -> None: ...


class SaveTimer:
    """A ``Saver`` that is due every ``seconds`` of training, and when ``stopping`` says so."""

    def __init__(
        self,
        state: Snapshot | None,
        seconds: float,
        stopping: Callable[[], bool],
        save: Callable[[Snapshot], None],
        started: Callable[[], None] = lambda: None,
    ) -> None:
        self.state, self._seconds, self._stopping, self._save, self._started = state, seconds, stopping, save, started
        self._deadline: float | None = None

    @property
    def stopping(self) -> bool:
        return self._stopping()

    def due(self) -> bool:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._seconds
            self._started()
        return time.monotonic() >= self._deadline or self._stopping()

    def save(self, state: Snapshot) -> None:
        self._save(state)
        self._deadline = time.monotonic() + self._seconds


def train(built: Built, members: range, context: FitContext) -> Run | str:
    try:
        return measure_members(built.learner, built.data, built.plan, members, built.seed, context)
    except DivergenceError as error:
        return str(error)


class ThisProcess:
    """Trains a task within ``start``. With ``save_every`` None, no state is saved."""

    busy = False

    def __init__(self, device: torch.device, save_every: float | None, stop: Stop) -> None:
        self._device, self._save_every, self._stop, self.cuda = device, save_every, stop, device.type == "cuda"

    def has_room(self) -> bool:
        return True

    def start(self, task: Task, built: Built, state: Snapshot | None, engine: str | None, listener: Listener) -> None:
        stop, done, saver = self._stop, 0.0, None

        def advance(share: float) -> None:
            nonlocal done
            listener.reached(task, done := done + share)

        def save(now: Snapshot) -> None:
            listener.paused(task, now)
            stop.obey()

        def started() -> None:
            stop.patient = True

        if self._save_every is not None:
            saver = SaveTimer(state, self._save_every, lambda: stop.number is not None, save, started)
        context = FitContext(
            device=self._device, advance=advance, earlier_engine=engine, saver=saver, total_members=task.planned
        )
        result = train(built, task.members, context)
        stop.patient = True  # what is trained is stored first
        listener.ended(task, result)
        stop.patient = False
        stop.obey()

    def wait(self, seconds: float) -> None:
        time.sleep(seconds)

    def close(self) -> None:
        """Nothing is left running."""
