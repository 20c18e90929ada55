"""What a function's bytecode does, and which outside values it reads."""

from __future__ import annotations

import dis
import inspect
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from .trees import digest

# A name, then the attributes and constant keys taken from it: args.lr is ("args", ("attribute", "lr")).
Chain = tuple[str, tuple[tuple[str, Any], ...]]

_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}


@lru_cache(maxsize=4096)
def is_library(file: str | None) -> bool:
    """Whether code in ``file`` is an installed package's, and so known by name and not by content."""
    if file is None:
        return False
    path = Path(file)
    return (
        file.startswith("<frozen")
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or path.is_relative_to(sysconfig.get_path("stdlib"))
        or path.is_relative_to(Path(__file__).parents[1])
    )


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]


@lru_cache(maxsize=4096)
def code_digest(code: CodeType) -> str:
    """A hash that comments, docstrings, line breaks and the file's place do not change."""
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

    return digest([(step.opname, argument(step)) for step in steps])


@lru_cache(maxsize=4096)
def _chains(code: CodeType) -> tuple[Chain, ...]:
    steps = _instructions(code)
    found: list[Chain] = []
    for at, step in enumerate(steps):
        if isinstance(step.argval, CodeType):
            found += _chains(step.argval)
        elif step.opname in _LOADS:
            found.append((step.argval, tuple(_accesses(steps, at + 1))))
    return tuple(dict.fromkeys(found))


def _accesses(steps: list[dis.Instruction], at: int) -> Iterator[tuple[str, Any]]:
    while at + 1 < len(steps):
        step, following = steps[at], steps[at + 1]
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield "attribute", step.argval
            at += 1
        elif step.opname in _CONSTANTS and (following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"):
            yield "item", step.argval
            at += 2
        else:
            return


def closure(function: FunctionType) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            cells[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return cells


def captured(function: FunctionType) -> dict[str, Any]:
    """The globals and closure values that a function reads, by the expression that reads them.

    Only the part that is read counts: ``args.lr`` does not capture ``args.out``.
    """
    cells, values = closure(function), {}
    for name, accesses in _chains(function.__code__):
        scope = cells if name in function.__code__.co_freevars else function.__globals__
        if name not in scope or name == "__file__":
            continue
        value = scope[name]
        for kind, key in accesses:
            if kind == "item" and isinstance(value, dict) and key in value:
                name, value = f"{name}[{key!r}]", value[key]
            elif kind == "attribute" and not inspect.isroutine(value):
                try:
                    name, value = f"{name}.{key}", getattr(value, key)
                except Exception:  # a property may raise anything, on a path that the function never takes
                    break
            else:
                break
        values[name] = value
    return values
