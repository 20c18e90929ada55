"""Training tasks on any ``concurrent.futures.Executor``: first the sweep's side, and then the workers'.

A task trains for a few minutes and then returns its state, to be stored and sent out again. So workers need no
disk, and one that dies loses only those minutes.
"""

from __future__ import annotations

import _thread
import functools
import io
import multiprocessing
import os
import pickle
import signal
import threading
import time
import uuid
import warnings
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from .._utils.arguments import resolve_device
from .._utils.processes import exit_with_parent
from ..data import Data
from ..data.lazy import LazyRows
from ..identity import is_user_code, value_digest
from ..results.run import Run
from ..results.weights import StoredModules
from . import processes
from .grid import Experiment, naming
from .tasks import Paused, Resume, Task, TaskResult, train

# How long running tasks get to return their state when the sweep is stopped. Slurm kills after 30 s by default.
GRACE_SECONDS = 20.0

_DATA_FIELDS = ("x", "y", "x_eval", "y_eval")
_STOP = "stop"


@dataclass(frozen=True)
class _Sender:
    """The sweep that sends the work, as a worker knows it.

    ``signals`` is a temporary folder, which reaches the workers on the sweep's machine: a file ``_STOP`` in it asks
    them to return their state, and once it is gone their work is of no more use.
    """

    process: int
    signals: str
    device: str | None


@dataclass(frozen=True)
class _Request:
    """A task as it is sent. ``experiment`` is pickled without its data, which workers keep under ``data_key``."""

    sender: _Sender
    task: Task
    experiment: bytes
    data_key: str
    resume: Resume


