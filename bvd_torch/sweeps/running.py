"""``sweep``: measure every grid point that is not stored yet."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._utils import limits
from .._utils.arguments import check_positive, resolve_device
from .._utils.atomic import write_atomically
from .._utils.progress import progress_bar
from ..report.tables import csv_text
from . import kept
from .backends.executor import ExecutorBackend
from .backends.local import LocalBackend
from .dispatch import Dispatcher
from .fingerprinting import Identities
from .folder import read_entries
from .grid import show
from .planning import plan_tasks
from .processes import LocalWorkers
from .result import Sweep
from .setups import Experiments, Setup
from .shards import shard_files
from .stopping import StopSignal
from .store.on_disk import FolderStore
from .store.protocol import MemoryStore, ResultStore
from .tasks import Backend


def sweep(
    setup: Setup,
    grid: Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]],
    *,
    out: str | os.PathLike[str] | None = None,
    seed: int | str = 0,
    device: str | torch.device | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    keep_modules: bool = False,
    predict_pool: bool = False,
    version: Any = None,
    save_every: float = 180.0,
    same_experiment: bool = False,
) -> Sweep:
    """Measure ``setup(**point)``, which returns ``(learner, data)`` or ``(learner, data, plan)``, at each grid point.

    A grid point at which a member diverges, or a ``Custom`` ``fit`` raises, is reported in a warning and in
    ``Sweep.failed``, and the sweep goes on. Any other error ends it, once the grid points before it are done.

    Args:
        grid: the values of each axis, for all their combinations; or a list of settings, each of which may leave out
            the names that ``setup`` has a default for.
        out: a folder to store the results in, which several processes may share. Running again trains only what is
            missing or damaged, and refuses a folder made with other data, plan, seed or learner. To compare the
            learner, a small member is trained for three steps, so the user's functions are called a few more times.
        seed: a number, or the name of the axis that holds it.
        executor: where to train. ``setup`` runs here, and ``device`` is looked for there.
        keep_modules: keep the trained weights. A stored sweep of a ``Net`` then takes further ``eval_sets`` without
            training.
        predict_pool: as for ``measure``.
        version: change it to declare a change that the comparison cannot see.
        save_every: the seconds after which a ``Net`` in training saves its state, as it does on SIGTERM and Ctrl-C.
        same_experiment: declare that what the comparison finds cannot change the results. They are kept, and the
            folder remembers it.
    """
    experiments = Experiments(setup, grid, seed, keep_modules=keep_modules, predict_pool=predict_pool)
    identities = Identities(experiments, version)
    save_every = check_positive(save_every, "save_every", or_zero=True)
    folder = None if out is None else Path(out).expanduser().absolute()
    own_device = device if executor is None else None
    stop = StopSignal()
    with ExitStack() as stack:
        backend: Backend
        if executor is None:
            local_device = resolve_device(device)
            backend = LocalBackend(local_device, None if folder is None else save_every, stop)
            if local_device.type == "cuda":  # so that nothing is tried out on another GPU
                stack.enter_context(torch.cuda.device(local_device))
        else:
            backend = ExecutorBackend(executor, device, save_every, stop)
            stack.callback(backend.close)  # also if the sweep ends before any task
        store: ResultStore = MemoryStore()
        if folder is not None:
            store = FolderStore(folder, identities, same_experiment, own_device)
        split = folder is not None or executor is not None
        if split:
            stack.enter_context(stop.installed())
        stack.callback(store.close)

        backlog = plan_tasks(identities, store, split=split, cuda=backend.cuda)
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
        entries = store.finish([key for key in experiments.grid_points if key not in dispatcher.failures])
        entries |= dispatcher.failures
        if folder is not None:
            _write_table(folder, executor if tasks else None)

    in_order = [entries[key] for key in experiments.grid_points]
    with_model = partial(kept.with_setup, experiments, own_device) if keep_modules else None
    result = Sweep(in_order, with_model, experiments.defaults)
    for grid_point, reason in result.failed:
        warnings.warn(f"{show(grid_point)} failed: {reason}", stacklevel=2)
    return result


def load_sweep(path: str | os.PathLike[str], *, model: Callable[..., nn.Module] | None = None) -> Sweep:
    """Open every grid point and member that a sweep has stored in its folder, finished or still running.

    ``model`` builds a module for the weights of ``keep_modules=True``. It is given those of a grid point's values that
    it names, as ``lambda width: MyNet(width)`` does.
    """
    if isinstance(model, nn.Module) or not (model is None or callable(model)):
        raise ValueError(f"model must be a function that returns a new module, not a {type(model).__name__}")
    place = Path(path).expanduser().absolute()
    if not place.exists():
        raise FileNotFoundError(f"there is no folder {place}")
    entries = read_entries(place)
    if not entries:
        raise ValueError(f"{place} is not the folder of a sweep: it has no runs/*.safetensors")
    return Sweep(entries, None if model is None else partial(kept.with_model, model))


def _write_table(folder: Path, executor: Executor | None) -> None:
    """Derive ``results.csv`` from the whole folder, and again if another process added to it meanwhile."""
    path = folder / "results.csv"
    previous = None
    while (listed := shard_files(folder)) != previous:
        previous = listed
        # Workers elsewhere may lack the folder, and each one here holds a whole run in memory.
        in_workers = isinstance(executor, LocalWorkers) and sum(map(os.path.getsize, listed)) < limits.memory() / 32
        map_entries = executor.map if executor is not None and in_workers else map
        content = csv_text(read_entries(folder), map_entries).encode(errors="backslashreplace")
        if not path.exists() or path.read_bytes() != content:
            write_atomically(path, content)
