"""Cutting what a sweep lacks into tasks."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..learners import Workload
from ..measuring import check_fits_memory, run_bytes
from ..plans import rows_each
from .fingerprinting import Identities, describe_carried_state
from .setups import Experiment, naming
from .store.protocol import ResultStore
from .tasks import Task


@dataclass
class Backlog:
    """The tasks of each grid point in turn, up to one that raised ``error``."""

    tasks: list[list[Task]] = field(default_factory=list)
    error: Exception | None = None


def plan_tasks(identities: Identities, store: ResultStore, *, split: bool, cuda: bool) -> Backlog:
    """List the tasks, one for each grid point unless ``split``. Raises if a run cannot fit in memory."""
    backlog = Backlog()
    for grid_point in identities.experiments.grid_points.values():
        try:
            with naming(grid_point):
                experiment = identities.experiments.build(grid_point)
        except Exception as error:
            backlog.error = error
            break
        with naming(grid_point):
            check_fits_memory(experiment.learner, experiment.data, experiment.plan, experiment.predict_pool)
        try:
            with naming(grid_point):
                carried_state = identities.register(experiment) if split else None
                if missing := store.register(experiment):
                    if carried_state is not None:
                        _check_unbroken(experiment, missing, carried_state)
                    divisible = split and carried_state is None
                    workload = _workload(experiment, cuda) if divisible else Workload(experiment.plan.members, 1.0)
                    backlog.tasks.append(list(_tasks(experiment, missing, workload, divisible)))
        except Exception as error:
            backlog.error = error
            break
    return backlog


def _check_unbroken(experiment: Experiment, missing: list[range], carried_state: str) -> None:
    """Refuse to extend a learner whose state passes between members, as it would start anew in this process."""
    cause, advice = describe_carried_state(carried_state)
    if missing != [range(experiment.plan.members)]:
        raise ValueError(f"{cause}. So new members could repeat the stored ones. {advice}, and use another folder")
    warnings.warn(f"{cause}. So a grid point trains in one piece, and cannot be extended. {advice}", stacklevel=4)


def _workload(experiment: Experiment, cuda: bool) -> Workload:
    data = experiment.data
    experiment.plan._draw(data, experiment.seed, range(1))  # a size above the pool is refused here
    with experiment.untouched():  # later grid points have no fingerprint yet
        return experiment.learner._workload(data, rows_each(experiment.plan, data), cuda)


def _tasks(experiment: Experiment, missing: list[range], workload: Workload, divisible: bool) -> Iterator[Task]:
    """Cut at the multiples of ``workload.together``, so that a resumed sweep makes the shards of an unbroken one."""
    total = experiment.plan.members
    bytes_each = run_bytes(experiment.learner, experiment.data, experiment.plan, experiment.predict_pool) / total
    size = workload.together
    for gap in missing:
        for start in range(gap.start - gap.start % size, gap.stop, size):
            members = range(max(start, gap.start), min(start + size, gap.stop))
            yield Task(
                grid_point=experiment.grid_point,
                members=members,
                total_members=total,
                cost=len(members) * workload.cost,
                stored_bytes=len(members) * bytes_each,
                levels=experiment.levels,
                divisible=divisible,
                checks_state=members.start == missing[0].start and len(members) < total,
            )
