"""What a Dask worker needs before it trains: the data, and two of Dask's habits undone."""

from __future__ import annotations

import ctypes
import os
import platform
import random
import sys
from types import ModuleType

# glibc's numbers for these settings, and the most that it would raise them to by itself.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _MMAP_BYTES = -1, -3, 32 * 2**20


def fetch(name: str) -> bytes:
    """The data set that the scheduler holds under ``name``."""
    from distributed import get_client

    _part_generators()
    _keep_freed_memory()
    content: bytes = get_client().get_dataset(name)
    return content


def _part_generators() -> None:
    """Dask's threads draw from Python's generator while a member trains, which would change the member's own draws
    or pass for one of them. So Dask's modules get a copy of ``random``, with a generator of its own.
    """
    private = ModuleType("random")
    random.__loader__.exec_module(private)  # type: ignore[union-attr]
    copies = {id(random): private, id(random.randint): private.randint}
    for name, module in list(sys.modules.items()):
        if name.startswith(("dask.", "distributed.", "tornado.")):
            vars(module).update({key: copies[id(old)] for key, old in list(vars(module).items()) if id(old) in copies})


def _keep_freed_memory() -> None:
    """Dask starts a worker so that freed memory goes back to the system at once, and every step would then fault
    its tensors in again.
    """
    if os.environ.get("MALLOC_TRIM_THRESHOLD_") == "65536" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MMAP_BYTES)
