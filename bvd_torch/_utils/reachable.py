"""What the user's modules and functions can reach: attributes, items, closures and the globals that they name."""

from __future__ import annotations

import dis
import functools
import io
import logging
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from itertools import pairwise
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from . import torch_compat
from .origin import is_user_code

# What a value holds, each with its name there.
Parts = list[tuple[str, Any]]

ATOMS = (type(None), bool, int, float, complex, str, bytes, range, Enum, np.generic, torch.dtype, torch.device)
_OUTPUT_STREAMS = (logging.Logger, io.IOBase, tqdm)
_BOOKKEEPING = {"__dict__", "__weakref__", "__slotnames__", "__annotations__", "__dataclass_fields__", "_abc_impl"}
_COLLECTING = {"append", "appendleft", "extend", "add"}


def parts(value: Any, *, logs: bool = True) -> Parts:
    """With ``logs`` false, a collection that a function only appends to is left out."""
    if isinstance(value, nn.Module):
        return [*torch_compat.module_attributes(value).items(), ("(type)", type(value))]
    if isinstance(value, Tensor):
        return [(f"(hook {number})", hook) for number, hook in enumerate(torch_compat.gradient_hooks(value))]
    if isinstance(value, FunctionType):
        return _function_parts(value, logs)
    if isinstance(value, type):
        return [*_attributes(value), ("(bases)", value.__bases__)] if is_custom(value) else []
    if isinstance(value, MethodType):
        return [("(function)", value.__func__), ("self", value.__self__)]
    if isinstance(value, BuiltinMethodType):
        return [("self", value.__self__)] if logs or value.__name__ not in _COLLECTING else []
    if isinstance(value, functools.partial):
        return [("(function)", value.func), ("args", value.args), *value.keywords.items()]
    if isinstance(value, staticmethod | classmethod):
        return [("(function)", value.__func__)]
    if isinstance(value, property):
        return [("(function)", value.fget)]
    if isinstance(value, weakref.ref):
        return [("(referent)", value())]
    if is_opaque(value):
        return []
    return [*_items(value), *_attributes(value), ("(type)", type(value))]


def is_custom(kind: type) -> bool:
    """Whether a class is the user's, or was made for one module, as a parametrization's is."""
    made_at_run_time = issubclass(kind, nn.Module) and not hasattr(sys.modules.get(kind.__module__), kind.__name__)
    return made_at_run_time or is_user_code(kind)


def is_opaque(value: Any) -> bool:
    """Training cannot change it in a way that acts on a result, or it is no use to look inside."""
    package = str(type(value).__module__).partition(".")[0]
    return isinstance(value, (*ATOMS, *_OUTPUT_STREAMS, ModuleType)) or package in ("bvd_torch", "pandas", "pathlib")


def walk(roots: Parts, parts_of: Callable[[Any], Parts] = parts) -> Iterator[tuple[str, Any, Parts]]:
    """Each object once, nearest first, with its path and its parts."""
    waiting = deque(roots)
    seen: dict[int, Any] = {}  # it holds them, so that no id is used again
    while waiting:
        path, value = waiting.popleft()
        if isinstance(value, ATOMS) or id(value) in seen:
            continue
        seen[id(value)] = value
        held = parts_of(value)
        yield path, value, held
        waiting.extend((join(path, name), part) for name, part in held if not isinstance(part, ATOMS))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _items(value: Any) -> Parts:
    if isinstance(value, dict):
        found: Parts = []
        for position, (key, item) in enumerate(list(value.items())):
            found += (
                [(str(key), item)] if isinstance(key, ATOMS) else [(f"(key {position})", key), (str(position), item)]
            )
        return found
    if isinstance(value, set | frozenset):
        value = sorted(value, key=lambda item: repr(item) if isinstance(item, ATOMS) else "")
    if isinstance(value, list | tuple | deque):
        return [(str(position), item) for position, item in enumerate(value)]
    return []


def _attributes(value: Any) -> Parts:
    own = getattr(value, "__dict__", None)
    found = dict(own) if isinstance(own, Mapping) else {}
    found |= {name: getattr(value, name) for name in slots(value) if hasattr(value, name)}
    return [(name, part) for name, part in found.items() if name not in _BOOKKEEPING]


def slots(value: Any) -> list[str]:
    """The ``__slots__`` of an instance of the user's classes."""
    kinds = [kind for kind in type(value).__mro__ if vars(kind).get("__slots__") and is_user_code(kind)]
    return [name for kind in kinds for name in vars(kind)["__slots__"] if name not in _BOOKKEEPING]


def _function_parts(function: FunctionType, logs: bool) -> Parts:
    if not is_user_code(function):
        if hasattr(function, "__wrapped__"):
            return [("(wrapped)", function.__wrapped__)]
        return cell_values(function) if "<locals>" in function.__qualname__ else []
    found = cell_values(function)
    found += [(label, scope[name]) for label, scope, name in global_variables(function) if name in scope]
    if not logs:
        found = [(name, part) for name, part in found if name not in _only_appended_to(function.__code__)]
    return [
        *found,
        *_attributes(function),
        ("(defaults)", function.__defaults__),
        ("(keywords)", function.__kwdefaults__),
    ]


def cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def cell_values(function: FunctionType) -> Parts:
    found = []
    for name, cell in cells(function).items():
        with suppress(ValueError):  # not assigned yet
            found.append((name, cell.cell_contents))
    return found


def global_variables(function: FunctionType) -> list[tuple[str, dict[str, Any], str]]:
    """The label, scope and name of each global that a function names, also in the user's modules that it names."""
    names, attributes = _names(function.__code__)
    found = [(name, function.__globals__, name) for name in names]
    for label, module in [*cell_values(function), *((name, function.__globals__.get(name)) for name in names)]:
        if isinstance(module, ModuleType) and is_user_code(module):
            found += [(f"{label}.{name}", vars(module), name) for name in attributes]
    return found


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of the functions that it defines too."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals and the attributes that the code names."""
    steps = [step for step in _instructions(code) if step.opcode in dis.hasname]
    names = {step.argval for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))}
    attributes = {step.argval for step in steps if step.opname.endswith(("_ATTR", "_METHOD"))}
    return tuple(sorted(names)), tuple(sorted(attributes))


@functools.lru_cache(maxsize=4096)
def _only_appended_to(code: CodeType) -> frozenset[str]:
    appended: set[str] = set()
    used: set[str] = set()
    for step, following in pairwise(_instructions(code)):
        if step.opname.endswith(("_GLOBAL", "_DEREF")):
            appends = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in _COLLECTING
            (appended if appends else used).add(step.argval)
    return frozenset(appended - used)
