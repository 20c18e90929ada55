"""Limits on size, which are checked before anything large is allocated."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

TEXT_BYTES = 2**30
TEXT_CELLS = 100_000_000
CELLS = 1_000_000_000
# One-hot columns of a nominal column: one that was taken for nominal, and one that was declared so.
GUESSED_LEVELS = 1000
LEVELS = 10_000


def size(count: float) -> str:
    unit, name = next((pair for pair in ((1e12, "TB"), (1e9, "GB")) if count >= pair[0]), (1e6, "MB"))
    return f"{count / unit:,.1f} {name}"


def memory() -> float:
    """The bytes that this machine, or this container, has in all."""
    if not hasattr(os, "sysconf"):
        return float("inf")
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    group = Path("/sys/fs/cgroup/memory.max")
    allowed = group.read_text().strip() if os.access(group, os.R_OK) else ""
    return min(physical, int(allowed)) if allowed.isdigit() else physical


def check_memory(needed: float, what: str, advice: str) -> None:
    if needed > memory():
        raise ValueError(f"{what} would need {size(needed)} of memory, but there are {size(memory())}; {advice}")


def check_disk(needed: float, what: str, folder: Path, advice: str) -> None:
    free = shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free
    if needed > free:
        raise ValueError(f"{what} would need {size(needed)} in {folder}, whose disk has {size(free)} free; {advice}")


def check_cells(cells: int, most: int, source: object) -> None:
    if cells > most:
        raise ValueError(f"{source} has {cells:,} cells, but the limit for its format is {most:,}; use a part of it")
