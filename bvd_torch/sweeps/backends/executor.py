"""A backend on any ``concurrent.futures.Executor``, with a shorter way for the data on Dask.

A task trains for a few minutes and then returns its state, to be stored and sent out again. So workers need no
disk, and one that dies loses only those minutes.
"""

from __future__ import annotations

import os
import pickle
import time
import uuid
import warnings
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ...data import Data
from ...data.lazy import LazyRows
from ...identity.fingerprint import value_digest
from .. import processes
from ..setups import Experiment, naming
from ..stopping import StopSignal
from ..tasks import Listener, Paused, Resume, Task
from . import worker
from .worker import RemoteTask, Reply

# How long running tasks get to return their state when the sweep is stopped. Slurm kills after 30 s by default.
GRACE_SECONDS = 20.0


@dataclass(frozen=True)
class _Submitted:
    task: Task
    remote: RemoteTask
    listener: Listener


@dataclass(frozen=True)
class _Packed:
    experiment: Experiment
    content: bytes
    data_key: str


class ExecutorBackend:
    """It submits only as many tasks as there are workers, so that they start in the order given."""

    def __init__(self, executor: Executor, device: object, save_every: float, stop: StopSignal) -> None:
        if not callable(getattr(executor, "submit", None)) or hasattr(executor, "get_executor"):
            raise ValueError(
                "executor must be a concurrent.futures.Executor, such as a Dask client's get_executor(), not "
                f"{type(executor).__name__}"
            )
        self._executor = executor
        self._device = None if device is None else str(device)
        self._save_every = save_every
        # Dask's executor has no public way to its client.
        self._client: Any = vars(executor)["_client"] if type(executor).__module__.startswith("distributed.") else None
        self._sweep_id = uuid.uuid4().hex
        self._signals = TemporaryDirectory(prefix="bvd-")
        self._stop = stop
        self._stopping = False
        self._running: dict[Future[bytes | None], _Submitted] = {}
        self._data: dict[str, bytes | None] = {}  # by key; None once Dask's scheduler holds it
        self._packed: _Packed | None = None
        arguments = self._device, os.getpid(), self._signals.name
        if isinstance(executor, ProcessPoolExecutor):  # all its workers, or an idle one would outlive a killed sweep
            greetings = [self._submit(worker.greet, *arguments, 0.05) for _ in range(self._workers())]
        else:
            greetings = [self._submit(processes.greet if self._client else worker.greet, *arguments)]
        self.cuda: bool = min(greeting.result() for greeting in greetings)

    def _workers(self) -> int:
        return getattr(self._executor, "_max_workers", os.cpu_count() or 1)

    def _submit(self, function: Any, *arguments: object) -> Future[Any]:
        if self._client is None:
            return self._executor.submit(function, *arguments)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # a state is sent once, to one worker
            return self._executor.submit(function, *arguments, pure=False)

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def has_room(self) -> bool:
        if self._client is None:
            return len(self._running) < self._workers()
        # One more, which hides the time between tasks and tells an adaptive cluster to grow.
        return len(self._running) <= sum(self._client.nthreads().values())

    def start(self, task: Task, experiment: Experiment, resume: Resume, listener: Listener) -> None:
        packed = self._pack(experiment)
        remote = RemoteTask(
            sweep_process=os.getpid(),
            signals=self._signals.name,
            experiment=packed.content,
            data_key=packed.data_key,
            task=task,
            device=self._device,
            save_every=self._save_every if task.divisible else None,
            resume=resume,
        )
        self._send(_Submitted(task, remote, listener))

    def _pack(self, experiment: Experiment) -> _Packed:
        last = self._packed
        if last is not None and last.experiment is experiment:
            return last
        same_data = last is not None and last.experiment.data is experiment.data
        key = last.data_key if last is not None and same_data else self._publish(experiment.data)
        self._packed = _Packed(experiment, worker.pack(experiment), key)
        return self._packed

    def _dataset_name(self, key: str) -> str:
        return f"bvd-{self._sweep_id}-{key}"

    def _publish(self, data: Data) -> str:
        """Make the data ready for the workers that ask for it, and let go of what no task needs."""
        key = uuid.uuid4().hex if isinstance(data.x, LazyRows) else value_digest(data)[1:]  # equal only for equal data
        self._unpublish(keep={key, *(submitted.remote.data_key for submitted in self._running.values())})
        if key not in self._data:
            self._data[key] = pickle.dumps(data, pickle.HIGHEST_PROTOCOL)
            if self._client is not None:  # scattered data would die with its worker
                self._client.publish_dataset(self._data[key], name=self._dataset_name(key))
                self._data[key] = None
        return key

    def _unpublish(self, keep: set[str]) -> None:
        for key in set(self._data) - keep:
            if self._data.pop(key) is None:
                self._client.unpublish_dataset(self._dataset_name(key))

    def _send(self, submitted: _Submitted, *, with_data: bool = False) -> None:
        if self._stopping:
            return
        key = submitted.remote.data_key
        packed_task = pickle.dumps(submitted.remote)
        if self._client is None:
            future = self._submit(worker.run_task, packed_task, self._data[key] if with_data else None)
        else:
            future = self._submit(processes.run_task, packed_task, self._dataset_name(key))
        self._running[future] = submitted

    def wait(self, seconds: float) -> None:
        # An exception from a signal's handler would be lost in a finalizer, such as that of a Dask future.
        with self._stop.deferring():
            self._collect(seconds)
        self._stop.raise_if_received()

    def _collect(self, seconds: float) -> None:
        if not self._running:
            time.sleep(seconds)
        for future in wait(list(self._running), seconds, FIRST_COMPLETED).done:
            submitted = self._running.pop(future)
            if self._stopping and (future.cancelled() or future.exception()):
                continue
            with naming(submitted.task.grid_point):
                packed_reply = future.result()
            if packed_reply is None:  # the worker that lacks the data is the idle one, so it gets the task again
                self._send(submitted, with_data=True)
                continue
            reply: Reply = pickle.loads(packed_reply)
            result = reply.result
            if isinstance(result, Paused):
                resume = replace(submitted.remote.resume, state=result.state)
                self._send(replace(submitted, remote=replace(submitted.remote, resume=resume)))
            submitted.listener.on_result(submitted.task, result)
            for text, category in reply.warnings:
                warnings.warn(text, category, stacklevel=1)

    def close(self) -> None:
        """Keep what the running tasks can still return."""
        self._stopping = True
        deadline = time.monotonic() + GRACE_SECONDS
        try:
            with suppress(OSError):  # the cluster may have had the same signal
                if self._running and not self._stop.repeated and self._ask_to_stop():
                    while self._running and time.monotonic() < deadline:
                        self._collect(0.2)
        finally:
            self._signals.cleanup()
            for future in self._running:
                future.cancel()
            with suppress(OSError):
                self._unpublish(keep=set())

    def _ask_to_stop(self) -> bool:
        """Tell whether any worker was reached. An executor on other machines has no way to a running task."""
        Path(self._signals.name, worker.STOP).touch()
        if self._client is not None:
            return bool(self._client.run(processes.ask_to_stop, self._signals.name, on_error="ignore"))
        return isinstance(self._executor, ThreadPoolExecutor | ProcessPoolExecutor)
