"""``sweep``: measure every grid point that is not stored yet."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from .._utils.arguments import check_positive, resolve_device
from .._utils.atomic import write_atomically
from .._utils.progress import progress_bar
from ..report.tables import csv_text
from .backends.executor import ExecutorBackend
from .backends.local import LocalBackend
from .backends.protocol import Backend
from .dispatch import Dispatcher
from .grid import read_grid, show
from .identity import Identities
from .planning import plan_tasks
from .result import Sweep
from .setups import Experiments, Setup
from .stopping import StopSignal
from .store.folder import read_entries
from .store.in_memory import MemoryStore
from .store.on_disk import FolderStore
from .store.protocol import ResultStore
from .store.shards import shard_files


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
    same_experiment: bool = False,
) -> Sweep:
    """Measure ``setup(**point)``, which returns ``(learner, data, plan)``, at every combination in ``grid``.

    With ``out``, predictions are stored a block of members at a time, and a ``Net`` in training saves its state every
    ``save_every`` seconds, on SIGTERM and on Ctrl-C. Running again trains only what is missing or damaged, and refuses
    a folder made with other data, plan, seed or learner. Change ``version`` to declare a change that the comparison
    cannot see. ``same_experiment=True`` declares the opposite, that what it finds cannot change the results: they
    are kept, and the folder remembers it. Several processes may share a folder.

    ``seed`` is a number, or the name of the axis that holds it. With ``executor``, ``setup`` runs here and the
    training there, where ``device`` is then looked for.

    A grid point at which a member diverges, or a ``Custom`` ``fit`` raises, is reported in a warning and in
    ``Sweep.failed``, and the sweep goes on. Any other error ends it, once the grid points before it are done.
    """
    experiments = Experiments(setup, read_grid(grid), seed)
    save_every = check_positive(save_every, "save_every", or_zero=True)
    folder = None if out is None else Path(out).expanduser().absolute()
    stop = StopSignal()
    with ExitStack() as stack:
        backend: Backend
        if executor is None:
            local_device = resolve_device(device)
            backend = LocalBackend(local_device, None if folder is None else save_every, stop)
            if local_device.type == "cuda":  # so that nothing is tried out on another GPU
                stack.enter_context(torch.cuda.device(local_device))
        else:
            backend = ExecutorBackend(executor, device, save_every)
        store: ResultStore = MemoryStore()
        if folder is not None:
            store = FolderStore(folder, Identities(experiments, version), same_experiment)
            stack.enter_context(stop.installed())
        stack.callback(store.close)

        split = folder is not None or executor is not None
        cores = torch.get_num_threads() if executor is None else 1
        backlog = plan_tasks(experiments, store, split=split, cuda=backend.cuda, cores=cores)
        if executor is not None:  # the largest first, so that no worker is left alone with one at the end
            backlog.tasks.sort(key=lambda tasks: -tasks[0].cost)
        tasks = [task for of_grid_point in backlog.tasks for task in of_grid_point]
        store.prepare(tasks)
        with progress_bar("sweep", 1, progress and bool(tasks)) as bar:
            dispatcher = Dispatcher(experiments, store, backend, bar, tasks)
            try:
                dispatcher.run()
            finally:
                with stop.deferring():
                    backend.close()
        stop.raise_if_received()
        if backlog.error is not None:
            raise backlog.error
        whole = {key: members for key, members in backlog.members.items() if key not in dispatcher.failures}
        entries = store.finish(whole) | dispatcher.failures
        if folder is not None:
            _write_table(folder)

    result = Sweep([entries[key] for key in experiments.grid_points])
    for grid_point, reason in result.failed:
        warnings.warn(f"{show(grid_point)} failed: {reason}", stacklevel=2)
    return result


def load_sweep(path: str | os.PathLike[str]) -> Sweep:
    """Every grid point and member stored in the folder of a sweep, finished or still running."""
    place = Path(path).expanduser().absolute()
    if not place.exists():
        raise FileNotFoundError(f"there is no folder {place}")
    entries = read_entries(place)
    if not entries:
        raise ValueError(f"{place} is not the folder of a sweep: it has no runs/*.safetensors")
    return Sweep(entries)


def _write_table(folder: Path) -> None:
    """Derive ``results.csv`` from the whole folder, and again if another process added to it meanwhile."""
    path = folder / "results.csv"
    listed = None
    while listed != (listed := shard_files(folder)):
        content = csv_text(read_entries(folder)).encode(errors="backslashreplace")
        if not path.exists() or path.read_bytes() != content:
            write_atomically(path, content)
