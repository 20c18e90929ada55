"""Cutting what a sweep lacks into tasks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..measuring import check_fits_memory, run_bytes
from ..plans import rows_each
from . import grid
from .grid import Point
from .setups import Setups, at


@dataclass(frozen=True, eq=False)
class Task:
    """Some members of one grid point. ``cost`` is about their operations, and ``size`` their stored bytes."""

    label: Point
    members: range
    planned: int
    cost: float
    size: float

    def __str__(self) -> str:
        part = f", members {self.members.start} to {self.members.stop - 1}" * (len(self.members) < self.planned)
        return grid.show(self.label) + part


@dataclass
class Survey:
    """The tasks of each point in turn, up to a point that raised ``error``; and each point's members."""

    tasks: list[list[Task]] = field(default_factory=list)
    members: dict[str, int] = field(default_factory=dict)
    error: Exception | None = None


def survey(setups: Setups, missing: Callable[[Point, int], list[range]], cuda: bool | None) -> Survey:
    """With ``cuda`` None, a point's members are not cut up. Raises if a point's run cannot fit in memory."""
    found = Survey()
    for key, point in setups.points.items():
        label = grid.stored_point(point)
        try:
            with at(label):
                built = setups.build(label)
        except Exception as error:
            found.error = error
            break
        learner, data, plan = built.learner, built.data, built.plan
        with at(label):
            check_fits_memory(learner, data, plan)
        found.members[key], together, cost = plan.members, plan.members, 1.0
        if not (ranges := missing(label, plan.members)):
            continue
        try:
            with at(label):
                if cuda is not None:
                    plan._draw(data, built.seed, range(1))  # a size above the pool is refused here
                    workload = learner._workload(data, rows_each(plan, data), cuda)
                    together, cost = workload.together, workload.cost
        except Exception as error:
            found.error = error
            break
        size = run_bytes(learner, data, plan) / plan.members
        parts = (part for members in ranges for part in _cut(members, together))
        found.tasks.append([Task(label, part, plan.members, len(part) * cost, len(part) * size) for part in parts])
    return found


def _cut(members: range, together: int) -> Iterator[range]:
    """At the multiples of ``together``, so that a resumed sweep makes the pieces of one that was never stopped."""
    for start in range(members.start - members.start % together, members.stop, together):
        yield range(max(start, members.start), min(start + together, members.stop))
