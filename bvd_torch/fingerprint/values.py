"""A description of any Python value that is the same in every process, and shows none of what the value holds."""

from __future__ import annotations

import io
import logging
import os
import random
import re
import socket
import sys
import threading
from collections import deque
from collections.abc import Mapping
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from .._utils import torch_compat
from .._utils.hashing import type_and_shape
from .._utils.origin import is_user_code
from . import code
from .captures import captured
from .state import attributes, class_members, module_members, state_of
from .trees import Tree, as_text, digest, tensor_digest

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device)
_HANDLES = (io.IOBase, socket.socket, threading.Thread, type(threading.Lock()), type(threading.RLock()))
# These are seeded anew for each member, so the state that they have now cannot act on a result.
_GLOBAL_GENERATORS = (random.getstate.__self__, np.random.get_state.__self__, torch.default_generator)  # type: ignore[attr-defined]
_JOB_ID = re.compile("JOB_?ID$")
_DEEPEST = 60

Path = tuple[str, ...]


def describe(value: Any, *, without_values: Mapping[int, Tensor] | None = None) -> Tree:
    """The user's code counts by its bytecode and the values that it captures, and a library's by its name.

    Names in the code are readable. Values, and the keys of mappings, are hashed: any of them may be a secret.
    The tensors in ``without_values``, by their ids, count by type and shape alone.
    """
    describer = _Describer(without_values or {})
    tree = describer.visit(value, ())
    if not isinstance(tree, dict) or describer.words.isdisjoint(("environ", "getenv")):
        return tree
    # However the code gets at a variable, its name is among the strings that the code holds.
    names = sorted(name for name in describer.words & os.environ.keys() if name != "_" and not _JOB_ID.search(name))
    return {**tree, "(environment)": {name: digest(os.environ[name]) for name in names}}


def library_name(value: Any) -> str:
    """Without the private path within the package, which moves between versions."""
    return f"{str(value.__module__).partition('.')[0]}.{value.__qualname__}"


