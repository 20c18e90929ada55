"""What runs on an executor's workers, and how a task is pickled to get there."""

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
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._utils.arguments import resolve_device
from ..._utils.processes import exit_with_parent
from ...data import Data
from ...identity import is_user_code
from ...report.tables import csv_rows as csv_rows  # a worker's functions are called by their names here
from ...results.weights import StoredModules
from ...training import Snapshot
from ..setups import Experiment
from ..tasks import Finished, Paused, Resume, Task, TaskResult
from .local import SaveTimer, train

# In each worker process: the latest data sets by their keys, and the sweeps that have asked it to stop or
# that it trains for, by their ``signals``.
_DATA: dict[str, Data] = {}
_DATA_KEPT = 2
_DATA_LOCK = threading.Lock()
_STOPPING: set[str] = set()
_TRAINING: set[str] = set()
_DATA_FIELDS = ("x", "y", "x_eval", "y_eval")

STOP = "stop"


@dataclass(frozen=True)
class RemoteTask:
    """A task as it is sent. ``experiment`` is pickled without its data, which workers keep under ``data_key``.

    ``signals`` is a temporary folder of the sweep's, which reaches the workers on its machine: a file ``STOP`` in it
    asks them to return their state, and once it is gone their work is of no more use. Without ``save_every``, the
    task is never paused.
    """

    sweep_process: int
    signals: str
    experiment: bytes
    data_key: str
    task: Task
    device: str | None
    save_every: float | None
    resume: Resume


@dataclass(frozen=True)
class Reply:
    result: TaskResult
    warnings: list[tuple[str, type[Warning]]]


class _Pause(BaseException):
    """Carries a training's state out through the trainer."""


def pack(experiment: Experiment) -> bytes:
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


def unpack(packed: bytes, data: Data) -> Experiment:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return data if name == "data" else getattr(data, name)

    experiment: Experiment = Unpacker(io.BytesIO(packed)).load()
    return experiment


def _find_data(key: str, packed: bytes | None) -> Data | None:
    with _DATA_LOCK:
        if key in _DATA:
            _DATA[key] = _DATA.pop(key)
        elif packed is not None:
            for old in list(_DATA)[: 1 - _DATA_KEPT]:
                del _DATA[old]
            _DATA[key] = pickle.loads(packed)
        return _DATA.get(key)


def run_task(packed_task: bytes, packed_data: bytes | None = None) -> bytes | None:
    """Train a ``RemoteTask`` and return its ``Reply``, or None if this worker lacks the data.

    Both travel pickled, as executors treat tensors in their own ways.
    """
    remote: RemoteTask = pickle.loads(packed_task)
    _join_sweep(remote.sweep_process, remote.signals)
    data = _find_data(remote.data_key, packed_data)
    if data is None:
        return None
    experiment = unpack(remote.experiment, data)
    if threading.current_thread() is not threading.main_thread():  # it shares the caller's warnings already
        return pickle.dumps(Reply(_train_until_paused(remote, experiment), []))
    _TRAINING.add(remote.signals)
    try:
        with warnings.catch_warnings(record=True) as caught:
            result = _train_until_paused(remote, experiment)
    finally:
        _TRAINING.discard(remote.signals)
    return pickle.dumps(Reply(result, [(str(w.message), _importable(w.category)) for w in caught]))


def _importable(category: type[Warning]) -> type[Warning]:
    return next(kind for kind in category.__mro__ if not is_user_code(kind) and issubclass(kind, Warning))


def _train_until_paused(remote: RemoteTask, experiment: Experiment) -> TaskResult:
    progress = 0.0

    def advance(share: float) -> None:
        nonlocal progress
        progress += share

    def pause(state: Snapshot) -> None:
        raise _Pause(state)

    def is_stopping() -> bool:
        return remote.signals in _STOPPING or os.path.exists(os.path.join(remote.signals, STOP))

    saver = None if remote.save_every is None else SaveTimer(remote.resume.state, remote.save_every, is_stopping, pause)
    try:
        result = train(experiment, remote.task, resolve_device(remote.device), advance, remote.resume.engine, saver)
    except _Pause as paused:
        return Paused(paused.args[0], progress)
    if not isinstance(result, Finished) or (run := result.run).modules is None:
        return result
    # Weights can always be pickled, and the user's classes may not be.
    return Finished(replace(run, modules=StoredModules.of(run.modules, run._seeds), _predict=None, _preprocessing=None))


def greet(device: str | None, sweep_process: int, signals: str, seconds: float = 0.0) -> bool:
    """Prepare a worker, and tell whether it trains on CUDA. It stays busy for ``seconds``, to leave others theirs."""
    _join_sweep(sweep_process, signals)
    time.sleep(seconds)
    return resolve_device(device).type == "cuda"


@functools.cache
def _join_sweep(sweep_process: int, signals: str) -> None:
    """Tie a process of a pool to the sweep. Threads need nothing, and ``processes`` looks after its own."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if os.getpid() == sweep_process or multiprocessing.parent_process() is None or not is_main_thread:
        return
    exit_with_parent(sweep_process)
    if multiprocessing.get_start_method() == "fork":
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and waiting for them never ends
    if os.path.exists(signals):  # or the sweep is on another machine
        _defer_signals(signals)


def _defer_signals(signals: str) -> None:
    """Leave stopping to the sweep, as a terminal or Slurm signals all processes. Give up its work once it has ended."""
    received = set()

    def handle(number: int, _: object) -> None:
        received.add(number)
        if not os.path.exists(signals):
            signal.signal(number, previous[number])
            signal.raise_signal(number)

    def watch() -> None:
        while os.path.exists(signals):
            time.sleep(0.2)
        if signal.SIGTERM in received:
            os._exit(128 + signal.SIGTERM)
        if signals in _TRAINING:
            _thread.interrupt_main()

    previous: dict[int, Any] = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    threading.Thread(target=watch, daemon=True).start()


def ask_to_stop(signals: str) -> None:
    _STOPPING.add(signals)
