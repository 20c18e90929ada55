"""``sweep`` measures every grid point that is not stored yet, and ``load_sweep`` opens what is."""

from __future__ import annotations

import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from .._utils import limits
from .._utils.arguments import check_positive, resolve_device
from .._utils.atomic import write_atomically
from .._utils.progress import Progress, progress_bar
from ..measuring import check_fits_memory
from ..report.tables import csv_text
from ..results.run import Entry
from . import kept
from .executors import Workers
from .fingerprinting import identify
from .folder import Folder
from .grid import Experiment, Experiments, Setup, key, naming, show
from .processes import LocalWorkers
from .result import Sweep
from .shards import shard_files
from .store import FolderStore, MemoryStore, Store
from .tasks import Failed, Paused, Resume, Task, TaskResult, cut_into_tasks, train

_POLL_SECONDS = 0.5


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
    experiments = Experiments(setup, grid, seed, version, keep_modules=keep_modules, predict_pool=predict_pool)
    save_every = check_positive(save_every, "save_every", or_zero=True)
    folder = None if out is None else Path(out).expanduser().absolute()
    own_device = device if executor is None else None  # where stored weights predict
    resumable = folder is not None or executor is not None
    stop = _StopSignal()
    with ExitStack() as stack:
        place = resolve_device(device) if executor is None else stack.enter_context(closing(Workers(executor, device)))
        cuda = place.cuda if isinstance(place, Workers) else place.type == "cuda"
        if cuda and executor is None:  # so that nothing is tried out on another GPU
            stack.enter_context(torch.cuda.device(place))
        store = MemoryStore() if folder is None else FolderStore(folder, experiments, same_experiment, own_device)
        if resumable:
            stack.enter_context(stop.installed())
        stack.callback(store.close)

        planned, error = _plan(experiments, store, save_every if resumable else None, cuda)
        if executor is not None:  # the largest first, so that no worker is left alone with one at the end
            planned.sort(key=lambda tasks: -tasks[0].cost)
        tasks = [task for of_grid_point in planned for task in of_grid_point]
        store.prepare(tasks)
        with progress_bar("sweep", 1, progress and bool(tasks)) as bar:
            failures = _Dispatcher(tasks, experiments, store, place, stop, bar).run()
        stop.raise_if_received()
        if error is not None:
            raise error
        entries = failures | store.finish(experiments.grid_points.keys() - failures.keys())
        if folder is not None:
            _write_table(folder, executor if tasks else None)

    with_model = partial(kept.with_setup, experiments, own_device) if keep_modules else None
    result = Sweep([entries[point_key] for point_key in experiments.grid_points], with_model, experiments.defaults)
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
    folder = Path(path).expanduser().absolute()
    if not folder.exists():
        raise FileNotFoundError(f"there is no folder {folder}")
    if not (entries := Folder(folder).entries()):
        raise ValueError(f"{folder} is not the folder of a sweep: it has no runs/*.safetensors")
    return Sweep(entries, None if model is None else partial(kept.with_model, model))


def _plan(
    experiments: Experiments, store: Store, save_every: float | None, cuda: bool
) -> tuple[list[list[Task]], Exception | None]:
    """List the tasks of each grid point in turn, up to one that raises, whose error is returned.

    Only a run that cannot fit in memory is refused at once. Without ``save_every``, the learner is not probed.
    """
    planned: list[list[Task]] = []
    for grid_point in experiments.grid_points.values():
        try:
            experiment = experiments.build(grid_point)
        except Exception as error:
            return planned, error
        with naming(grid_point):
            check_fits_memory(experiment.learner, experiment.data, experiment.plan, experiment.predict_pool)
        try:
            with naming(grid_point):
                identity = None if save_every is None else identify(experiment, experiments.version)
                if missing := store.register(experiment, identity):
                    carried_state = None if identity is None else identity.carried_state
                    planned.append(cut_into_tasks(experiment, missing, carried_state, save_every, cuda))
        except Exception as error:
            return planned, error
    return planned, None


def _write_table(folder: Path, executor: Executor | None) -> None:
    """Derive ``results.csv`` from the whole folder, and again if another process added to it meanwhile."""
    path = folder / "results.csv"
    previous = None
    while (listed := shard_files(folder)) != previous:
        previous = listed
        # Workers elsewhere may lack the folder, and each one here holds a whole run in memory.
        in_workers = isinstance(executor, LocalWorkers) and sum(map(os.path.getsize, listed)) < limits.memory() / 32
        map_entries = executor.map if executor is not None and in_workers else map
        content = csv_text(Folder(folder).entries(), map_entries).encode(errors="backslashreplace")
        if not path.exists() or path.read_bytes() != content:
            write_atomically(path, content)


