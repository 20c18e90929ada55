"""Child processes that train tasks: this machine's workers, and those that each Dask worker keeps.

A Dask worker does not train in its own process, because Dask's threads draw from Python's global generator, which
would change a member's draws. Its scheduler and workers import this file, so it loads torch only where that is needed.
"""

from __future__ import annotations

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import IO, Any

_ATTEMPTS = 3


class _Child:
    """Calls the functions of ``backends.worker`` by name. It ends when its standard input does."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        # Dask sets this one, with which every step would fault its tensors in again.
        inherited = {name: value for name, value in os.environ.items() if name != "MALLOC_TRIM_THRESHOLD_"}
        self.process: Any = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**inherited, **environment, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self._sending = threading.Lock()

    def send(self, *request: object) -> None:
        with self._sending:
            pickle.dump(request, self.process.stdin, pickle.HIGHEST_PROTOCOL)
            self.process.stdin.flush()

    def call(self, name: str, arguments: Sequence[object]) -> tuple[Any, BaseException | None]:
        """Return the result or the error. Raises ``ChildProcessError`` if the child dies."""
        threads = self.environment.get("OMP_NUM_THREADS")
        if threads is None and "torch" in sys.modules:
            threads = sys.modules["torch"].get_num_threads()
        try:
            self.send(name, arguments, (sys.path, {**os.environ, **self.environment}, threads))
            reply: tuple[Any, BaseException | None] = pickle.load(self.process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self.process.kill()
            raise ChildProcessError(f"a worker's training process died, status {self.process.wait()}") from None
        return reply

    def close(self) -> None:
        for pipe in (self.process.stdin, self.process.stdout):
            with suppress(OSError):
                pipe.close()
        self.process.kill()
        self.process.wait()


class Children:
    """One child for each of ``environments``, and more if more calls come at once. One that dies is replaced."""

    def __init__(self, environments: Sequence[Mapping[str, str]] = ()) -> None:
        self.living: list[_Child] = []
        self._idle: queue.SimpleQueue[_Child] = queue.SimpleQueue()
        self._closed = False
        for environment in environments:
            self._idle.put(self._start(environment))

    def _start(self, environment: Mapping[str, str]) -> _Child:
        self.living.append(child := _Child(environment))
        return child

    def call(self, name: str, *arguments: object, attempts: int = _ATTEMPTS) -> Any:
        try:
            child = self._idle.get_nowait()
        except queue.Empty:
            child = self._start({})
        try:
            result, error = child.call(name, arguments)
        except ChildProcessError:  # killed for its memory, say
            if self._closed:
                raise
            self.living.remove(child)
            child.close()
            self._idle.put(self._start(child.environment))
            if attempts == 1:
                raise
            return self.call(name, *arguments, attempts=attempts - 1)
        self._idle.put(child)
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._closed = True
        for child in list(self.living):
            child.process.kill()  # which ends any call that waits for it
            child.close()


class LocalWorkers(ThreadPoolExecutor):
    """Workers on this machine, which share its threads, and get a GPU each in turn unless ``device`` names one."""

    def __init__(self, workers: int, device: str | None) -> None:
        super().__init__(workers)
        self.children = Children(worker_environments(workers, device))

    def submit(self, function: Any, /, *arguments: Any) -> Future[Any]:  # type: ignore[override]
        return super().submit(self.children.call, function.__name__, *arguments)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self.children.close()
        super().shutdown(wait, cancel_futures=True)


def worker_environments(workers: int, device: str | None) -> list[dict[str, str]]:
    import torch

    from .._utils.arguments import resolve_device

    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(max(1, torch.get_num_threads() // workers)))
    if resolve_device(device).type != "cuda" or (device is not None and torch.device(device).index is not None):
        return [threads] * workers
    count = torch.cuda.device_count()
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = allowed.split(",") if allowed else list(map(str, range(count)))
    return [{**threads, "CUDA_VISIBLE_DEVICES": names[number % count]} for number in range(workers)]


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


# These run on a Dask worker.
_DASK_CHILDREN = Children()


def greet(*arguments: object) -> Any:
    return _DASK_CHILDREN.call("greet", *arguments)


def run_task(packed_task: bytes, dataset: str) -> Any:
    """Call ``worker.run_task``, with the data that the scheduler holds as ``dataset`` if the child lacks it."""
    from distributed import get_client

    reply = _DASK_CHILDREN.call("run_task", packed_task)
    return reply or _DASK_CHILDREN.call("run_task", packed_task, get_client().get_dataset(dataset))


def ask_to_stop(signals: str) -> None:
    for child in list(_DASK_CHILDREN.living):
        with suppress(OSError, ValueError):  # it has died
            child.send("ask_to_stop", (signals,), None)


def serve() -> None:
    """Answer the parent's calls. This is the child's main function."""
    for number in (signal.SIGINT, signal.SIGTERM):  # a terminal or Slurm signals all; the sweep stops its tasks
        signal.signal(number, lambda *_: None)  # its own children would inherit SIG_IGN
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the user's code prints must not get among the replies

    import torch

    from .backends import worker

    calls: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests, calls), daemon=True).start()
    while True:
        name, arguments, (search_path, environment, threads) = calls.get()
        sys.path[:] = search_path
        os.environ.update(environment)
        if threads is not None:
            torch.set_num_threads(int(threads))
        try:
            reply = pickle.dumps((getattr(worker, name)(*arguments), None))
        except Exception as error:
            reply = _pickled_error(error)
        sys.stdout.flush()
        replies.write(reply)
        replies.flush()


def _read_requests(requests: IO[bytes], calls: queue.SimpleQueue[tuple[Any, ...]]) -> None:
    """Read requests beside the training, so that one to stop and the parent's end both reach it."""
    from .backends import worker

    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            name, arguments, settings = pickle.load(requests)
            if name == "ask_to_stop":
                worker.ask_to_stop(*arguments)
            else:
                calls.put((name, arguments, settings))
    os._exit(0)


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
