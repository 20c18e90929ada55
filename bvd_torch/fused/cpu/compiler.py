"""Compiling an instruction, once for each target and for all shapes.

An instruction is a function that emits code (see ``emit``). Python passes it numbers, addresses and tables, alone or
in tuples, which are packed into 64-bit words and reach it as ``Value`` and ``Pointer`` objects. A function or a string
among the arguments reaches it as it is, and makes a variant that is compiled apart.
"""

from __future__ import annotations

import ctypes
import hashlib
import struct
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .values import BUILDER, BYTE, FLOAT64, INT32, INT64, TARGET, Pointer, Target, Value, processor, real

# The types of arguments that are one thing in Python and another in the emitted code.
Int: TypeAlias = Any
Real: TypeAlias = Any
Reals: TypeAlias = Any
Table: TypeAlias = Any

Instruction = Callable[..., None]


class Address(NamedTuple):
    """A place in a thread's working memory or in a member's state, counted in floats from the start of a buffer."""

    buffer: Any
    offset: int = 0

    def __add__(self, floats: int) -> Address:  # type: ignore[override]
        return Address(self.buffer, self.offset + floats)


def flatten(argument: Any, words: list[Any]) -> Any:
    """Append an argument's words, with addresses and arrays left as they are, and return its signature."""
    if isinstance(argument, Address | np.ndarray):
        words.append(argument)
        return Address if isinstance(argument, Address) else argument.dtype
    if isinstance(argument, tuple):
        return type(argument), *(flatten(field, words) for field in argument)
    if isinstance(argument, float):
        words.append(struct.unpack("q", struct.pack("d", argument))[0])
        return float
    if isinstance(argument, int):
        words.append(int(argument))
        return int
    return argument


def unflatten(signature: Any, words: Iterator[Value], memories: Pointer) -> Any:
    """Read an argument in the emitted code. An address has the number of its memory in its lowest bit."""
    if isinstance(signature, tuple):
        fields = [unflatten(field, words, memories) for field in signature[1:]]
        return getattr(signature[0], "_make", tuple)(fields)
    if isinstance(signature, np.dtype):
        element = real() if signature.kind == "f" else {1: BYTE, 4: INT32, 8: INT64}[signature.itemsize]
        return Pointer.at(next(words), element)
    if signature is Address:
        word = next(words)
        return Pointer.at(memories[word & 1], real()) + (word >> 1)
    if signature is float:
        return next(words).view(FLOAT64).to(real())
    return next(words) if signature is int else signature


def words_at(pointer: Pointer) -> Iterator[Value]:
    return (pointer[index] for index in range(2**31))


def pack(words: list[Any]) -> np.ndarray:
    """Pack words into an array. It holds the addresses of the arrays among them, which must outlive its use."""
    return np.array([word.ctypes.data if isinstance(word, np.ndarray) else word for word in words], np.int64)


def call_now(instruction: Instruction, target: Target, *arguments: Any) -> None:
    """Run an instruction without the GIL. It gets its own arguments as the words of the call."""
    words: list[Any] = []
    function = compiled(instruction, flatten(arguments, words), target)
    packed = pack(words)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(function.address)(packed.ctypes.data, packed.ctypes.data)


@cache
def compiled(instruction: Instruction, signature: Any, target: Target) -> Any:
    """Compile a C function of two pointers: to the words of the whole call, and to the instruction's own."""
    from .numba_cache import VERSION, cached_function

    described = repr((_describe((instruction, signature)), target, processor(), VERSION))
    key = f"{instruction.__name__}_{hashlib.sha256(described.encode() + _sources()).hexdigest()[:16]}"
    return cached_function(key, partial(_emit, instruction, signature, target))


def _emit(instruction: Instruction, signature: Any, target: Target, builder: Any, call: Any, words: Any) -> None:
    BUILDER.set(builder)
    TARGET.set(target)
    instruction(Pointer(call, INT64), *unflatten(signature, words_at(Pointer(words, INT64)), Pointer(call, INT64)))


def _describe(signature: Any) -> Any:
    """Name functions and types in a way that is the same in every process."""
    if isinstance(signature, tuple):
        return tuple(map(_describe, signature))
    return f"{signature.__module__}.{signature.__qualname__}" if callable(signature) else str(signature)


@cache
def _sources() -> bytes:
    """Hash all the sources that code is emitted from, since Numba notices changes to one file alone."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()
