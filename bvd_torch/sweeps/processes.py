"""Child processes that train tasks: this machine's workers, and those that each Dask worker keeps.

A Dask worker does not train in its own process, because Dask's threads draw from Python's global generator, which
would change a member's draws. It is a daemon, which ``multiprocessing`` and loky allow no children, so these are
plain subprocesses. Dask's scheduler and workers import this file, so it loads torch only where that is needed.
"""

from __future__ import annotations

import os
import pickle
import pkgutil
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_ATTEMPTS = 3


@contextmanager
def open_executor(address: str | None, workers: int | None, device: str | None) -> Iterator[Executor]:
    """Reach the Dask scheduler at ``address`` or, without one, start ``workers`` here."""
    if address is None:
        from .._utils.arguments import check_int

        with LocalWorkers(check_int(workers, "--workers"), device) as executor:
            yield executor
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise ValueError(
            f"--scheduler needs Dask: install the extra 'cluster', as in pip install '.[cluster]' ({error})"
        ) from None
    try:
        client = Client(address, set_as_default=False)
    except OSError as error:
        raise OSError(f"no Dask scheduler answers at {address}: {error}") from error
    with client:
        yield client.get_executor()


class LocalWorkers(ThreadPoolExecutor):
    """Workers on this machine, which share its threads, and get a GPU each in turn unless ``device`` names one."""

    def __init__(self, workers: int, device: str | None) -> None:
        super().__init__(workers)
        self._children = _Children(worker_environments(workers, device))

    def submit(self, function: Any, /, *arguments: Any) -> Future[Any]:  # type: ignore[override]
        return super().submit(self._children.call, f"{function.__module__}:{function.__qualname__}", *arguments)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._children.close()
        super().shutdown(wait, cancel_futures=True)


def worker_environments(workers: int, device: str | None) -> list[dict[str, str]]:
    """List the environment variables that give each worker its threads and its GPU."""
    import torch

    from .._utils.arguments import resolve_device

    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(max(1, torch.get_num_threads() // workers)))
    if resolve_device(device).type != "cuda" or (device is not None and torch.device(device).index is not None):
        return [threads] * workers
    count = torch.cuda.device_count()
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = allowed.split(",") if allowed else list(map(str, range(count)))
    return [{**threads, "CUDA_VISIBLE_DEVICES": names[number % count]} for number in range(workers)]


class _Children:
    """Child processes: one for each of ``environments``, and more if more calls come at once.

    One that dies is replaced, and its call is tried again.
    """

    def __init__(self, environments: Sequence[Mapping[str, str]] = ()) -> None:
        self._living: dict[subprocess.Popen[bytes], Mapping[str, str]] = {}
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._closed = False
        for environment in environments:
            self._idle.put(self._start(environment))

    def _start(self, environment: Mapping[str, str]) -> Any:
        # Dask sets this one, with which every step would fault its tensors in again.
        inherited = {name: value for name, value in os.environ.items() if name != "MALLOC_TRIM_THRESHOLD_"}
        child = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**inherited, **environment, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self._living[child] = environment
        return child

    def call(self, function: str, *arguments: object, attempts: int = _ATTEMPTS) -> Any:
        """Call the function that is named ``"module:name"`` in a child, with this process's path and settings."""
        try:
            child = self._idle.get_nowait()
        except queue.Empty:
            child = self._start({})
        environment = self._living[child]
        threads = environment.get("OMP_NUM_THREADS")
        if threads is None and "torch" in sys.modules:
            threads = sys.modules["torch"].get_num_threads()
        try:
            request = function, arguments, sys.path, {**os.environ, **environment}, threads
            pickle.dump(request, child.stdin, pickle.HIGHEST_PROTOCOL)
            child.stdin.flush()
            result, error = pickle.load(child.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            _end(child)
            if not self._closed:
                self._idle.put(self._start(self._living.pop(child)))
            if self._closed or attempts == 1:
                raise ChildProcessError(
                    f"a worker's training process died, with status {child.returncode}; if it was killed for its "
                    "memory, use fewer workers or a smaller block_size"
                ) from None
            return self.call(function, *arguments, attempts=attempts - 1)
        self._idle.put(child)
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._closed = True
        for child in list(self._living):
            _end(child)


def _end(child: Any) -> None:
    child.kill()  # first, as it ends any call that waits for the child
    child.wait()
    for pipe in (child.stdin, child.stdout):
        with suppress(OSError):
            pipe.close()


def serve() -> None:
    """Answer the parent's calls until its pipe closes. This is the child's main function."""
    for number in (signal.SIGINT, signal.SIGTERM):  # a terminal or Slurm signals all; the sweep stops its tasks
        signal.signal(number, lambda *_: None)  # its own children would inherit SIG_IGN
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the user's code prints must not get among the replies
    calls: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()

    def read_requests() -> None:  # beside the training, so that the parent's end is noticed
        try:
            while True:
                calls.put(pickle.load(requests))
        finally:
            os._exit(0)

    import torch

    threading.Thread(target=read_requests, daemon=True).start()
    while True:
        function, arguments, sys.path[:], environment, threads = calls.get()
        os.environ.update(environment)
        if threads is not None:
            torch.set_num_threads(int(threads))
        try:
            reply = pickle.dumps((pkgutil.resolve_name(function)(*arguments), None))
        except Exception as error:
            reply = _pickled_error(error)
        sys.stdout.flush()
        replies.write(reply)
        replies.flush()


def _pickled_error(error: Exception) -> bytes:
    import cloudpickle

    trace = "".join(traceback.format_exception(error))
    error.add_note(f"on the worker:\n{trace}")
    try:
        reply: bytes = cloudpickle.dumps((None, error))
        pickle.loads(reply)
    except Exception:  # it holds a lock, say, or its constructor takes other arguments
        return pickle.dumps((None, RuntimeError(trace)))
    return reply


# The rest runs on a Dask worker, and passes the functions of ``executors`` on to its children.

_DASK_CHILDREN = _Children()


def greet_on_dask(packed_sender: bytes) -> Any:
    return _DASK_CHILDREN.call(f"{__package__}.executors:greet", packed_sender)


def run_on_dask(packed_request: bytes, sweep: str, data_key: str) -> Any:
    """Run a task, with the data that the scheduler holds if the child lacks it."""
    from distributed import get_client, get_worker

    def run(packed_data: Any) -> Any:
        stop_file = os.path.join(get_worker().local_directory, sweep)
        return _DASK_CHILDREN.call(f"{__package__}.executors:run_task", packed_request, packed_data, stop_file)

    return run(None) or run(get_client().get_dataset(f"{sweep}-{data_key}"))


def stop_on_dask(sweep: str, dask_worker: Any) -> None:
    Path(dask_worker.local_directory, sweep).touch()
