"""A forked process that trains members one after another, and what it tells its parent.

A fork has the user's functions, data and settings as they are, with nothing pickled or imported again.
"""

from __future__ import annotations

import ctypes
import gc
import io
import multiprocessing
import os
import pickle
import platform
import random
import signal
import sys
import time
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from ..._utils.mutation import MutationWatch
from ..errors import UnsupportedByEngine, explain
from ..trainer import BlockTraining

REPORT_SECONDS = 0.1
# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


class Member:
    """One that has been built, with the global generators as the loop would find them at its next step."""

    def __init__(self, training: BlockTraining) -> None:
        self.training = training
        self.number = training.block.members.start
        self._torch_state = torch.get_rng_state()
        self._numpy_state = np.random.get_state()
        self._python_state = random.getstate()

    def restore_generators(self) -> None:
        torch.set_rng_state(self._torch_state)
        np.random.set_state(self._numpy_state)
        random.setstate(self._python_state)


@dataclass(frozen=True, kw_only=True)
class Report:
    """How far a member is. ``results`` come when it has finished, and ``state`` when that was asked for."""

    member: int
    step: int
    results: dict[str, Tensor] | None
    state: dict[str, Any] | None
    stdout: str
    stderr: str
    warned: list[tuple[str, type[Warning], str, int]]


class WorkerFailed(Exception):
    """It raised an error, which the message gives in one line, or it died."""


class Worker:
    """The parent's handle. With ``final_states``, each member's results come with its state."""

    def __init__(
        self, members: Sequence[Member], watch: MutationWatch, siblings: Iterable[Worker], *, final_states: bool
    ) -> None:
        self.last_member = members[-1].number
        self.connection, theirs = multiprocessing.Pipe()
        self._status: int | None = None
        # They stay blocked in the fork: Ctrl-C and a batch system's SIGTERM are for the parent, which saves first.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*fork")  # of other threads, which the fork never uses
                # multiprocessing's child would first close stdin, and hang if another thread was reading it.
                self._pid = os.fork()
            if self._pid == 0:
                try:
                    for worker in (self, *siblings):  # so that it sees the end of its pipe if the parent dies
                        worker.connection.close()
                    _Child(theirs, watch, final_states).run(members)
                finally:
                    os._exit(1)
        except OSError as error:
            raise UnsupportedByEngine(f"no process can be started: {error}") from error
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def ask_for_state(self) -> None:
        """It comes with a report after the worker's next step."""
        with suppress(OSError):  # ``receive`` says why
            self.connection.send_bytes(b"state")

    def receive(self) -> Report:
        try:
            message: Report | Exception = pickle.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            self.close()
            raise WorkerFailed(f"a worker ended with the status {self._status}") from None
        if isinstance(message, Exception):
            raise message
        return message

    def close(self) -> None:
        if self._status is None:
            self._status = 0
            with suppress(ProcessLookupError, ChildProcessError):  # where SIGCHLD is ignored
                os.kill(self._pid, signal.SIGKILL)
                self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        self.connection.close()


class _Child:
    def __init__(self, connection: Connection, watch: MutationWatch, final_states: bool) -> None:
        self._connection = connection
        self._watch = watch
        self._final_states = final_states
        self._stdout = io.StringIO()
        self._stderr = io.StringIO()
        self._warned: list[warnings.WarningMessage] = []

    def run(self, members: Sequence[Member]) -> None:
        gc.freeze()  # collecting the parent's garbage would run its finalizers twice, and copy its pages
        sys.stdin = io.StringIO()
        sys.stdout = self._stdout
        sys.stderr = self._stderr
        with suppress(EOFError, OSError):  # the parent is gone
            try:
                self._train_all(members)
            except UnsupportedByEngine as refusal:
                self._send(refusal)
            except BaseException as error:
                self._send(WorkerFailed(explain(error)))
            while True:  # until the parent, having read all, ends this process
                self._connection.recv_bytes()

    def _train_all(self, members: Sequence[Member]) -> None:
        # OpenMP's threads do not survive a fork, and a second one would be waited for for ever.
        torch.set_num_threads(1)
        threadpool_limits(1)
        _keep_freed_memory()
        with warnings.catch_warnings(record=True) as self._warned:
            for member in members:
                self._train(member)

    def _train(self, member: Member) -> None:
        training = member.training
        member.restore_generators()
        reported_at = None
        while not training.finished:
            training.advance()
            asked = not training.finished and self._connection.poll()
            if asked:
                self._connection.recv_bytes()
            # The first step's check saves work that would be thrown away.
            if training.finished or asked or reported_at is None:
                check_unchanged(self._watch)
            elif time.monotonic() < reported_at + REPORT_SECONDS:
                continue
            self._report(member, with_state=asked or (training.finished and self._final_states))
            reported_at = time.monotonic()
        del member.training  # its optimizer's state

    def _report(self, member: Member, *, with_state: bool) -> None:
        training = member.training
        report = Report(
            member=member.number,
            step=training.step,
            results=training.results() if training.finished else None,
            state=training.state_dict() if with_state else None,
            stdout=_drain(self._stdout),
            stderr=_drain(self._stderr),
            warned=[(str(w.message), w.category, w.filename, w.lineno) for w in self._warned],
        )
        self._warned.clear()
        self._send(report)

    def _send(self, message: Report | Exception) -> None:
        # The connection's own pickler would pass tensors in shared memory, of which containers have little.
        self._connection.send_bytes(pickle.dumps(message))


def check_unchanged(watch: MutationWatch) -> None:
    """In a fork, the change would reach neither the caller nor the other workers."""
    if (path := watch.first_change()) is not None:
        raise UnsupportedByEngine(f"building or training a member changes {path!r}, which all members share")


def _drain(stream: io.StringIO) -> str:
    text = stream.getvalue()
    stream.seek(0)
    stream.truncate()
    return text


def _keep_freed_memory() -> None:
    """glibc returns large blocks to the system, so each step would fault its tensors in again. It cannot be undone."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
