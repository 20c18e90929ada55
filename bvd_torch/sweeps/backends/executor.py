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
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ...data import Data
from ..identity import data_key
from ..setups import Experiment, naming
from ..tasks import Paused, Resume, Task
from . import dask_worker, worker
from .protocol import Listener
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

    def __init__(self, executor: Executor, device: object, save_every: float) -> None:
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
        self._stopping = False
        self._running: dict[Future[bytes | None], _Submitted] = {}
        self._data: dict[str, bytes | None] = {}  # by key; None once Dask's scheduler holds it
        self._packed: _Packed | None = None
        has_cuda = worker.has_cuda if self._client is None else dask_worker.has_cuda
        self.cuda: bool = self._submit(has_cuda, self._device).result()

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
            return len(self._running) < getattr(self._executor, "_max_workers", os.cpu_count() or 1)
        # One more, which hides the time between tasks and tells an adaptive cluster to grow.
        return len(self._running) <= sum(self._client.nthreads().values())

    def start(self, task: Task, experiment: Experiment, resume: Resume, listener: Listener) -> None:
        packed = self._pack(experiment)
        remote = RemoteTask(
            sweep_id=self._sweep_id,
            experiment=packed.content,
            data_key=packed.data_key,
            members=task.members,
            device=self._device,
            save_every=self._save_every,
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
        key = data_key(data)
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
            future = self._submit(dask_worker.run_task, packed_task, self._dataset_name(key))
        self._running[future] = submitted

    def wait(self, seconds: float) -> None:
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
                if self._running and self._ask_to_stop():
                    while self._running and time.monotonic() < deadline:
                        self.wait(0.2)
        finally:
            for future in self._running:
                future.cancel()
            with suppress(OSError):
                self._unpublish(keep=set())

    def _ask_to_stop(self) -> bool:
        """Whether any worker was reached. Other executors have no way to a running task."""
        if self._client is not None:
            return bool(self._client.run(dask_worker.ask_to_stop, self._sweep_id, on_error="ignore"))
        worker.ask_to_stop(self._sweep_id)
        return isinstance(self._executor, ThreadPoolExecutor)
