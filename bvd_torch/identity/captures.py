"""The values that a function takes from its closure, its globals and the modules that it imports."""

from __future__ import annotations

import importlib
import inspect
import os
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from types import CellType, FunctionType, ModuleType
from typing import Any

from . import bytecode
from .origin import is_user_code, is_user_package

COLLECTING = {"append", "appendleft", "extend", "add", "write", "writelines", "flush"}


def cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in cells(function).items():
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def global_variables(function: FunctionType) -> list[tuple[str, dict[str, Any], str]]:
    """List the label, scope and name of each global that a function names, also in the user's modules that it names."""
    names, attributes = bytecode.names(function.__code__)
    found = [(name, function.__globals__, name) for name in names]
    for label, module in [*closure(function).items(), *((name, function.__globals__.get(name)) for name in names)]:
        if isinstance(module, ModuleType) and is_user_code(module):
            found += [(f"{label}.{name}", vars(module), name) for name in attributes]
    return found


def variables(function: FunctionType) -> dict[str, Any]:
    """Return every outside variable that a function reads or writes, whole."""
    found = {label: scope[name] for label, scope, name in global_variables(function) if name in scope}
    return closure(function) | found


def inputs(function: FunctionType) -> dict[str, Any]:
    """Return what a function reads, by the expression that reads it: ``args.lr`` leaves ``args.out`` out."""
    enclosed = closure(function)
    values: dict[str, Any] = {}
    for read in bytecode.reads(function.__code__):
        scope = function.__globals__ if read.is_global else enclosed
        if read.name in scope and read.name not in ("__file__", "__name__"):
            values |= _follow(read.name, scope[read.name], read.accesses)
    for module, names in bytecode.imports(function.__code__):
        if module.startswith(".") or is_user_package(module.partition(".")[0]):  # a library's names are in the code
            with suppress(Exception):  # the function may catch this, or never get there
                values |= _imported(importlib.import_module(module, function.__globals__.get("__package__")), names)
    return values


def _follow(name: str, value: Any, accesses: tuple[bytecode.Access, ...]) -> dict[str, Any]:
    """Evaluate the expression as far as is safe. A log that only grows gives nothing."""
    for position, access in enumerate(accesses):
        # What a data frame's ``loc`` or a function's attribute holds does not show in it.
        if value is os.environ or inspect.isroutine(value) or hasattr(type(value), "iloc"):
            break
        if _only_collects(value, accesses[position:]):
            return {}
        if access.kind == "attribute":
            try:
                value = getattr(value, access.key)
            except Exception:  # a property may raise anything, on a path that the function never takes
                break
            name = f"{name}.{access.key}"
        elif isinstance(value, Mapping) and access.key in value:
            value = value[access.key]
            name = f"{name}[{access.key!r}]"
        elif access.kind == "get" and type(value) is dict:
            return {}
        else:
            break
    return {name: value}


def _only_collects(value: Any, accesses: tuple[bytecode.Access, ...]) -> bool:
    """Recognise ``losses.append(x)``, and ``history["loss"].append(x)`` before that list exists."""
    if accesses[-1].kind != "attribute" or accesses[-1].key not in COLLECTING:
        return False
    if isinstance(value, defaultdict):
        return len(accesses) == 2 and value.default_factory in (list, set, deque)
    return len(accesses) == 1 and isinstance(value, list | set | deque)


def _imported(module: ModuleType, names: tuple[str, ...]) -> dict[str, Any]:
    found = {}
    for name in names:
        value = getattr(module, name) if hasattr(module, name) else importlib.import_module(f".{name}", module.__name__)
        found[f"{module.__name__}.{name}"] = value
    return found or {module.__name__: module}
