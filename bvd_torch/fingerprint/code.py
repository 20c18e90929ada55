"""What a function's bytecode does, and which outside values it reads."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from .trees import digest

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME"}
_CLOSURE_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_CONSTANT_LOADS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
_CLOCKS = {"time", "perf_counter", "monotonic", "process_time", "now"}

Instructions = list[dis.Instruction]


@dataclass(frozen=True)
class Access:
    """``.key`` for the kind "attribute", ``[key]`` for "item", and ``.get(key)`` for "get"."""

    kind: str
    key: Any


@dataclass(frozen=True)
class Read:
    """A variable from outside, and what is taken from it. Without ``is_input``, this use cannot act on a result."""

    name: str
    is_global: bool
    accesses: tuple[Access, ...]
    is_input: bool


@dataclass(frozen=True)
class Import:
    """An import statement inside a function. ``names`` is empty for a plain ``import``."""

    module: str
    level: int
    names: tuple[str, ...]


def _instructions(code: CodeType) -> Instructions:
    return [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@lru_cache(maxsize=4096)
def instructions_digest(code: CodeType) -> str:
    """A hash that comments, docstrings, line breaks and the file's place do not change."""
    steps = _instructions(code)
    offsets = [step.offset for step in steps]

    def argument(step: dis.Instruction) -> str:
        if isinstance(step.argval, CodeType):
            return instructions_digest(step.argval)
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            return str(sum(offset < step.argval for offset in offsets))
        if step.opname == "KW_NAMES":  # Python 3.11 does not resolve this constant
            return repr(code.co_consts[step.arg or 0])
        return repr(sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval)

    return digest([(step.opname, argument(step)) for step in steps])


@lru_cache(maxsize=4096)
def code_digest(code: CodeType) -> str:
    """The instructions name a parameter but not its position, so the signatures count too."""
    return digest([instructions_digest(code), *map(inspect.getargs, _with_nested(code))])


@lru_cache(maxsize=4096)
def words(code: CodeType) -> frozenset[str]:
    """Its names, attributes and string constants."""
    found: set[str] = set()
    for part in _with_nested(code):
        found.update(part.co_names)
        for constant in part.co_consts:
            items = constant if isinstance(constant, tuple | frozenset) else (constant,)
            found.update(item for item in items if isinstance(item, str))
    return frozenset(found)


@lru_cache(maxsize=4096)
def imports(code: CodeType) -> tuple[Import, ...]:
    found = []
    for steps in map(_instructions, _with_nested(code)):
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                found.append(Import(step.argval, level=steps[at - 2].argval, names=steps[at - 1].argval or ()))
    return tuple(found)


@lru_cache(maxsize=4096)
def reads(code: CodeType) -> tuple[Read, ...]:
    """In the order of the code, those of nested functions included."""
    steps = _instructions(code)
    targets = _assignment_targets(steps)
    found: list[Read] = []
    for at, step in enumerate(steps):
        if isinstance(step.argval, CodeType):
            found += reads(step.argval)
        elif step.opname in _GLOBAL_LOADS | _CLOSURE_LOADS:
            accesses, end = _accesses(steps, at + 1)
            is_input = not (_beginning(step) in targets or _is_start_time(steps, at, end))
            found.append(Read(step.argval, step.opname in _GLOBAL_LOADS, accesses, is_input))
    return tuple(dict.fromkeys(found))


def _accesses(steps: Instructions, at: int) -> tuple[tuple[Access, ...], int]:
    """Those that begin at the instruction ``at``, and the instruction after them."""
    found: list[Access] = []
    while at + 1 < len(steps):
        step = steps[at]
        following = steps[at + 1]
        if step.opname in _ATTRIBUTE_LOADS:
            if step.argval == "get" and _is_first_argument(steps, at + 1):
                return (*found, Access("get", following.argval)), at + 1
            found.append(Access("attribute", step.argval))
            at += 1
        elif step.opname in _CONSTANT_LOADS and (following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"):
            found.append(Access("item", step.argval))
            at += 2
        else:
            break
    return tuple(found), at


def _is_first_argument(steps: Instructions, at: int) -> bool:
    """Whether a string constant stands there, followed by the call or by a constant default and the call."""
    if steps[at].opname != "LOAD_CONST" or not isinstance(steps[at].argval, str):
        return False
    after = steps[at + 2] if steps[at + 1].opname in _CONSTANT_LOADS else steps[at + 1]
    return after.opname in ("PRECALL", "CALL")


def _assignment_targets(steps: Instructions) -> set[tuple[int | None, int | None]]:
    """Where in the source they begin, as in ``x.last = 1`` or ``x["calls"] += 1``, which make no use of ``x``."""
    stores = {_beginning(step) for step in steps if step.opname.startswith("STORE_")}
    calls = {_beginning(step) for step in steps if step.opname.startswith("CALL")}
    return {place for place in stores - calls if place is not None and None not in place}


def _beginning(step: dis.Instruction) -> tuple[int | None, int | None] | None:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _is_start_time(steps: Instructions, start: int, end: int) -> bool:
    """As in ``time.time() - started``, which differs in every run."""
    if end >= len(steps) or steps[end].argrepr != "-" or steps[start - 1].opname != "CALL":
        return False
    before = [step for step in steps[:start] if step.opname not in ("CALL", "PRECALL", "PUSH_NULL")]
    return before[-1].opname != "LOAD_CONST" and before[-1].argval in _CLOCKS


def closure(function: FunctionType) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            cells[name] = cell.cell_contents
    return cells