class Workers:
    """An executor's workers. They get only as many tasks as they can run, so that those start in the order given."""

    def __init__(self, executor: Any, device: object) -> None:
        if not callable(getattr(executor, "submit", None)) or hasattr(executor, "get_executor"):
            raise ValueError(
                "executor must be a concurrent.futures.Executor, such as a Dask client's get_executor(), not "
                f"{type(executor).__name__}"
            )
        self._executor = executor
        self._count: int = getattr(executor, "_max_workers", os.cpu_count() or 1)
        # Dask's executor has no public way to its client.
        self._dask: Any = vars(executor)["_client"] if type(executor).__module__.startswith("distributed.") else None
        self._name = f"bvd-{uuid.uuid4().hex}"
        self._signals = TemporaryDirectory(prefix="bvd-")
        self._sender = _Sender(os.getpid(), self._signals.name, None if device is None else str(device))
        self._stopping = False
        self._data: dict[str, bytes | None] = {}  # by key; None once Dask's scheduler holds it
        self._experiment: Experiment | None = None  # the latest, which ``start`` has packed
        self._packed = b""
        self._data_key = ""
        self.running: dict[Future[bytes | None], _Request] = {}
        sender = pickle.dumps(self._sender)
        if self._dask is not None:
            greetings = [executor.submit(processes.greet_on_dask, sender, pure=False)]
        elif isinstance(executor, ProcessPoolExecutor):  # all its workers, or an idle one would outlive a killed sweep
            greetings = [executor.submit(greet, sender, 0.05) for _ in range(self._count)]
        else:
            greetings = [executor.submit(greet, sender)]
        self.cuda: bool = min(greeting.result() for greeting in greetings)

    def is_full(self) -> bool:
        if self._dask is None:
            return len(self.running) >= self._count
        # It gets one more, which hides the time between tasks and tells an adaptive cluster to grow.
        return len(self.running) > sum(self._dask.nthreads().values())

    def start(self, task: Task, experiment: Experiment, resume: Resume) -> None:
        if experiment is not self._experiment:
            if self._experiment is None or self._experiment.data is not experiment.data:
                self._data_key = self._publish(experiment.data)
            self._packed = _pack(experiment)
            self._experiment = experiment
        self._send(_Request(self._sender, task, self._packed, self._data_key, resume))

    def _publish(self, data: Data) -> str:
        """Make the data ready for the workers that ask for it, and let go of what no task needs."""
        key = uuid.uuid4().hex if isinstance(data.x, LazyRows) else value_digest(data)[1:]  # equal only for equal data
        self._unpublish(keep={key, *(request.data_key for request in self.running.values())})
        if key not in self._data:
            self._data[key] = pickle.dumps(data, pickle.HIGHEST_PROTOCOL)
            if self._dask is not None:  # scattered data would die with its worker
                self._dask.publish_dataset(self._data[key], name=f"{self._name}-{key}")
                self._data[key] = None
        return key

    def _unpublish(self, keep: set[str]) -> None:
        for key in self._data.keys() - keep:
            if self._data.pop(key) is None:
                self._dask.unpublish_dataset(f"{self._name}-{key}")

    def _send(self, request: _Request, *, with_data: bool = False) -> None:
        if self._stopping:
            return
        packed = pickle.dumps(request)
        if self._dask is None:
            future = self._executor.submit(run_task, packed, self._data[request.data_key] if with_data else None)
        else:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")  # a state is sent once, to one worker
                future = self._executor.submit(processes.run_on_dask, packed, self._name, request.data_key, pure=False)
        self.running[future] = request

    def collect(self, seconds: float) -> Iterator[tuple[Task, TaskResult]]:
        """Yield the results that are there, or else the first within ``seconds``. A paused task is sent out again."""
        for future in wait(list(self.running), seconds, FIRST_COMPLETED).done:
            request = self.running.pop(future)
            if self._stopping and (future.cancelled() or future.exception()):
                continue
            with naming(request.task.grid_point):
                reply = future.result()
            if reply is None:  # the worker that lacks the data is the idle one, so it gets the task again
                self._send(request, with_data=True)
                continue
            result, caught = pickle.loads(reply)
            if isinstance(result, Paused):
                self._send(replace(request, resume=replace(request.resume, state=result.state)))
            yield request.task, result
            for text, category in caught:
                warnings.warn(text, category, stacklevel=1)

    def stop(self) -> Iterator[tuple[Task, TaskResult]]:
        """Ask the running tasks to stop, and yield what they return within ``GRACE_SECONDS``."""
        self._stopping = True
        if not self.running:
            return
        deadline = time.monotonic() + GRACE_SECONDS
        Path(self._signals.name, _STOP).touch()
        if self._dask is not None:
            reached = bool(self._dask.run(processes.stop_on_dask, self._name, on_error="ignore"))
        else:  # an executor on other machines has no way to a running task
            reached = isinstance(self._executor, ThreadPoolExecutor | ProcessPoolExecutor)
        while reached and self.running and time.monotonic() < deadline:
            yield from self.collect(0.2)

    def close(self) -> None:
        self._signals.cleanup()
        for future in self.running:
            future.cancel()
        with suppress(OSError):  # the cluster may have ended
            self._unpublish(keep=set())


def _pack(experiment: Experiment) -> bytes:
    """Pickle an experiment with the user's functions by value, but without its data, which they often capture."""
    import cloudpickle

    names = {id(getattr(experiment.data, name)): name for name in _DATA_FIELDS} | {id(experiment.data): "data"}

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return names.get(id(value))

    buffer = io.BytesIO()
    try:
        Packer(buffer).dump(experiment)
    except (pickle.PicklingError, TypeError) as error:
        raise ValueError(f"an executor needs a learner that can be pickled, with what it captures: {error}") from error
    return buffer.getvalue()


def _unpack(packed: bytes, data: Data) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return data if name == "data" else getattr(data, name)

    return Unpacker(io.BytesIO(packed)).load()


# The rest runs on the workers. Arguments and replies travel pickled, as executors treat tensors in their own ways.

_DATA: dict[str, Data] = {}  # the latest data sets, by their keys
_DATA_KEPT = 2
_DATA_LOCK = threading.Lock()
_TRAINING_FOR: set[_Sender] = set()


