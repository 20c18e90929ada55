"""A progress bar on stderr that does not flood a log file."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from tqdm import tqdm

_TICKS = 10_000


class _Logged(tqdm):
    @staticmethod
    def status_printer(file: TextIO) -> Callable[[str], None]:
        """Print a line for each update, as a file cannot draw over the last."""
        return lambda text: print(text, end="\n" * bool(text), file=file, flush=True)


class Progress:
    """A count of ``total`` units of work, in shares of any size."""

    def __init__(self, bar: tqdm, total: int, logged: bool) -> None:
        self._bar = bar
        self._total = total
        self._done = 0.0
        self._logged = logged

    def advance(self, share: float) -> None:
        self._done += share
        ticks = min(_TICKS, round(_TICKS * self._done / self._total)) - self._bar.n
        if ticks and self._bar.update(ticks) and self._logged:  # a log gets a few dozen lines a day
            self._bar.mininterval = min(1.3 * self._bar.mininterval, 1800)

    def say(self, text: str) -> None:
        if not self._bar.disable:
            self._bar.write(text, file=sys.stderr)

    def label(self, text: str) -> None:
        self._bar.set_description_str(text, refresh=False)


@contextmanager
def progress_bar(label: str, total: int, shown: bool) -> Iterator[Progress]:
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"
    logged = sys.stderr is None or not sys.stderr.isatty()
    pace = {"mininterval": 10.0 if logged else 0.2, "maxinterval": 3600, "miniters": 1, "smoothing": 0.05}
    with (_Logged if logged else tqdm)(desc=label, total=_TICKS, disable=not shown, bar_format=layout, **pace) as bar:
        yield Progress(bar, total, logged)
