"""Training a task in this process, which every backend does in the end."""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from ...identity import is_library_file
from ...learners import FitContext, MemberError
from ...measuring import DivergenceError, measure_members
from ...training import Snapshot
from ..fingerprinting import refusing_carried_state
from ..setups import Experiment
from ..stopping import StopSignal
from ..tasks import Failed, Finished, Listener, Paused, Resume, Task


@dataclass
class SaveTimer:
    """A ``Saver`` that is due every ``seconds`` of training, and when ``is_stopping`` says so."""

    state: Snapshot | None
    seconds: float
    is_stopping: Callable[[], bool]
    on_save: Callable[[Snapshot], None]
    on_first_step: Callable[[], None] = field(default=lambda: None)
    _deadline: float | None = field(default=None, init=False)

    @property
    def stopping(self) -> bool:
        return self.is_stopping()

    def due(self) -> bool:
        if self._deadline is None:
            self._deadline = time.monotonic() + self.seconds
            self.on_first_step()
        return time.monotonic() >= self._deadline or self.stopping

    def save(self, state: Snapshot) -> None:
        self.on_save(state)
        self._deadline = time.monotonic() + self.seconds


def train(
    experiment: Experiment,
    task: Task,
    device: torch.device,
    advance: Callable[[float], object],
    earlier_engine: str | None,
    saver: SaveTimer | None,
) -> Finished | Failed:
    plan = experiment.plan
    context = FitContext(
        device=device,
        advance=advance,
        earlier_engine=earlier_engine,
        saver=saver,
        total_members=plan.members,
        keep_modules=experiment.keep_modules,
    )
    setup = experiment.learner, experiment.data, plan
    try:
        with refusing_carried_state(experiment) if task.checks_state else nullcontext():
            return Finished(measure_members(*setup, task.members, experiment.seed, context, experiment.predict_pool))
    except DivergenceError as error:
        return Failed(reason=str(error), stored_reason=str(error))
    except MemberError as error:
        return Failed(reason=f"{error}{_where(error.__cause__)}", stored_reason=": ".join(str(error).split(": ")[:2]))


def _where(error: BaseException | None) -> str:
    """Name the last line of the user's own code in a traceback, as a warning shows none."""
    frames = traceback.extract_tb(None if error is None else error.__traceback__)
    own = [frame for frame in frames if not is_library_file(frame.filename)]
    return f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""


class LocalBackend:
    """Trains a task within ``start``. With ``save_every`` None, no state is saved."""

    busy = False

    def __init__(self, device: torch.device, save_every: float | None, stop: StopSignal) -> None:
        self._device = device
        self._save_every = save_every
        self._stop = stop
        self.cuda = device.type == "cuda"

    def has_room(self) -> bool:
        return True

    def start(self, task: Task, experiment: Experiment, resume: Resume, listener: Listener) -> None:
        stop = self._stop
        progress = 0.0

        def advance(share: float) -> None:
            nonlocal progress
            progress += share
            listener.on_progress(task, progress)

        def save(state: Snapshot) -> None:
            listener.on_result(task, Paused(state, progress))
            stop.raise_if_received()

        def defer_signals() -> None:
            stop.deferred = True

        saver = None
        if self._save_every is not None and task.divisible:
            saver = SaveTimer(resume.state, self._save_every, lambda: stop.received is not None, save, defer_signals)
        result = train(experiment, task, self._device, advance, resume.engine, saver)
        with stop.deferring():  # what is trained is stored first
            listener.on_result(task, result)
        stop.raise_if_received()

    def wait(self, seconds: float) -> None:
        time.sleep(seconds)
        self._stop.raise_if_received()

    def close(self) -> None:
        """Do nothing, as nothing is left running."""
