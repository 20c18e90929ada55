"""A Dask worker trains in a child process, which it keeps between tasks.

Dask's threads draw from Python's global generator, at each heartbeat for one. In the worker's own process that would
change a member's draws. The child also escapes Dask's setting that hands freed memory back at once, with which every
step would fault its tensors in again.
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from typing import IO, Any

_ATTEMPTS = 3

_children: list[_Child] = []
_idle: queue.SimpleQueue[_Child] = queue.SimpleQueue()


class _Child:
    """Calls the functions of ``backends.worker`` by name. It ends when its standard input does."""

    def __init__(self) -> None:
        environment = {name: value for name, value in os.environ.items() if name != "MALLOC_TRIM_THRESHOLD_"}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self._sending = threading.Lock()
        _children.append(self)

    def send(self, *request: object) -> None:
        with self._sending:
            pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()

    def call(self, name: str, *arguments: object) -> tuple[Any, BaseException | None]:
        """The result or the error. Raises ``ChildProcessError`` if the child dies."""
        threads = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else None
        try:
            self.send(name, arguments, (sys.path, dict(os.environ), threads))
            reply: tuple[Any, BaseException | None] = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            _children.remove(self)
            self._process.kill()
            self._process.communicate()
            raise ChildProcessError(f"a worker's training process died, status {self._process.returncode}") from None
        return reply


def start_child() -> None:
    """Ahead of the first task, so that the workers import torch side by side."""
    _idle.put(_Child())


def _call(name: str, *arguments: object, attempts: int = _ATTEMPTS) -> Any:
    try:
        child = _idle.get_nowait()
    except queue.Empty:
        child = _Child()
    try:
        result, error = child.call(name, *arguments)
    except ChildProcessError:  # killed for its memory, say. Dask would try again too.
        if attempts == 1:
            raise
        return _call(name, *arguments, attempts=attempts - 1)
    _idle.put(child)
    if error is not None:
        raise error
    return result


def run_task(packed_task: bytes, dataset: str) -> Any:
    """``worker.run_task``, with the data that the scheduler holds under the name ``dataset`` if the child lacks it."""
    from distributed import get_client

    return _call("run_task", packed_task) or _call("run_task", packed_task, get_client().get_dataset(dataset))


def greet(*arguments: object) -> Any:
    return _call("greet", *arguments)


def ask_to_stop(signals: str) -> None:
    for child in list(_children):
        with suppress(OSError, ValueError):  # it has died
            child.send("ask_to_stop", (signals,), None)


def serve() -> None:
    """The child's main function."""
    for number in (signal.SIGINT, signal.SIGTERM):  # a terminal or Slurm signals all; the sweep stops its tasks
        signal.signal(number, lambda *_: None)  # its own children would inherit SIG_IGN
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the user's code prints must not get among the replies

    import torch

    from . import worker

    calls: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests, calls), daemon=True).start()
    while True:
        name, arguments, (search_path, environment, threads) = calls.get()
        sys.path[:] = search_path
        os.environ.update(environment)
        if threads is not None:
            torch.set_num_threads(threads)
        try:
            reply = pickle.dumps((getattr(worker, name)(*arguments), None))
        except Exception as error:
            reply = _pickled_error(error)
        sys.stdout.flush()
        replies.write(reply)
        replies.flush()


def _read_requests(requests: IO[bytes], calls: queue.SimpleQueue[tuple[Any, ...]]) -> None:
    """Beside the training, so that a request to stop and the worker's end both reach it."""
    from . import worker

    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            name, arguments, settings = pickle.load(requests)
            if name == "ask_to_stop":
                worker.ask_to_stop(*arguments)
            else:
                calls.put((name, arguments, settings))
    for process in multiprocessing.active_children():  # such as an Estimator's jobs
        process.terminate()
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
