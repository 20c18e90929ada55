"""A sweep's units of work: cutting a grid point into tasks, and training one in the present process."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from ..identity import is_library_file
from ..learners import FitContext, MemberError, Workload
from ..measuring import DivergenceError, measure_members, run_bytes
from ..plans import rows_each
from ..results.run import Run
from ..training import Saver, Snapshot
from .fingerprinting import explain_carried_state, refusing_carried_state
from .grid import Experiment, GridPoint, show


@dataclass(frozen=True, eq=False)
class Task:
    """The training of some members of one grid point."""

    grid_point: GridPoint
    members: range
    total_members: int
    levels: tuple[int, ...]  # of a crossed plan, by which ``members`` are numbered
    cost: float  # about its operations
    stored_bytes: float
    save_every: float | None  # None if its training may not be paused, and resumed in another process
    checks_state: bool  # whether to make sure that its training does not act on the other tasks' members

    def __str__(self) -> str:
        if len(self.members) == self.total_members:
            return show(self.grid_point)
        return f"{show(self.grid_point)}, members {self.members.start} to {self.members.stop - 1}"


@dataclass(frozen=True)
class Resume:
    """What a task resumes from: its saved state, and the engine that trained its grid point's other members."""

    state: Snapshot | None = None
    engine: str | None = None


@dataclass(frozen=True)
class Failed:
    """A member's failure, which costs its grid point and no other."""

    reason: str
    stored_reason: str  # without the text of the user's exception, which may hold any value


@dataclass(frozen=True)
class Paused:
    """The state of a training, after the share ``progress`` of its task."""

    state: Snapshot
    progress: float


TaskResult = Run | Failed | Paused


def cut_into_tasks(
    experiment: Experiment, missing: list[range], carried_state: str | None, save_every: float | None, cuda: bool
) -> list[Task]:
    """Cut the missing members into tasks. Without ``save_every``, or with ``carried_state``, they stay together."""
    learner, data, plan = experiment.learner, experiment.data, experiment.plan
    if carried_state is not None:  # it would start anew in each process
        if missing != [range(plan.members)]:
            message = explain_carried_state(carried_state, "new members could repeat the stored ones")
            raise ValueError(f"{message}, and use another folder")
        message = explain_carried_state(carried_state, "a grid point trains in one piece, and cannot be extended")
        warnings.warn(message, stacklevel=4)
        save_every = None
    workload = Workload(plan.members, 1.0)
    if save_every is not None:
        plan._draw(data, experiment.seed, range(1))  # a size above the pool is refused here
        with experiment.untouched():  # later grid points have no fingerprint yet
            workload = learner._workload(data, rows_each(plan, data), cuda)
    # Cuts lie at the multiples of the size, so that a resumed sweep makes the shards of an unbroken one.
    size = workload.together
    blocks = [
        range(max(start, gap.start), min(start + size, gap.stop))
        for gap in missing
        for start in range(gap.start - gap.start % size, gap.stop, size)
    ]
    bytes_each = run_bytes(learner, data, plan, experiment.predict_pool) / plan.members
    return [
        Task(
            grid_point=experiment.grid_point,
            members=members,
            total_members=plan.members,
            levels=experiment.levels,
            cost=len(members) * workload.cost,
            stored_bytes=len(members) * bytes_each,
            save_every=save_every,
            checks_state=members == blocks[0] and len(members) < plan.members,
        )
        for members in blocks
    ]


def train(
    task: Task,
    experiment: Experiment,
    resume: Resume,
    device: torch.device,
    *,
    is_stopping: Callable[[], bool],
    on_pause: Callable[[Paused], None],
    on_progress: Callable[[float], None] = lambda progress: None,
) -> Run | Failed:
    """Train a task. ``on_pause`` gets each state that is due to be saved, and may end the training by raising."""
    progress = 0.0

    def advance(share: float) -> None:
        nonlocal progress
        progress += share
        on_progress(progress)

    saver = None
    if task.save_every is not None:
        saver = Saver(resume.state, task.save_every, is_stopping, lambda state: on_pause(Paused(state, progress)))
    context = FitContext(
        device=device,
        advance=advance,
        earlier_engine=resume.engine,
        saver=saver,
        total_members=task.total_members,
        keep_modules=experiment.keep_modules,
    )
    setup = experiment.learner, experiment.data, experiment.plan
    try:
        with refusing_carried_state(experiment) if task.checks_state else nullcontext():
            return measure_members(*setup, task.members, experiment.seed, context, experiment.predict_pool)
    except DivergenceError as error:
        return Failed(reason=str(error), stored_reason=str(error))
    except MemberError as error:
        return Failed(reason=f"{error}{_where(error.__cause__)}", stored_reason=": ".join(str(error).split(": ")[:2]))


def _where(error: BaseException | None) -> str:
    """Name the last line of the user's own code in a traceback, as a warning shows none."""
    frames = traceback.extract_tb(None if error is None else error.__traceback__)
    own = [frame for frame in frames if not is_library_file(frame.filename)]
    return f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
