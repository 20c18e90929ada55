"""What an object, a class or a module holds, by name."""

from __future__ import annotations

import dataclasses
import functools
import os
import random
import re
from collections.abc import Iterator
from enum import Enum
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from .._utils import torch_compat
from .._utils.origin import is_user_code

# What Python keeps about a class, which moving or commenting it changes.
_BOOKKEEPING = {
    *("__module__", "__qualname__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "_abc_impl"),
    *("__dataclass_fields__", "__dataclass_params__"),
}


def class_members(kind: type) -> dict[str, Any]:
    members = {name: member for name, member in vars(kind).items() if name not in _BOOKKEEPING}
    return {"bases": kind.__bases__, **members}


def module_members(module: ModuleType) -> dict[str, Any]:
    """Of one of the user's Python modules, such as a config that is passed whole."""
    return {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("__") and not (isinstance(value, ModuleType) and not is_user_code(value))
    }


def attributes(value: Any) -> dict[str, Any]:
    """Those in its ``__dict__`` and its slots."""
    slotted = (kind for kind in type(value).__mro__ if "__slots__" in vars(kind))
    slots = (name for kind in slotted for name, slot in vars(kind).items() if isinstance(slot, MemberDescriptorType))
    found = {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))
    return {str(name): held for name, held in found.items() if name not in _BOOKKEEPING and not _is_cache(value, name)}


def _is_cache(value: Any, name: Any) -> bool:
    """The user may assign to a cached property of their own, so only a library's is left out."""
    found = getattr(type(value), str(name), None)
    return isinstance(found, functools.cached_property) and not is_user_code(type(value))


def state_of(value: Any) -> dict[str, Any]:
    """All that can act, without the caches that fill as the object is used."""
    if isinstance(value, nn.Module):
        return _layer_state(value)
    if type(value).__module__.startswith("bvd_torch.") and dataclasses.is_dataclass(value):
        return _own_state(value)
    if isinstance(value, torch.jit.ScriptFunction):
        return {"(script)": _script(value)}
    if isinstance(value, functools.partial):
        return {"(function)": value.func, "(arguments)": value.args, **value.keywords}
    if isinstance(value, staticmethod | classmethod):
        return {"(function)": value.__func__}
    if isinstance(value, property):
        return {"(function)": value.fget, "(setter)": value.fset}
    if isinstance(value, Enum):
        return {"name": value.name, "value": value.value}
    if isinstance(value, os.PathLike):
        return {"path": os.fspath(value)}
    if isinstance(value, torch.Generator | np.random.RandomState):
        return {"state": value.get_state()}
    if isinstance(value, np.random.Generator):
        return {"state": value.bit_generator.state}
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return {"state": value.getstate()}
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
        return {"values": np.asarray(value), "axes": [axis.tolist() for axis in getattr(value, "axes", ())]}
    return attributes(value) or _reduced(value)


def _own_state(value: Any) -> dict[str, Any]:
    """Of this package's objects only what is set, so that a field that a later release adds changes nothing."""
    if type(value).__name__ == "Data":
        return {name: held for name, held in value._identity().items() if held is not None}
    state = {}
    for field in dataclasses.fields(value):
        held = getattr(value, field.name)
        if type(held) is not type(field.default) or held != field.default:
            state[field.name] = held
    return state


def _layer_state(module: nn.Module) -> dict[str, Any]:
    state = torch_compat.module_attributes(module)
    state["(layers)"] = tuple(name for name, _ in torch_compat.child_slots(module).items())
    if isinstance(module, torch.jit.ScriptModule) and hasattr(module, "code"):
        state["(script)"] = _script(module)
    return state


def _script(compiled: Any) -> str:
    """TorchScript numbers its classes in the order in which the process compiled them."""
    return re.sub(r"___torch_mangle_\d+\.", "", compiled.code)


def _reduced(value: Any) -> dict[str, Any]:
    """What pickle would save of an object that is written in C, such as a date or an ``itemgetter``."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # it counts by its type alone
        return {}
    if isinstance(reduced, str):
        return {"(name)": reduced}
    return {"(contents)": tuple(list(part) if isinstance(part, Iterator) else part for part in reduced[1:])}
