"""``sweep``: measure every point of a grid that is not stored yet."""

from __future__ import annotations

import os
import warnings
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from .._utils.arguments import check_positive, resolve_device
from .._utils.atomic import write_atomically
from .._utils.progress import Progress, progress_bar
from ..report.tables import csv_text
from ..results.entry import Entry
from ..results.run import Run
from ..training import Snapshot
from . import grid as grids
from .backends.executor import OnExecutor
from .backends.local import Backend, ThisProcess
from .planning import Task, survey
from .result import Sweep
from .setups import Setup, Setups, at
from .stopping import Stop
from .store.folder import read_entries
from .store.shards import shard_files
from .store.stores import InFolder, InMemory, ResultStore


def sweep(
    setup: Setup,
    grid: Mapping[str, Iterable[Any]],
    *,
    out: str | os.PathLike[str] | None = None,
    seed: int | str = 0,
    device: str | torch.device | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    version: Any = None,
    save_every: float = 180.0,
) -> Sweep:
    """Measure ``setup(**point)``, which returns ``(learner, data, plan)``, at every combination in ``grid``.

    With ``out``, predictions are stored a block of members at a time, and a ``Net`` in training saves its state every
    ``save_every`` seconds, on SIGTERM and on Ctrl-C. Running again trains only what is missing or damaged, and refuses
    a folder made with other data, plan, seed or learner. Change ``version`` to declare a change that the comparison
    cannot see. Several processes may share a folder.

    ``seed`` is a number, or the name of the axis that holds it. With ``executor``, ``setup`` runs here and the
    training there, where ``device`` is then looked for.

    A point at which a member diverges is reported in a warning and in ``Sweep.failed``, and the sweep
    goes on. Any other error ends it, once the points before it are done.
    """
    setups, stop = Setups(setup, grids.read_grid(grid), seed, version), Stop()
    save_every = check_positive(save_every, "save_every", or_zero=True)
    found_device = resolve_device(device) if executor is None else torch.device("cpu")
    ledger: ResultStore = InMemory() if out is None else InFolder(Path(out).expanduser().absolute(), setups)
    with ExitStack() as stack:
        stack.callback(ledger.close)
        pool: Backend = ThisProcess(found_device, None if out is None else save_every, stop)
        if executor is not None:
            pool = OnExecutor(executor, device, save_every)
        if out is not None:
            stack.enter_context(stop.listening())
        work = survey(setups, ledger.missing, None if out is None and executor is None else pool.cuda)
        if executor is not None:  # the largest first, so that no worker is left alone with one at the end
            work.tasks.sort(key=lambda tasks: -tasks[0].cost)
        tasks = [task for of_point in work.tasks for task in of_point]
        if tasks:
            ledger.check_room(sum(task.size for task in tasks))
        with progress_bar("sweep", 1, progress and bool(tasks)) as bar:
            driver = _Driver(setups, ledger, pool, bar, tasks)
            try:
                driver.run()
            finally:
                stop.patient = True
                pool.close()
                stop.patient = False
        stop.obey()
        if work.error is not None:
            raise work.error
        labels = {key: grids.stored_point(point) for key, point in setups.points.items()}
        entries = [driver.failures.get(key) or ledger.entry(label, work.members[key]) for key, label in labels.items()]
        if out is not None:
            _write_table(Path(out).expanduser().absolute())
    result = Sweep(entries)
    for point, reason in result.failed:
        warnings.warn(f"{grids.show(point)} failed: {reason}", stacklevel=2)
    return result


def _write_table(folder: Path) -> None:
    """Derive ``results.csv`` from the whole folder, and again if another process added to it meanwhile."""
    path = folder / "results.csv"
    listed = None
    while listed != (listed := shard_files(folder)):
        content = csv_text(read_entries(folder)).encode()
        if not path.exists() or path.read_bytes() != content:
            write_atomically(path, content)


class _Driver:
    """Hands tasks to the pool and their results to the ledger."""

    def __init__(
        self, setups: Setups, ledger: ResultStore, pool: Backend, bar: Progress, tasks: Sequence[Task]
    ) -> None:
        self._setups, self._ledger, self._pool, self._bar = setups, ledger, pool, bar
        self._shares, self._ended = dict.fromkeys(tasks, 0.0), 0
        # Small tasks take longer than their operations suggest, so each also counts as a part of the mean.
        mean = sum(task.cost for task in tasks) / max(1, len(tasks))
        self._weights = {task: (task.cost / mean + 0.25) / (1.25 * len(tasks)) for task in tasks}
        self.failures: dict[str, Entry] = {}

    def run(self) -> None:
        queue, theirs, told = deque(self._shares), list[Task](), False
        while queue or self._pool.busy:
            while queue and self._pool.has_room():
                if not self._start(task := queue.popleft()):
                    theirs.append(task)
            if theirs and not (queue or self._pool.busy or told):
                told = True
                self._bar.say(f"waiting for another process, which is training {theirs[0]}")
            if theirs or self._pool.busy:
                self._pool.wait(0.5)
            if not queue:
                queue, theirs = deque(theirs), []

    def _start(self, task: Task) -> bool:
        """False if another process is training it."""
        claim = "done" if grids.key(task.label) in self.failures else self._ledger.claim(task)
        if claim == "ours":
            self._bar.label(f"{task} ({self._ended} of {len(self._shares)} done)")
            with at(task.label):
                state, engine = self._ledger.start_from(task)
                self._pool.start(task, self._setups.build(task.label), state, engine, self)
        elif claim == "done":
            self._count(task)
        return claim != "theirs"

    def _count(self, task: Task) -> None:
        self._ended += 1
        self._bar.label(f"{task} ({self._ended} of {len(self._shares)} done)")
        self.reached(task, 1.0)

    def reached(self, task: Task, share: float) -> None:
        self._bar.advance((share - self._shares[task]) * self._weights[task])
        self._shares[task] = share

    def paused(self, task: Task, state: Snapshot) -> None:
        self._ledger.pause(task, state)

    def ended(self, task: Task, result: Run | str) -> None:
        self._ledger.keep(task, result)
        if isinstance(result, str):
            self.failures.setdefault(grids.key(task.label), Entry(task.label, None, result))
        self._count(task)
