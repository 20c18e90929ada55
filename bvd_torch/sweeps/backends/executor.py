"""A pool on any ``concurrent.futures.Executor``, with a shorter way for the data on Dask.

A task trains for a few minutes and then hands its state back, to be stored and sent out again. So workers need no
disk, and one that dies loses only those minutes.
"""

from __future__ import annotations

import os
import pickle
import time
import uuid
import warnings
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ...fingerprint import Describer
from ...fingerprint.trees import digest
from ...training import Snapshot
from ..planning import Task
from ..setups import Built, at
from . import dask_worker, worker
from .local import Listener
from .worker import Answer, Order

# How long running tasks get to hand their state back when the sweep is stopped. Slurm kills after 30 s by default.
GRACE = 20.0


class OnExecutor:
    """It keeps only as many tasks out as there are workers, so that they start in the order given."""

    def __init__(self, executor: Executor, device: object, save_every: float) -> None:
        if not callable(getattr(executor, "submit", None)) or hasattr(executor, "get_executor"):
            raise ValueError(
                "executor must be a concurrent.futures.Executor, such as a Dask client's get_executor(), not "
                f"{type(executor).__name__}"
            )
        self._executor, self._device, self._seconds = executor, None if device is None else str(device), save_every
        # Dask's executor has no public way to its client.
        self._client: Any = vars(executor)["_client"] if type(executor).__module__.startswith("distributed.") else None
        self._name, self._stopping = uuid.uuid4().hex, False
        self._out: dict[Future[bytes], tuple[Task, Order, Listener]] = {}
        self._data: dict[str, bytes | None] = {}  # by digest; None once the scheduler holds it
        self._packed: tuple[Built, bytes, str] | None = None
        self.cuda: bool = self._submit(worker.has_cuda, self._device).result()

    def _submit(self, function: Any, argument: object) -> Future[Any]:
        if self._client is None:
            return self._executor.submit(function, argument)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # a state is sent once, to one worker
            return self._executor.submit(function, argument, pure=False)

    @property
    def busy(self) -> bool:
        return bool(self._out)

    def has_room(self) -> bool:
        if self._client is None:
            return len(self._out) < getattr(self._executor, "_max_workers", os.cpu_count() or 1)
        # One more, which hides the time between tasks and tells an adaptive cluster to grow.
        return len(self._out) <= sum(self._client.nthreads().values())

    def start(self, task: Task, built: Built, state: Snapshot | None, engine: str | None, listener: Listener) -> None:
        if self._packed is None or self._packed[0] is not built:
            same = self._packed is not None and self._packed[0].data is built.data
            known = self._packed[2] if self._packed and same else self._offer(built)
            self._packed = built, worker.pack(built), known
        _, parcel, name = self._packed
        fetch = None if self._client is None else partial(dask_worker.fetch, f"bvd-{self._name}-{name}")
        order = Order(
            self._name, parcel, name, fetch, task.members, self._device, self._seconds, pickle.dumps(state), engine
        )
        self._send(task, order, listener)

    def _offer(self, built: Built) -> str:
        """Make the data ready for the workers that ask for it, and let go of what no task needs."""
        name = digest(Describer()(vars(built.data)))
        self._withdraw({name, *(order.digest for _, order, _ in self._out.values())})
        if name not in self._data:
            self._data[name] = pickle.dumps(built.data, pickle.HIGHEST_PROTOCOL)
            if self._client is not None:  # scattered data would die with its worker
                self._client.publish_dataset(self._data[name], name=f"bvd-{self._name}-{name}")
                self._data[name] = None
        return name

    def _withdraw(self, needed: set[str]) -> None:
        for name in set(self._data) - needed:
            if self._data.pop(name) is None:
                self._client.unpublish_dataset(f"bvd-{self._name}-{name}")

    def _send(self, task: Task, order: Order, listener: Listener, *, with_data: bool = False) -> None:
        if not self._stopping:
            sent = replace(order, fetch=partial(bytes, self._data[order.digest] or b"")) if with_data else order
            self._out[self._submit(worker.run_task, sent)] = task, order, listener

    def wait(self, seconds: float) -> None:
        if not self._out:
            time.sleep(seconds)
        for future in wait(list(self._out), seconds, FIRST_COMPLETED).done:
            task, order, listener = self._out.pop(future)
            if self._stopping and (future.cancelled() or future.exception()):
                continue
            with at(task.label):
                answer: Answer = pickle.loads(future.result())
            if answer.result is None:  # the worker that said so is the idle one, and gets it
                self._send(task, order, listener, with_data=True)
            elif isinstance(answer.result, Snapshot):
                self._send(task, replace(order, state=pickle.dumps(answer.result)), listener)
                listener.reached(task, answer.share)
                listener.paused(task, answer.result)
            else:
                listener.ended(task, answer.result)

    def close(self) -> None:
        """Keep what the tasks that are still out can hand back."""
        self._stopping, deadline = True, time.monotonic() + GRACE
        try:
            if self._out and (self._client is not None or isinstance(self._executor, ThreadPoolExecutor)):
                worker.ask_to_stop(self._name)
                with suppress(OSError):  # the cluster may have had the same signal
                    reached = self._client is None or self._client.run(
                        worker.ask_to_stop, self._name, on_error="ignore"
                    )
                    while reached and self._out and time.monotonic() < deadline:
                        self.wait(0.2)
        finally:
            for future in self._out:
                future.cancel()
            with suppress(OSError):
                self._withdraw(set())
