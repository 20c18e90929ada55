"""SIGTERM and Ctrl-C during a sweep."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class StopSignal:
    """While ``deferred``, the first signal is only recorded, so that a training can save its state.

    A second one of either kind ends the sweep at once.
    """

    def __init__(self) -> None:
        self.deferred = False
        self.received: int | None = None
        self.repeated = False
        self._previous_handlers: dict[int, Any] = {}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.repeated = self.received is not None
        self.received = number
        if self.repeated or not self.deferred:
            self.raise_if_received()

    def raise_if_received(self) -> None:
        """End the sweep through the caller's own handler, or with the usual exit status."""
        if self.received is None:
            return
        if callable(previous := self._previous_handlers[self.received]):
            previous(self.received, None)
        raise SystemExit(128 + self.received)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        self.deferred = True
        try:
            yield
        finally:
            self.deferred = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous_handlers[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            for caught, handler in self._previous_handlers.items():
                signal.signal(caught, handler)
