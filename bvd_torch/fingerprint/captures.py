"""The values that a function takes from its closure, its globals and the modules that it imports."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import sys
from collections import defaultdict, deque
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

from .._utils.origin import is_library_file, is_user_code
from . import code

_COLLECTING = {"append", "appendleft", "extend", "add"}


def captured(function: FunctionType) -> dict[str, Any]:
    """By the expression that reads each. Only the part that is read counts: ``args.lr`` leaves ``args.out`` out."""
    cells = code.closure(function)
    values: dict[str, Any] = {}
    for read in code.reads(function.__code__):
        scope = function.__globals__ if read.is_global else cells
        if read.is_input and read.name in scope and read.name not in ("__file__", "__name__"):
            values |= _follow(read.name, scope[read.name], read.accesses)
    for statement in code.imports(function.__code__):
        values |= _imported(statement, function.__globals__.get("__package__"))
    return values


def _follow(name: str, value: Any, accesses: tuple[code.Access, ...]) -> dict[str, Any]:
    """The expression as far as it can be evaluated safely, with its value; nothing for a log that only grows."""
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


def _only_collects(value: Any, accesses: tuple[code.Access, ...]) -> bool:
    """As in ``losses.append(x)``, or ``history["loss"].append(x)`` before that list exists."""
    if accesses[-1].kind != "attribute" or accesses[-1].key not in _COLLECTING:
        return False
    if isinstance(value, defaultdict):
        return len(accesses) == 2 and value.default_factory in (list, set, deque)
    return len(accesses) == 1 and isinstance(value, list | set | deque)


def _imported(statement: code.Import, package: str | None) -> dict[str, Any]:
    """From the user's own modules, which are imported now if need be. A library's names are in the code."""
    if not statement.level and not _is_users_package(statement.module.partition(".")[0]):
        return {}
    try:
        module = importlib.import_module("." * statement.level + statement.module, package)
        values = {name: _attribute_or_submodule(module, name) for name in statement.names}
    except Exception:  # the function may catch this, or never get there
        return {}
    return {f"{statement.module}.{name}": value for name, value in values.items()} or {statement.module: module}


def _attribute_or_submodule(module: ModuleType, name: str) -> Any:
    return getattr(module, name) if hasattr(module, name) else importlib.import_module(f"{module.__name__}.{name}")


def _is_users_package(name: str) -> bool:
    if isinstance(module := sys.modules.get(name), ModuleType):
        return is_user_code(module)
    spec = None if name in sys.stdlib_module_names else importlib.util.find_spec(name)
    if spec is None:
        return False
    files = [spec.origin] if spec.origin else [f"{path}/__init__.py" for path in spec.submodule_search_locations or ()]
    return not any(map(is_library_file, files))
