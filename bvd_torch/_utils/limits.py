"""Limits on size, which are checked before anything large is allocated."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

TEXT_BYTES = 2**30
TEXT_CELLS = 100_000_000
CELLS = 1_000_000_000
# One-hot columns of a nominal column: one that was taken for nominal, and one that was declared so.
GUESSED_LEVELS = 1000
LEVELS = 10_000


def size(count: float) -> str:
    """Write a number of bytes in MB, GB or TB."""
    unit, name = next((pair for pair in ((1e12, "TB"), (1e9, "GB")) if count >= pair[0]), (1e6, "MB"))
    return f"{count / unit:,.1f} {name}"


@functools.cache
def memory() -> float:
    """Return the bytes that this machine, this container or this Slurm job has in all."""
    if not hasattr(os, "sysconf"):
        return float("inf")
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *cgroup_limits(Path("/"))])


def cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of this process's control group and of those above it, in either version's files."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            own = Path(group.lstrip("/"))
            texts = (_read(root / "sys/fs/cgroup" / mount / level / name) for level in (own, *own.parents))
            yield from (int(text) for text in texts if text.isdigit())


def _read(path: Path) -> str:
    return path.read_text().strip() if os.access(path, os.R_OK) else ""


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