class _Describer:
    def __init__(self, without_values: Mapping[int, Tensor]) -> None:
        self._without_values = without_values
        self._seen: dict[int, tuple[Path, Any]] = {}
        self._handles = 0
        self.words: set[str] = set()

    def visit(self, value: Any, path: Path) -> Tree:
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) in _PLAIN:
            if isinstance(value, str):
                self.words.add(value)
            return digest(repr(value))
        if (name := self._name(value)) is not None:
            return name
        if len(path) > _DEEPEST:
            return "too deep"
        if type(value) not in (tuple, frozenset):  # whether two equal ones are one object is up to Python
            if id(value) in self._seen:
                return f"the same as {digest(self._seen[id(value)][0])}"
            self._seen[id(value)] = path, value  # held, so that its id is not reused
        if isinstance(value, type | ModuleType | FunctionType | MethodType | BuiltinMethodType):
            return self._code(value, path)
        if isinstance(value, (*_PLAIN, tuple, list, set, frozenset, deque, Mapping)):
            return self._container(value, path)
        return self._instance(value, path)

    def _name(self, value: Any) -> str | None:
        """For what counts by its name or its kind alone."""
        if value is os.environ or value is os.getenv:
            self.words.add("environ")
            return "the environment"
        if any(value is generator for generator in _GLOBAL_GENERATORS):
            return "a global generator"
        if isinstance(value, _HANDLES):
            self._handles += 1
        if isinstance(value, (*_HANDLES, logging.Logger, tqdm)):
            return "an output"
        if isinstance(value, type | ModuleType) and not is_user_code(value):
            return library_name(value) if isinstance(value, type) else value.__name__
        return None

    def _named(self, values: Mapping[str, Any], path: Path) -> dict[str, Tree]:
        return {name: self.visit(value, (*path, name)) for name, value in values.items()}

    def _container(self, value: Any, path: Path) -> Tree:
        items = self._items(value, path)
        if not is_user_code(type(value)):
            return items
        return {"(items)": items, **self._named({"(type)": type(value), **attributes(value)}, path)}

    def _items(self, value: Any, path: Path) -> Tree:
        if isinstance(value, _PLAIN):  # such as a member of an IntEnum
            return digest(repr(value))
        if isinstance(value, Mapping):
            named = {digest(self.visit(key, path)): item for key, item in list(value.items())}
            # Order can act, as in the layers of a Sequential.
            return {**self._named(named, path), "#order": digest(list(named))}
        if isinstance(value, set | frozenset):
            return digest(sorted(self._unordered(item, path) for item in value))
        if all(type(item) in _PLAIN for item in value):
            self.words.update(item for item in value if isinstance(item, str))
            return digest(repr(list(value)))
        return self._named({str(position): item for position, item in enumerate(value)}, path)

    def _unordered(self, item: Any, path: Path) -> str:
        """The same whichever items of its set came before it."""
        seen = self._seen
        self._seen = seen if type(item) in _PLAIN else dict(seen)
        text = as_text(self.visit(item, path))
        self._seen = seen
        return text

    def _code(self, value: Any, path: Path) -> Tree:
        if isinstance(value, ModuleType):
            return self._named(module_members(value), path)
        if isinstance(value, type):
            return self._named(class_members(value), path)
        if isinstance(value, FunctionType):
            return self._function(value, path)
        if value.__self__ is None or isinstance(value.__self__, ModuleType):
            return str(value.__qualname__)
        method = self.visit(value.__func__, (*path, "method")) if isinstance(value, MethodType) else value.__name__
        return {"method": method, "of": self.visit(value.__self__, (*path, "of"))}

    def _function(self, function: FunctionType, path: Path) -> Tree:
        if not is_user_code(function):
            if hasattr(function, "__wrapped__"):
                return self.visit(function.__wrapped__, path)
            cells = code.closure(function) if "<locals>" in function.__qualname__ else {}
            return {"function": library_name(function), **self._named(cells, path)} if cells else library_name(function)
        self.words |= code.words(function.__code__)
        values = captured(function)
        values |= {f".{name}": value for name, value in vars(function).items() if not name.startswith("_")}
        values |= {"defaults": function.__defaults__} if function.__defaults__ else {}
        values |= {"keyword defaults": function.__kwdefaults__} if function.__kwdefaults__ else {}
        return {**self._named(values, path), "(code)": code.code_digest(function.__code__)}

    def _instance(self, value: Any, path: Path) -> Tree:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, np.ndarray):
            return self._array(value, path)
        if isinstance(value, nn.Module):
            return self._module(torch_compat.uncompiled(value), path)
        handles_before = self._handles
        state = self._named(state_of(value), path)
        package = type(value).__module__.partition(".")[0]
        if self._handles > handles_before and not (is_user_code(type(value)) or package in sys.stdlib_module_names):
            return "an output"  # a library's writer or client, whose paths and ids differ in every run
        return {"(type)": self.visit(type(value), (*path, "(type)")), **state}

    def _module(self, module: nn.Module, path: Path) -> Tree:
        state = state_of(module)
        tree = self._named({"(type)": type(module), **state}, path)
        if type(module).__module__.startswith("torch.nn."):  # these are the layer's arguments, such as Dropout's p
            arguments = (name for name in getattr(module, "__constants__", ()) if name in state)
            tree |= {name: repr(state[name]) for name in arguments if type(state[name]) in (bool, int, float)}
        return tree

    def _tensor(self, tensor: Tensor) -> str:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return "a tensor without values"
        text = type_and_shape(tensor) if id(tensor) in self._without_values else tensor_digest(tensor)
        return text + " with a gradient" * tensor.requires_grad

    def _array(self, array: np.ndarray, path: Path) -> str:
        if array.dtype.hasobject:
            return digest(self.visit(array.tolist(), path))
        content = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
        return f"{array.dtype.name}{list(array.shape)} {tensor_digest(content).split()[-1]}"
