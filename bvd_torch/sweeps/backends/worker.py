"""What runs on an executor's workers, and the parcels in which it gets there."""

from __future__ import annotations

import io
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..._utils.arguments import resolve_device
from ...data import Data
from ...learners import FitContext
from ...results.run import Run
from ...training import Snapshot
from ..setups import Built
from .local import SaveTimer, train

# In each worker process: the latest data sets by their digests, and the sweeps that were asked to stop.
_DATA: dict[str, Data] = {}
_DATA_KEPT = 2
_FETCHING = threading.Lock()
_STOPPING: set[str] = set()
_PARTS = ("x", "y", "x_eval", "y_eval")


@dataclass(frozen=True)
class Order:
    """``built`` is pickled without its data, which a worker that lacks ``digest`` gets from ``fetch``."""

    sweep: str
    built: bytes
    digest: str
    fetch: Callable[[], bytes] | None
    members: range
    device: str | None
    seconds: float
    state: bytes
    engine: str | None


@dataclass(frozen=True)
class Answer:
    """``result`` is a run, why it diverged, a state to go on from, or None if the worker lacks the data."""

    result: Run | str | Snapshot | None
    share: float = 0.0


class _Paused(BaseException):
    """Carries a training's state out through the engines."""


def pack(built: Built) -> bytes:
    """The user's functions by value. They often capture the data, which stays out all the same."""
    import cloudpickle

    names = {id(getattr(built.data, name)): name for name in _PARTS} | {id(built.data): "data"}

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return names.get(id(value))

    try:
        Packer(buffer := io.BytesIO()).dump(Built(built.label, built.learner, built.data, built.plan, built.seed, None))
    except (pickle.PicklingError, TypeError) as error:
        raise ValueError(f"an executor needs a learner that can be pickled, with what it captures: {error}") from error
    return buffer.getvalue()


def _unpack(parcel: bytes, data: Data) -> Built:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return data if name == "data" else getattr(data, name)

    built: Built = Unpacker(io.BytesIO(parcel)).load()
    return built


def _find_data(order: Order) -> Data | None:
    with _FETCHING:
        if order.digest in _DATA:
            _DATA[order.digest] = _DATA.pop(order.digest)
        elif order.fetch is not None:
            for old in list(_DATA)[: 1 - _DATA_KEPT]:
                del _DATA[old]
            _DATA[order.digest] = pickle.loads(order.fetch())
        return _DATA.get(order.digest)


def run_task(order: Order) -> bytes:
    """Train for up to ``order.seconds``. The answer is pickled here, as executors treat tensors in their own ways."""
    if (data := _find_data(order)) is None:
        return pickle.dumps(Answer(None))
    built, shares = _unpack(order.built, data), [0.0]

    def advance(share: float) -> None:
        shares[0] += share

    def pause(state: Snapshot) -> None:
        raise _Paused(state)

    context = FitContext(
        device=resolve_device(order.device),
        advance=advance,
        earlier_engine=order.engine,
        saver=SaveTimer(pickle.loads(order.state), order.seconds, lambda: order.sweep in _STOPPING, pause),
        total_members=built.plan.members,
    )
    try:
        return pickle.dumps(Answer(train(built, order.members, context), 1.0))
    except _Paused as paused:
        return pickle.dumps(Answer(paused.args[0], shares[0]))


def has_cuda(device: str | None) -> bool:
    return resolve_device(device).type == "cuda"


def ask_to_stop(sweep: str) -> None:
    _STOPPING.add(sweep)
