"""How release 0.1.0 described a value. It is kept only to recognise the results that it stored, so it never changes.

It writes captured values readably, so nothing that it returns may be stored.
"""

from __future__ import annotations

import functools
import inspect
import io
import logging
import random
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from .._utils import torch_compat
from .code import closure, instructions_digest, reads
from .trees import Tree, as_text, digest, shorten, tensor_digest
from .values import library_name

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
# The fields that this package's own objects had, for a function that captures one whole.
_PLAN_FIELDS = "members size label_noise noise_per"
_FIELDS = {
    "Data": "x y x_eval y_eval task classes expected noise _normalization _columns _notes",
    "Columns": "names levels pool points",
    "Net": "model epochs steps batch_size optimizer param_groups scheduler scheduler_step loss clip_norm augment "
    "checkpoints precision engine block_size logits",
    "Aggregated": "learner copies fraction combine",
    "Crossed": "size samples seeds noise_draws label_noise",
    "Fixed": "members label_noise noise_per",
    **dict.fromkeys(("Subsample", "Disjoint", "Bootstrap"), _PLAN_FIELDS),
}


def release_tree(settings: Mapping[str, Any]) -> Tree:
    def describe(values: Mapping[str, Any]) -> dict[str, Tree]:
        return {name: _Describer()(value) for name, value in values.items() if value is not None}

    sections: dict[str, Tree] = {name: describe(settings[name]) for name in ("data", "plan", "learner")}
    return shorten(describe({"seed": settings["seed"], "version": settings["version"]}) | sections)


class _Describer:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}

    def __call__(self, value: Any) -> Tree:
        if isinstance(value, _PLAIN) and not isinstance(value, np.generic):
            return repr(value)
        if id(value) in _GLOBAL_GENERATORS:
            return _GLOBAL_GENERATORS[id(value)]
        if isinstance(value, np.generic):
            return repr(value.item())
        if isinstance(value, tuple | frozenset):
            return self._collection(value)
        if isinstance(value, type) and _in_library(value):
            return library_name(value)
        if id(value) in self._seen:
            return f"object {self._seen[id(value)][0]} again"
        self._seen[id(value)] = len(self._seen), value  # held, so that its id is not reused
        if isinstance(value, list | set | deque | Mapping):
            return self._collection(value)
        if isinstance(value, type | ModuleType | FunctionType | MethodType | BuiltinMethodType):
            return self._code(value)
        return self._instance(value)

    def _named(self, values: Mapping[Any, Any]) -> dict[str, Tree]:
        return {name if isinstance(name, str) else as_text(self(name)): self(value) for name, value in values.items()}

    def _collection(self, value: Any) -> Tree:
        if isinstance(value, Mapping):
            named = self._named(value)
            # Order can act, as in the layers of a Sequential.
            return named | {"(order)": digest(list(named))} if len(named) > 1 else named
        if isinstance(value, set | frozenset):
            return repr(sorted(as_text(_Describer()(item)) for item in value))
        items = [self(item) for item in value]
        if all(isinstance(item, str) for item in items):
            return f"[{', '.join(map(str, items))}]"
        return {str(place): item for place, item in enumerate(items)}

    def _code(self, value: Any) -> Tree:
        if isinstance(value, ModuleType):
            if _is_library(getattr(value, "__file__", "<frozen>")):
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
        if isinstance(owner, ModuleType) or collects:
            return value.__qualname__
        return self._named({"method": getattr(value, "__func__", value.__name__), "of": owner})

    def _function(self, function: FunctionType) -> Tree:
        if _is_library(function.__code__.co_filename):
            if hasattr(function, "__wrapped__"):
                return self(function.__wrapped__)
            cells = closure(function) if "<locals>" in function.__qualname__ else {}
            return {"function": library_name(function), **self._named(cells)} if cells else library_name(function)
        defaults = {"defaults": function.__defaults__, "keyword defaults": function.__kwdefaults__}
        values = _captured(function) | {name: value for name, value in defaults.items() if value}
        return {**self._named(values), "(code)": instructions_digest(function.__code__)}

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
    if type(value).__module__.startswith("bvd_torch.") and type(value).__name__ in _FIELDS:
        return {name: getattr(value, name) for name in _FIELDS[type(value).__name__].split()}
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
    if len(layers := torch_compat.child_slots(module)) > 1:
        state["(layers)"] = tuple(name for name, _ in layers.items())
    return state


def _in_library(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if kind.__module__ == "__main__" or module is None:
        return False
    return _is_library(getattr(module, "__file__", None) or "<frozen>")


def _is_library(file: str | None) -> bool:
    if file is None:
        return False
    path = Path(file)
    return (
        file.startswith("<frozen")
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or path.is_relative_to(sysconfig.get_path("stdlib"))
        or path.is_relative_to(Path(__file__).parents[1])
    )


def _captured(function: FunctionType) -> dict[str, Any]:
    cells = closure(function)
    values = {}
    for read in reads(function.__code__):
        name = read.name
        scope = cells if name in function.__code__.co_freevars else function.__globals__
        if name not in scope or name == "__file__":
            continue
        value = scope[name]
        for access in read.accesses:
            kind, key = ("attribute", "get") if access.kind == "get" else (access.kind, access.key)
            if kind == "item" and isinstance(value, dict) and key in value:
                value = value[key]
                name = f"{name}[{key!r}]"
            elif kind == "attribute" and not inspect.isroutine(value):
                try:
                    value = getattr(value, key)
                except Exception:
                    break
                name = f"{name}.{key}"
            else:
                break
        values[name] = value
    return values
