"""Processes that read lazy rows where they cannot be forked, as on macOS and Windows.

A ``DataLoader`` would start its own for each member, and each would import torch and run the user's script again.
These are started once, run no script, and end when they have been idle for a while.
"""

from __future__ import annotations

import functools
import os
import pickle
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from typing import Any

import torch

from .._utils.processes import exit_with_parent

_IDLE_SECONDS = 120
_FUNCTIONS_KEPT = 8
# In each worker, the latest functions by their keys. Each holds a dataset, which is too large to send every time.
_FUNCTIONS: dict[str, Callable[[Any], Any]] = {}


def map_ahead(function: Callable[[Any], Any], key: str, requests: Iterable[Any], workers: int) -> Iterator[Any]:
    """Yield the function's result for each request, computing two for each worker ahead. ``key`` names the function."""
    pool = _pool(workers)
    pending: deque[tuple[Any, Future[Any]]] = deque()

    def oldest_result() -> Any:
        request, future = pending.popleft()
        return future.result() or pool.submit(_call, key, request, pickle.dumps(function)).result()

    try:
        for request in requests:
            pending.append((request, pool.submit(_call, key, request)))
            if len(pending) > 2 * workers:
                yield oldest_result()
        while pending:
            yield oldest_result()
    except BrokenExecutor:
        _pool.cache_clear()  # so that the next call starts new workers
        raise


def ignore_interrupts(_: object) -> None:
    """Ctrl-C reaches every process, but a stored sweep needs its workers until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@functools.cache
def _pool(workers: int) -> Any:
    from joblib.externals.loky import ProcessPoolExecutor

    return ProcessPoolExecutor(workers, timeout=_IDLE_SECONDS, initializer=_start, initargs=(os.getpid(),))


def _start(parent: int) -> None:
    exit_with_parent(parent)
    ignore_interrupts(None)
    torch.set_num_threads(1)


def _call(key: str, request: Any, pickled: bytes | None = None) -> Any:
    """Return None if this worker does not have the function yet."""
    if pickled is not None:
        _FUNCTIONS[key] = pickle.loads(pickled)
        for old in list(_FUNCTIONS)[:-_FUNCTIONS_KEPT]:
            del _FUNCTIONS[old]
    return _FUNCTIONS[key](request) if key in _FUNCTIONS else None
