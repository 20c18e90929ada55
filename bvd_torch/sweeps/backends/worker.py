"""What runs on an executor's workers, and how a task is pickled to get there."""

from __future__ import annotations

import io
import pickle
import threading
import warnings
from dataclasses import dataclass
from typing import Any

from ..._utils.arguments import resolve_device
from ..._utils.origin import is_user_code
from ...data import Data
from ...training import Snapshot
from ..setups import Experiment
from ..tasks import Paused, Resume, TaskResult
from .local import SaveTimer, train

# In each worker process: the latest data sets by their keys, and the sweeps that were asked to stop.
_DATA: dict[str, Data] = {}
_DATA_KEPT = 2
_DATA_LOCK = threading.Lock()
_STOPPING: set[str] = set()
_DATA_FIELDS = ("x", "y", "x_eval", "y_eval")


@dataclass(frozen=True)
class RemoteTask:
    """A task as it is sent. ``experiment`` is pickled without its data, which workers keep under ``data_key``."""

    sweep_id: str
    experiment: bytes
    data_key: str
    members: range
    device: str | None
    save_every: float
    resume: Resume


@dataclass(frozen=True)
class Reply:
    result: TaskResult
    warnings: list[tuple[str, type[Warning]]]


class _Pause(BaseException):
    """Carries a training's state out through the trainer."""


def pack(experiment: Experiment) -> bytes:
    """The user's functions by value. They often capture the data, which stays out all the same."""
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
    """From a ``RemoteTask`` to its ``Reply``, or to None if this worker lacks the data.

    Both travel pickled, as executors treat tensors in their own ways.
    """
    task: RemoteTask = pickle.loads(packed_task)
    data = _find_data(task.data_key, packed_data)
    if data is None:
        return None
    experiment = unpack(task.experiment, data)
    if threading.current_thread() is not threading.main_thread():  # it shares the caller's warnings already
        return pickle.dumps(Reply(_train_until_paused(task, experiment), []))
    with warnings.catch_warnings(record=True) as caught:
        result = _train_until_paused(task, experiment)
    return pickle.dumps(Reply(result, [(str(w.message), _importable(w.category)) for w in caught]))


def _importable(category: type[Warning]) -> type[Warning]:
    return next(kind for kind in category.__mro__ if not is_user_code(kind) and issubclass(kind, Warning))


def _train_until_paused(task: RemoteTask, experiment: Experiment) -> TaskResult:
    progress = 0.0

    def advance(share: float) -> None:
        nonlocal progress
        progress += share

    def pause(state: Snapshot) -> None:
        raise _Pause(state)

    saver = SaveTimer(task.resume.state, task.save_every, lambda: task.sweep_id in _STOPPING, pause)
    try:
        return train(experiment, task.members, resolve_device(task.device), advance, task.resume.engine, saver)
    except _Pause as paused:
        return Paused(paused.args[0], progress)


def has_cuda(device: str | None) -> bool:
    return resolve_device(device).type == "cuda"


def ask_to_stop(sweep_id: str) -> None:
    _STOPPING.add(sweep_id)
