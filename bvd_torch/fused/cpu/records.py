"""Arguments of the generated code. A record is a named tuple that Python packs and a routine unpacks."""

from __future__ import annotations

import struct
from functools import cache
from typing import Annotated, Any, TypeVar, get_type_hints

import numpy as np

from .values import FLOAT64, INT32, INT64, Pointer, Value, real

# A field is a number or a contiguous array in Python, and a Value or a Pointer in a routine.
Int = Annotated[Any, "int"]
Real = Annotated[Any, "real"]
Reals = Annotated[Any, "reals"]
Int32s = Annotated[Any, "int32s"]
Int64s = Annotated[Any, "int64s"]

Record = TypeVar("Record", bound=tuple[Any, ...])


@cache
def _kinds(record_type: type) -> list[str]:
    return [hint.__metadata__[0] for hint in get_type_hints(record_type, include_extras=True).values()]


def pack(record: tuple[Any, ...]) -> np.ndarray:
    """A 64-bit word for each field. It holds the arrays' addresses, so the record must outlive its use."""
    layout = "".join("d" if kind == "real" else "q" for kind in _kinds(type(record)))
    words = (field.ctypes.data if isinstance(field, np.ndarray) else field for field in record)
    return np.frombuffer(bytearray(struct.pack(layout, *words)), np.int64)


def unpack(record_type: type[Record], words: Pointer, place: Value | int = 0) -> Record:
    """The record at ``place`` in a table of them."""
    kinds = _kinds(record_type)
    words += place * len(kinds)
    elements = {"reals": real(), "int32s": INT32, "int64s": INT64}

    def read(word: Value, kind: str) -> Value | Pointer:
        if kind == "real":
            return word.view(FLOAT64).to(real())
        return word if kind == "int" else Pointer.at(word, elements[kind])

    fields: list[Any] = [read(words[index], kind) for index, kind in enumerate(kinds)]
    return record_type(*fields)