class _Dispatcher:
    """The loop that trains the tasks at ``place``, a device of this process or workers, and stores their results."""

    def __init__(
        self,
        tasks: list[Task],
        experiments: Experiments,
        store: Store,
        place: torch.device | Workers,
        stop: _StopSignal,
        bar: Progress,
    ) -> None:
        self._experiments = experiments
        self._store = store
        self._place = place
        self._workers = place if isinstance(place, Workers) else None
        self._stop = stop
        self._bar = bar
        self._progress = dict.fromkeys(tasks, 0.0)
        self._total_cost = sum(task.cost for task in tasks)
        self._tasks_done = 0
        self._failures: dict[str, Entry] = {}

    def run(self) -> dict[str, Entry]:
        """Return the entry of each grid point that failed, by its key, once all tasks are done."""
        tasks = list(self._progress)
        announced = False
        try:
            while tasks or self._is_busy():
                tasks = [task for task in tasks if not self._try_start(task)]
                if tasks and not (self._is_busy() or announced):
                    announced = True
                    self._bar.say(f"waiting for another process, which is training {tasks[0]}")
                if tasks or self._is_busy():
                    self._wait()
        finally:
            if self._workers is not None and not self._stop.repeated:
                with self._stop.deferring(), suppress(OSError):  # the cluster may have had the same signal
                    for task, result in self._workers.stop():
                        self._record(task, result)
        return self._failures

    def _is_busy(self) -> bool:
        return self._workers is not None and bool(self._workers.running)

    def _try_start(self, task: Task) -> bool:
        """Start a task, unless it is done. Return False if another process is training it."""
        while self._workers is not None and self._workers.is_full():
            self._wait()
        resume = "done" if key(task.grid_point) in self._failures else self._store.claim(task)
        if resume == "done":
            self._count_done(task)
        elif isinstance(resume, Resume):
            self._show(task)
            with naming(task.grid_point):
                experiment = self._experiments.build(task.grid_point)
                if isinstance(self._place, Workers):
                    self._place.start(task, experiment, resume)
                else:
                    self._train_here(task, experiment, resume, self._place)
        return resume != "locked"

    def _train_here(self, task: Task, experiment: Experiment, resume: Resume, device: torch.device) -> None:
        def on_pause(paused: Paused) -> None:
            self._record(task, paused)
            if self._stop.poll():
                self._stop.raise_if_received()

        on_progress = partial(self._advance, task)
        result = train(
            task, experiment, resume, device, is_stopping=self._stop.poll, on_pause=on_pause, on_progress=on_progress
        )
        with self._stop.deferring():  # what is trained is stored first
            self._record(task, result)
        self._stop.raise_if_received()

    def _wait(self) -> None:
        # An exception from a signal's handler would be lost in a finalizer, such as that of a Dask future.
        with self._stop.deferring():
            if self._workers is None or not self._workers.running:
                time.sleep(_POLL_SECONDS)
            else:
                for task, result in self._workers.collect(_POLL_SECONDS):
                    self._record(task, result)
        self._stop.raise_if_received()

    def _record(self, task: Task, result: TaskResult) -> None:
        self._store.save(task, result)
        if isinstance(result, Paused):
            self._advance(task, result.progress)
            return
        if isinstance(result, Failed):
            self._failures.setdefault(key(task.grid_point), Entry(task.grid_point, None, result.reason))
        self._count_done(task)

    def _count_done(self, task: Task) -> None:
        self._tasks_done += 1
        self._show(task)
        self._advance(task, 1.0)

    def _show(self, task: Task) -> None:
        self._bar.label(f"{task} ({self._tasks_done} of {len(self._progress)} tasks done)")

    def _advance(self, task: Task, progress: float) -> None:
        # Small tasks take longer than their operations suggest, so a fifth of the bar is shared out equally.
        weight = 0.8 * task.cost / self._total_cost + 0.2 / len(self._progress)
        self._bar.advance((progress - self._progress[task]) * weight)
        self._progress[task] = progress


class _StopSignal:
    """The handler of SIGTERM and Ctrl-C during a sweep.

    While it defers, the first signal is only recorded, so that work can be saved. A second ends the sweep at once.
    """

    def __init__(self) -> None:
        self.repeated = False
        self._deferred = False
        self._received: int | None = None
        self._previous_handlers: dict[int, Any] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous_handlers[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            for caught, handler in self._previous_handlers.items():
                signal.signal(caught, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.repeated = self._received is not None
        self._received = number
        if self.repeated or not self._deferred:
            self.raise_if_received()

    @contextmanager
    def deferring(self) -> Iterator[None]:
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False

    def poll(self) -> bool:
        """Tell whether a signal has come. A training that asks will ask after every step, so signals can now wait."""
        self._deferred = True
        return self._received is not None

    def raise_if_received(self) -> None:
        """End the sweep through the caller's own handler, or with the usual exit status."""
        if self._received is None:
            return
        if callable(previous := self._previous_handlers[self._received]):
            previous(self._received, None)
        raise SystemExit(128 + self._received)