class _Pause(BaseException):
    """The exception that carries a training's state out through the trainer."""


def greet(packed_sender: bytes, seconds: float = 0.0) -> bool:
    """Prepare a worker, and tell whether it trains on CUDA. It stays busy for ``seconds``, to leave others theirs."""
    sender = pickle.loads(packed_sender)
    _join_sweep(sender)
    time.sleep(seconds)
    return resolve_device(sender.device).type == "cuda"


def run_task(packed_request: bytes, packed_data: bytes | None, stop_file: str | None = None) -> bytes | None:
    """Train a task until it ends or pauses, and return the result and the warnings; or None if the data is missing.

    ``stop_file`` stands in for the sweep's own, on another machine.
    """
    request: _Request = pickle.loads(packed_request)
    _join_sweep(request.sender)
    if (data := _find_data(request.data_key, packed_data)) is None:
        return None
    experiment = _unpack(request.experiment, data)
    stop_file = stop_file or os.path.join(request.sender.signals, _STOP)
    if threading.current_thread() is not threading.main_thread():  # it shares the caller's warnings already
        return pickle.dumps((_train_until_paused(request, experiment, stop_file), []))
    _TRAINING_FOR.add(request.sender)
    try:
        with warnings.catch_warnings(record=True) as caught:
            result = _train_until_paused(request, experiment, stop_file)
    finally:
        _TRAINING_FOR.discard(request.sender)
    return pickle.dumps((result, [(str(warning.message), _importable(warning.category)) for warning in caught]))


def _find_data(key: str, packed: bytes | None) -> Data | None:
    with _DATA_LOCK:
        if key in _DATA:
            _DATA[key] = _DATA.pop(key)
        elif packed is not None:
            for old in list(_DATA)[: 1 - _DATA_KEPT]:
                del _DATA[old]
            _DATA[key] = pickle.loads(packed)
        return _DATA.get(key)


def _importable(category: type[Warning]) -> type[Warning]:
    return next(kind for kind in category.__mro__ if not is_user_code(kind) and issubclass(kind, Warning))


def _train_until_paused(request: _Request, experiment: Experiment, stop_file: str) -> TaskResult:
    def pause(paused: Paused) -> None:
        raise _Pause(paused)

    device = resolve_device(request.sender.device)
    is_stopping = functools.partial(os.path.exists, stop_file)
    try:
        run = train(request.task, experiment, request.resume, device, is_stopping=is_stopping, on_pause=pause)
    except _Pause as paused:
        return paused.args[0]
    if not isinstance(run, Run) or run.modules is None:
        return run
    # Weights can always be pickled, and the user's classes may not be.
    return replace(run, modules=StoredModules.of(run.modules, run._seeds), _predict=None, _preprocessing=None)


@functools.cache
def _join_sweep(sender: _Sender) -> None:
    """Tie a process of a pool to the sweep. Threads need nothing, and ``processes`` looks after its own."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if os.getpid() == sender.process or multiprocessing.parent_process() is None or not is_main_thread:
        return
    exit_with_parent(sender.process)
    if multiprocessing.get_start_method() == "fork":
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and waiting for them never ends
    if os.path.exists(sender.signals):  # or the sweep is on another machine
        _defer_signals(sender)


def _defer_signals(sender: _Sender) -> None:
    """Leave stopping to the sweep, as a terminal or Slurm signals all processes. Give up its work once it has ended."""
    received = set()

    def handle(number: int, _: object) -> None:
        received.add(number)
        if not os.path.exists(sender.signals):
            signal.signal(number, previous[number])
            signal.raise_signal(number)

    def watch() -> None:
        while os.path.exists(sender.signals):
            time.sleep(0.2)
        if signal.SIGTERM in received:
            os._exit(128 + signal.SIGTERM)
        if sender in _TRAINING_FOR:
            _thread.interrupt_main()

    previous: dict[int, Any] = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    threading.Thread(target=watch, daemon=True).start()
