"""Cutting what a sweep lacks into tasks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..learners import Workload
from ..measuring import check_fits_memory, run_bytes
from ..plans import rows_each
from .setups import Experiment, Experiments, naming
from .store.protocol import ResultStore
from .tasks import Task


@dataclass
class Backlog:
    """The tasks of each grid point in turn, up to one that raised ``error``; and each one's members, by its key."""

    tasks: list[list[Task]] = field(default_factory=list)
    members: dict[str, int] = field(default_factory=dict)
    error: Exception | None = None


def plan_tasks(experiments: Experiments, store: ResultStore, *, split: bool, cuda: bool, cores: int) -> Backlog:
    """Without ``split``, a grid point is one task. Raises if a grid point's run cannot fit in memory."""
    backlog = Backlog()
    for key, grid_point in experiments.grid_points.items():
        try:
            with naming(grid_point):
                experiment = experiments.build(grid_point)
        except Exception as error:
            backlog.error = error
            break
        with naming(grid_point):
            check_fits_memory(experiment.learner, experiment.data, experiment.plan)
        backlog.members[key] = experiment.plan.members
        try:
            with naming(grid_point):
                missing = store.register(experiment)
                if missing:
                    workload = _workload(experiment, cuda) if split else Workload(experiment.plan.members, 1.0)
                    backlog.tasks.append(list(_tasks(experiment, missing, workload, cores)))
        except Exception as error:
            backlog.error = error
            break
    return backlog


def _workload(experiment: Experiment, cuda: bool) -> Workload:
    data = experiment.data
    experiment.plan._draw(data, experiment.seed, range(1))  # a size above the pool is refused here
    with experiment.untouched():  # later grid points have no fingerprint yet
        return experiment.learner._workload(data, rows_each(experiment.plan, data), cuda)


def _tasks(experiment: Experiment, missing: list[range], workload: Workload, cores: int) -> Iterator[Task]:
    """Cut at the multiples of ``workload.together``, so that a resumed sweep makes the shards of an unbroken one."""
    total = experiment.plan.members
    bytes_each = run_bytes(experiment.learner, experiment.data, experiment.plan) / total
    size = workload.together
    if workload.one_to_a_core:
        size = math.ceil(size / cores) * cores
    for gap in missing:
        for start in range(gap.start - gap.start % size, gap.stop, size):
            members = range(max(start, gap.start), min(start + size, gap.stop))
            yield Task(experiment.grid_point, members, total, len(members) * workload.cost, len(members) * bytes_each)
