"""SIGTERM and Ctrl-C during a sweep."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Stop:
    """While ``patient``, the first signal is only noted, so that a training can save its state."""

    def __init__(self) -> None:
        self.patient = False
        self.number: int | None = None
        self._earlier: dict[int, Any] = {}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        repeated, self.number = self.number == number == signal.SIGINT, number
        if repeated or not self.patient:
            self.obey()

    def obey(self) -> None:
        """End the sweep if a signal came: through the caller's own handler, or with the usual exit status."""
        if self.number is None:
            return
        if callable(earlier := self._earlier[self.number]):
            earlier(self.number, None)
        raise SystemExit(128 + self.number)

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            for caught, handler in self._earlier.items():
                signal.signal(caught, handler)
