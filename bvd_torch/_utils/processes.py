"""Worker processes that do not outlive the process that started them. It imports no torch."""

from __future__ import annotations

import functools
import multiprocessing
import os
import threading
from multiprocessing.connection import wait


def exit_with_parent(caller: int) -> None:
    """End this worker as soon as its parent dies. It does nothing in ``caller``, the process that sent the work."""
    if os.getpid() != caller and multiprocessing.parent_process() is not None:
        _start_watching(os.getpid())


@functools.cache
def _start_watching(process: int) -> None:
    """Start one watcher for each process id, as a forked child inherits the cache but not the thread."""
    threading.Thread(target=_watch, args=(os.getppid(),), daemon=True).start()


def _watch(first_parent: int) -> None:
    # An orphan gets a new parent id, except on Windows and under a fork server. There the sentinel tells.
    sentinel = getattr(multiprocessing.parent_process(), "sentinel", None)
    while os.getppid() == first_parent and not wait([] if sentinel is None else [sentinel], 0.2):
        pass
    os._exit(1)
