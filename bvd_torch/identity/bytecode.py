"""What a function's bytecode is, and which outside values it reads."""

from __future__ import annotations

import dis
import hashlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME"}
_CLOSURE_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_CONSTANT_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
# The body of a class stores these constants, which a comment or a docstring changes.
_NOTES_ON_A_CLASS = ("__doc__", "__firstlineno__", "__static_attributes__")

Instructions = list[dis.Instruction]


@dataclass(frozen=True)
class Access:
    """``.key`` for the kind "attribute", ``[key]`` for "item", and ``.get(key)`` for "get"."""

    kind: str
    key: Any


@dataclass(frozen=True)
class Read:
    """A variable from outside a function, and what is taken from it."""

    name: str
    is_global: bool
    accesses: tuple[Access, ...]


def _instructions(code: CodeType) -> Instructions:
    steps: Instructions = []
    for step in dis.get_instructions(code):
        if step.opname == "STORE_NAME" and step.argval in _NOTES_ON_A_CLASS:
            steps.pop()
        elif step.opname not in ("NOP", "EXTENDED_ARG"):
            steps.append(step)
    return steps


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@lru_cache(maxsize=4096)
def code_digest(code: CodeType) -> str:
    """Hash the instructions and the signature. Comments, docstrings, line breaks and the file's place do not count."""
    steps = _instructions(code)
    offsets = [step.offset for step in steps]

    def argument(step: dis.Instruction) -> str:
        if isinstance(step.argval, CodeType):
            return code_digest(step.argval)
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            return str(sum(offset < step.argval for offset in offsets))
        if step.opname == "KW_NAMES":  # Python 3.11 does not resolve this constant
            return repr(code.co_consts[step.arg or 0])
        return repr(sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval)

    text = ascii((tuple(inspect.getargs(code)), [(step.opname, argument(step)) for step in steps]))
    return hashlib.sha256(text.encode()).hexdigest()


@lru_cache(maxsize=4096)
def words(code: CodeType) -> frozenset[str]:
    """Return the names, attributes and string constants in the code."""
    found: set[str] = set()
    for part in _with_nested(code):
        found.update(part.co_names)
        for constant in part.co_consts:
            items = constant if isinstance(constant, tuple | frozenset) else (constant,)
            found.update(item for item in items if isinstance(item, str))
    return frozenset(found)


@lru_cache(maxsize=4096)
def names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the globals and the attributes that the code reads or writes."""
    steps = [step for part in _with_nested(code) for step in _instructions(part) if step.opcode in dis.hasname]
    variables = {step.argval for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    attributes = {step.argval for step in steps if step.opname.endswith(("_ATTR", "_METHOD"))}
    return tuple(sorted(variables)), tuple(sorted(attributes))


@lru_cache(maxsize=4096)
def imports(code: CodeType) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """Return the module of each import statement, with leading dots, and the names that are taken from it."""
    return tuple(
        ("." * steps[at - 2].argval + step.argval, steps[at - 1].argval or ())
        for steps in map(_instructions, _with_nested(code))
        for at, step in enumerate(steps)
        if step.opname == "IMPORT_NAME"
    )


@lru_cache(maxsize=4096)
def reads(code: CodeType) -> tuple[Read, ...]:
    """Return what the code and its nested functions read. An assignment such as ``x["calls"] += 1`` reads nothing."""
    steps = _instructions(code)
    stores = {_beginning(step) for step in steps if step.opname.startswith("STORE_")}
    targets = stores - {_beginning(step) for step in steps if step.opname.startswith("CALL")} - {(None, None)}
    found: list[Read] = []
    for at, step in enumerate(steps):
        if isinstance(step.argval, CodeType):
            found += reads(step.argval)
        elif step.opname in _GLOBAL_LOADS | _CLOSURE_LOADS and _beginning(step) not in targets:
            found.append(Read(step.argval, step.opname in _GLOBAL_LOADS, tuple(_accesses(steps, at + 1))))
    return tuple(dict.fromkeys(found))


def _beginning(step: dis.Instruction) -> tuple[int | None, int | None]:
    place = step.positions
    return (None, None) if place is None or place.col_offset is None else (place.lineno, place.col_offset)


def _accesses(steps: Instructions, at: int) -> Iterator[Access]:
    """Yield the chain of attributes and constant items that begins at the instruction ``at``."""
    while at + 1 < len(steps):
        step, following = steps[at : at + 2]
        if step.opname in _ATTRIBUTE_LOADS and step.argval == "get" and _is_first_argument(steps, at + 1):
            yield Access("get", following.argval)
            return
        if step.opname in _ATTRIBUTE_LOADS:
            yield Access("attribute", step.argval)
            at += 1
        elif step.opname in _CONSTANT_LOADS and (following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"):
            yield Access("item", step.argval)
            at += 2
        else:
            return


def _is_first_argument(steps: Instructions, at: int) -> bool:
    """Tell whether a string constant stands there, followed by the call or by a constant default and the call."""
    if steps[at].opname != "LOAD_CONST" or not isinstance(steps[at].argval, str):
        return False
    after = steps[at + 2] if steps[at + 1].opname in _CONSTANT_LOADS else steps[at + 1]
    return after.opname in ("PRECALL", "CALL")
