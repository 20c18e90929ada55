"""Handing emitted code to Numba, which optimises it and keeps it on disk. Importing this loads Numba."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

VERSION = numba.__version__
_WORDS = numba.types.CPointer(numba.int64)

# Numba pickles what a cached function closes over, so that function holds only a key to this.
_EMITTERS: dict[str, Callable[..., None]] = {}


@intrinsic(prefer_literal=True)
def _run(_: Any, key: Any, call: Any, words: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _EMITTERS[key.literal_value](builder, *arguments[1:])

    return numba.void(key, call, words), generate


def cached_function(key: str, emit: Callable[..., None]) -> Any:
    """Load the C function that is stored under ``key``, or compile what ``emit(builder, call, words)`` emits."""
    _EMITTERS[key] = emit

    def entry(call: Any, words: Any) -> None:
        _run(key, call, words)  # type: ignore[call-arg]

    # Numba names its files after the function, and numbers the variants in them without a lock. With a name for each
    # variant, processes that compile at the same time can only write the same code to the same file.
    entry.__qualname__ = key
    signature = numba.void(_WORDS, _WORDS)
    with suppress(RuntimeError, OSError):  # no folder is writable
        try:
            return numba.cfunc(signature, cache=True)(entry)
        except (EOFError, pickle.UnpicklingError):  # a file is damaged
            FunctionCache(entry).flush()
            return numba.cfunc(signature, cache=True)(entry)
    return numba.cfunc(signature)(entry)
