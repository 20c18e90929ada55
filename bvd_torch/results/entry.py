"""A run's place on a grid: what a sweep stores, and what tables and figures read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .run import Run


@dataclass(frozen=True)
class Entry:
    """A grid point with a way to get its run, or with the reason that it has none."""

    point: Mapping[str, Any]
    load: Callable[[], Run] | None
    failure: str | None = None
