"""A progress bar on stderr that does not flood a log file."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

_TICKS = 10_000


class Progress:
    """Counts ``total`` units of work, in shares of any size."""

    def __init__(self, bar: tqdm, total: int) -> None:
        self._bar, self._total, self._done = bar, total, 0.0

    def advance(self, share: float) -> None:
        self._done += share
        if ticks := min(_TICKS, round(_TICKS * self._done / self._total)) - self._bar.n:
            self._bar.update(ticks)

    def label(self, text: str) -> None:
        self._bar.set_description_str(text, refresh=False)


@contextmanager
def progress_bar(label: str, total: int, shown: bool) -> Iterator[Progress]:
    interval = 0.2 if sys.stderr is not None and sys.stderr.isatty() else 10.0
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"
    with tqdm(desc=label, total=_TICKS, disable=not shown, bar_format=layout, mininterval=interval, miniters=1) as bar:
        yield Progress(bar, total)
