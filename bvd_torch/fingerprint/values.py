"""A description of any Python value that is the same in every process."""

from __future__ import annotations

import functools
import io
import logging
import random
import re
import sys
from collections import deque
from collections.abc import Mapping
from enum import Enum
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from . import code
from .trees import Tree, digest, tensor_digest

_PLAIN = (type(None), bool, int, float, complex, str, bytes, Enum, torch.dtype, torch.device)
_OUTPUTS = (logging.Logger, io.IOBase, tqdm)
# These are seeded anew for each member, so the state that they have now cannot act on a result.
_GLOBAL_GENERATORS = {
    id(random.getstate.__self__): "Python's generator",  # type: ignore[attr-defined]
    id(np.random.get_state.__self__): "NumPy's generator",  # type: ignore[attr-defined]
    id(torch.default_generator): "torch's generator",
}
_COLLECTING = {"append", "appendleft", "extend", "add"}
_CLASS_NOISE = {"__module__", "__qualname__", "__doc__", "__dict__", "__weakref__", "__firstlineno__"}
_CLASS_NOISE |= {"__annotations__", "__annotate_func__", "__annotations_cache__", "__slotnames__", "_abc_impl"}
_CLASS_NOISE |= {"__dataclass_fields__", "__dataclass_params__"}


class Describer:
    """Describes values by content. The user's code counts by bytecode and captured values, a library's by name.

    ``known`` maps ``id(value)`` to the text that stands for it. With ``logs`` false, a list that a
    function only appends to is left out, as it cannot act on a result.
    """

    def __init__(self, known: Mapping[int, str] | None = None, *, logs: bool = True) -> None:
        self._known, self._logs = known or {}, logs
        self._seen: dict[int, tuple[int, Any]] = {}

    def __call__(self, value: Any) -> Tree:
        if isinstance(value, _PLAIN) and not isinstance(value, np.generic):
            return repr(value)
        if id(value) in self._known:
            return self._known[id(value)]
        if id(value) in _GLOBAL_GENERATORS:
            return _GLOBAL_GENERATORS[id(value)]
        if isinstance(value, np.generic):
            return repr(value.item())
        if isinstance(value, tuple | frozenset):
            return self._collection(value)
        if isinstance(value, type) and _in_library(value):
            return _name(value)
        if id(value) in self._seen:
            return f"object {self._seen[id(value)][0]} again"
        self._seen[id(value)] = len(self._seen), value  # held, so that its id is not reused
        if isinstance(value, list | set | deque | Mapping):
            return self._collection(value)
        if isinstance(value, type | ModuleType | FunctionType | MethodType | BuiltinMethodType):
            return self._code(value)
        return self._instance(value)

    def _named(self, values: Mapping[Any, Any]) -> dict[str, Tree]:
        return {name if isinstance(name, str) else _text(self(name)): self(value) for name, value in values.items()}

    def _collection(self, value: Any) -> Tree:
        if isinstance(value, Mapping):
            named = self._named(value)
            # Order can act, as in the layers of a Sequential.
            return named | {"(order)": digest(list(named))} if len(named) > 1 else named
        if isinstance(value, set | frozenset):
            return repr(sorted(_text(Describer(self._known, logs=self._logs)(item)) for item in value))
        items = [self(item) for item in value]
        if all(isinstance(item, str) for item in items):
            return f"[{', '.join(map(str, items))}]"
        return {str(place): item for place, item in enumerate(items)}

    def _code(self, value: Any) -> Tree:
        if isinstance(value, ModuleType):
            if code.is_library(getattr(value, "__file__", "<frozen>")):
                return value.__name__
            own = vars(value).items()
            return self._named({k: v for k, v in own if getattr(v, "__module__", None) == value.__name__})
        if isinstance(value, type):
            members = {name: member for name, member in vars(value).items() if name not in _CLASS_NOISE}
            return self._named({"bases": value.__bases__, **members})
        if isinstance(value, FunctionType):
            return self._function(value)
        owner = value.__self__
        collects = isinstance(owner, list | set | deque) and value.__name__ in _COLLECTING
        if isinstance(owner, ModuleType) or (collects and not self._logs):
            return value.__qualname__
        return self._named({"method": getattr(value, "__func__", value.__name__), "of": owner})

    def _function(self, function: FunctionType) -> Tree:
        if code.is_library(function.__code__.co_filename):
            if hasattr(function, "__wrapped__"):
                return self(function.__wrapped__)
            cells = code.closure(function) if "<locals>" in function.__qualname__ else {}
            return {"function": _name(function), **self._named(cells)} if cells else _name(function)
        defaults = {"defaults": function.__defaults__, "keyword defaults": function.__kwdefaults__}
        values = code.captured(function) | {name: value for name, value in defaults.items() if value}
        return {**self._named(values), "(code)": code.code_digest(function.__code__)}

    def _instance(self, value: Any) -> Tree:
        if isinstance(value, _OUTPUTS):
            return "an output"
        if isinstance(value, Tensor):
            if nn.parameter.is_lazy(value) or value.is_meta:
                return "a tensor without values"
            return tensor_digest(value) + (" with a gradient" if value.requires_grad else "")
        if isinstance(value, np.ndarray) or hasattr(type(value), "iloc"):
            array = np.asarray(value)
            if array.dtype == object:
                return digest(self(array.tolist()))
            content = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
            return f"{array.dtype}{list(array.shape)} {tensor_digest(content).split()[-1]}"
        state = _state(value)
        if state is None:
            return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
        return {"(type)": self(type(value)), **self._named(state)}


def _state(value: Any) -> dict[str, Any] | None:
    """What an object holds, or None where only its repr can tell."""
    if isinstance(value, nn.Module):
        return _module_state(value)
    if isinstance(value, functools.partial):
        return {"function": value.func, "arguments": value.args, **value.keywords}
    if isinstance(value, staticmethod | classmethod):
        return {"function": value.__func__}
    if isinstance(value, property):
        return {"function": value.fget}
    if isinstance(value, torch.Generator | np.random.RandomState):
        return {"state": value.get_state()}
    if isinstance(value, np.random.Generator):
        return {"state": value.bit_generator.state}
    if isinstance(value, random.Random):
        return {"state": value.getstate()}
    if hasattr(value, "__fspath__"):
        return None
    slots = [] if _in_library(type(value)) else [n for c in type(value).__mro__ for n in vars(c).get("__slots__", ())]
    if not slots and not hasattr(value, "__dict__"):
        return None
    state = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return {name: held for name, held in state.items() if name not in _CLASS_NOISE}


def _module_state(module: nn.Module) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for name, held in vars(module).items():
        if name in ("_parameters", "_buffers", "_modules"):
            state |= held
        elif name.startswith("_") and "hook" in name:
            # Hooks are keyed by a counter of the whole process, which says nothing of the module.
            if held and isinstance(held, dict):
                state[name] = list(held.values())
        elif name != "_non_persistent_buffers_set":
            state[name] = held
    if len(module._modules) > 1:
        state["(layers)"] = tuple(module._modules)
    return state


def _in_library(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if kind.__module__ == "__main__" or module is None:
        return False
    return code.is_library(getattr(module, "__file__", None) or "<frozen>")


def _name(value: Any) -> str:
    """Without the private path within the package, which moves between versions."""
    return f"{str(value.__module__).partition('.')[0]}.{value.__qualname__}"


def _text(tree: Tree) -> str:
    return tree if isinstance(tree, str) else digest(tree)
