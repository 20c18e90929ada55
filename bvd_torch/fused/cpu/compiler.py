"""Compiling a routine with Numba, once for each target, and keeping it on disk."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from .target import Target, processor
from .values import BUILDER, INT64, TARGET, Pointer

Program = Callable[[Pointer], None]

# Numba pickles what a cached function closes over, so that function holds only a key to this.
_PROGRAMS: dict[str, tuple[Program, Target]] = {}


@intrinsic(prefer_literal=True)
def _run(_: Any, key: Any, record: Any) -> Any:
    program, target = _PROGRAMS[key.literal_value]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(record)(context, builder, arguments[1])
        BUILDER.set(builder)
        TARGET.set(target)
        program(Pointer(array.data, INT64))

    return numba.void(key, record), generate


@cache
def compiled(program: Program, target: Target) -> Callable[[np.ndarray], None]:
    """``program`` as a function of a packed record, which runs without the GIL."""
    key = f"{program.__name__}_{_digest(target)}"
    _PROGRAMS[key] = program, target

    def entry(record: np.ndarray) -> None:
        _run(key, record)  # type: ignore[call-arg]

    # Numba names its files after the function, and numbers the variants in them without a lock. With a name for each
    # variant, processes that compile at the same time can only write the same code to the same file.
    entry.__qualname__ = key
    signature = numba.void(numba.int64[::1])
    try:
        return numba.njit(signature, nogil=True, cache=True)(entry)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):  # no folder is writable, or a file is damaged
        return numba.njit(signature, nogil=True)(entry)


def _digest(target: Target) -> str:
    """Numba notices changes to this file alone, but the code comes from the whole package."""
    here = Path(__file__).parent
    digest = hashlib.sha256(repr((target, processor(), numba.__version__)).encode())
    for source in [*sorted(here.glob("*.py")), here.parent / "spec.py"]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
