"""Which process trains which piece of a folder.

A claim is a file under a POSIX lock, which dies with its process. Claims only save work: pieces are written whole
and are the same whoever trains them, so a file system without locks costs time and no results.
"""

from __future__ import annotations

import errno
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

# A holder touches its claims this often, and one that is silent for PATIENCE seconds is passed over.
HEARTBEAT, PATIENCE = 10.0, 120.0
_GATE_SECONDS = 10.0

# A process never waits for its own POSIX lock, and loses it by closing any handle on the file.
_HELD: dict[Path, tuple[IO[str], dict[str, Any]]] = {}
_THREADS = threading.Lock()


def _lock(file: IO[str]) -> bool:
    """False if another process has it."""
    if os.name != "posix":
        return True
    import fcntl

    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True


class TaskLocks:
    def __init__(self, folder: Path) -> None:
        self._folder, self._own = folder.resolve() / "locks", set[Path]()
        self._silent: dict[Path, tuple[int, float]] = {}
        self._closed, self._beating = threading.Event(), False

    def take(self, name: str, note: dict[str, Any]) -> tuple[bool, list[dict[str, Any]]]:
        """Whether to train the piece ``name``, and the notes on the claims that others held before."""
        path = self._folder / f"{name}.lock"
        with self._gate():
            others = self._living()
            if path in others:
                return self._has_been_silent(path), list(others.values())
            file = path.open("w")
            _HELD[path] = file, note
            self._own.add(path)
            _lock(file)
            json.dump(note, file)
            file.flush()
        if not self._beating:
            self._beating = True
            threading.Thread(target=self._beat, daemon=True).start()
        return True, list(others.values())

    def holds(self, name: str) -> bool:
        return self._folder / f"{name}.lock" in self._own

    def release(self, name: str) -> None:
        if self.holds(name):
            with self._gate():
                self._drop(self._folder / f"{name}.lock")

    def close(self) -> None:
        self._closed.set()
        with _THREADS:
            for path in list(self._own):
                self._drop(path)

    def _drop(self, path: Path) -> None:
        self._own.remove(path)
        path.unlink(missing_ok=True)
        with suppress(OSError):  # a full disk fails the flush again
            _HELD.pop(path)[0].close()

    @contextmanager
    def _gate(self) -> Iterator[None]:
        """Keeps the reading and making of claims apart. Nothing waits long for a process that stopped in here."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with _THREADS, (self._folder / "gate").open("a") as gate:
            deadline = time.monotonic() + _GATE_SECONDS
            while not _lock(gate) and time.monotonic() < deadline:
                time.sleep(0.005)
            yield

    def _living(self) -> dict[Path, dict[str, Any]]:
        """Removes the claims of the dead."""
        found = {}
        for path in set(self._folder.glob("*.lock")) - self._own:
            if path in _HELD:
                found[path] = _HELD[path][1]
                continue
            with suppress(FileNotFoundError, ValueError), path.open("r+") as file:
                if _lock(file):
                    path.unlink()
                else:
                    found[path] = {}
                    found[path] = json.load(file)
        return found

    def _has_been_silent(self, path: Path) -> bool:
        """By this process's own clock, as another machine's may differ."""
        with suppress(FileNotFoundError):
            touched = path.stat().st_mtime_ns
            if path not in self._silent or self._silent[path][0] != touched:
                self._silent[path] = touched, time.monotonic()
            return time.monotonic() - self._silent[path][1] > PATIENCE
        return False

    def _beat(self) -> None:
        while not self._closed.wait(HEARTBEAT):
            for path in list(self._own):
                with suppress(OSError):
                    os.utime(path)
