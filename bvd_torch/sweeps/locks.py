"""Which process trains which shard of a folder.

A task's lock is the operating system's, so it ends with its process. Locks only save work: a shard is written whole
and is the same whoever trains it, so a file system without locks costs time and no results.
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
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

# A holder touches its notes this often, and a lock with no heartbeat for STALE_SECONDS is taken over.
HEARTBEAT_SECONDS = 10.0
STALE_SECONDS = 120.0
_GATE_SECONDS = 10.0
_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

Note = dict[str, Any]


class TaskLocks:
    """The locks of one sweep. Beside ``NAME.lock`` is its holder's ``NAME.json``, as Windows cannot read the first."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "locks"
        self._held: dict[str, BaseFileLock] = {}
        self._last_heartbeats: dict[str, tuple[int, float]] = {}
        self._closed = threading.Event()
        self._heartbeat: threading.Thread | None = None

    def acquire(self, name: str, note: Note) -> tuple[bool, list[Note]]:
        """Tell whether to train the shard ``name``, and return the notes of the locks that other sweeps hold."""
        self._folder.mkdir(exist_ok=True)
        with self._gate():
            others = self._held_by_others()
            notes = [other for other in map(self._read_note, others) if other is not None]
            lock = None if name in others else self._try_lock(f"{name}.lock")
            if lock is None:
                return self._is_stale(name), notes
            self._held[name] = lock
            self._note_path(name).write_text(json.dumps(note))
        if self._heartbeat is None:
            self._heartbeat = threading.Thread(target=self._beat, daemon=True)
            self._heartbeat.start()
        return True, notes

    def holds(self, name: str) -> bool:
        return name in self._held

    def release(self, name: str) -> None:
        if name not in self._held:
            return
        lock = self._held.pop(name)
        try:
            with suppress(OSError), self._gate():  # the folder may be gone, or its disk full
                self._remove(name, lock)
        finally:
            lock.release()

    def close(self) -> None:
        self._closed.set()
        for name in list(self._held):
            self.release(name)

    def _try_lock(self, file_name: str, seconds: float = 0.0) -> BaseFileLock | None:
        """Take a lock, or return None if another sweep holds it. Whoever may write the folder may take it."""
        mode = self._folder.stat().st_mode & 0o666
        # Where there is no flock, as on Lustre, filelock would use marker files, which outlive a killed job.
        lock = FileLock(self._folder / file_name, mode=mode, thread_local=False, fallback_to_soft=False)
        try:
            lock.acquire(timeout=seconds, poll_interval=0.005)
        except Timeout:
            return None
        except NotImplementedError:  # how filelock reports a file system without locks
            pass
        except OSError as error:
            if error.errno not in _NO_LOCKS_HERE:
                raise
        return lock

    @contextmanager
    def _gate(self) -> Iterator[None]:
        """Let one process at a time read, make or remove locks. None waits long for one that froze in here."""
        gate = self._try_lock("gate", _GATE_SECONDS)
        try:
            yield
        finally:
            if gate is not None:
                gate.release()

    def _held_by_others(self) -> list[str]:
        """List the locks of other sweeps, and remove the files that dead processes left."""
        names = {path.stem for path in self._folder.iterdir() if path.suffix in (".lock", ".json")}
        held = []
        for name in names - self._held.keys():
            if (lock := self._try_lock(f"{name}.lock")) is None:
                held.append(name)
            else:
                self._remove(name, lock)
        return held

    def _remove(self, name: str, lock: BaseFileLock) -> None:
        lock.release()  # first, as Windows cannot remove an open file
        for path in (self._note_path(name), Path(lock.lock_file)):
            with suppress(OSError):
                path.unlink()

    def _note_path(self, name: str) -> Path:
        return self._folder / f"{name}.json"

    def _read_note(self, name: str) -> Note | None:
        with suppress(FileNotFoundError, ValueError):
            note: Note = json.loads(self._note_path(name).read_bytes())
            return note
        return None

    def _is_stale(self, name: str) -> bool:
        """Tell whether a heartbeat has stopped, by this process's own clock, as another machine's may differ."""
        try:
            heartbeat = self._note_path(name).stat().st_mtime_ns
        except FileNotFoundError:
            heartbeat = 0
        if name not in self._last_heartbeats or self._last_heartbeats[name][0] != heartbeat:
            self._last_heartbeats[name] = heartbeat, time.monotonic()
        return time.monotonic() - self._last_heartbeats[name][1] > STALE_SECONDS

    def _beat(self) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS):
            for name in list(self._held):
                with suppress(OSError):
                    os.utime(self._note_path(name))
