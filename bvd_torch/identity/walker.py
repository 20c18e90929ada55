"""What any Python value is made of: its ``parts``, which are other values, and its own ``contents``."""

from __future__ import annotations

import copyreg
import csv
import dataclasses
import functools
import gc
import io
import logging
import os
import re
import socket
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from .._utils import seeds, torch_compat
from . import functions
from .functions import is_user_code

# What a value holds, each with its name there.
Parts = list[tuple[str, Any]]

ATOMS = (type(None), bool, int, float, complex, str, bytes, range, Enum, np.generic, torch.dtype, torch.device)
# The contents of an object that is written in C and can be neither pickled nor printed.
UNKNOWN = object()

HANDLES = (io.IOBase, socket.socket, threading.Thread)
_WITHOUT_EFFECT = (
    *(*HANDLES, logging.Logger, tqdm, type(csv.writer(io.StringIO())), type(threading.Lock()), type(threading.RLock())),
    *(MemberDescriptorType, GetSetDescriptorType),
)
_OPERATORS = (type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor))
_WITHOUT_PARTS = (*ATOMS, *_WITHOUT_EFFECT, *_OPERATORS)
_SEQUENCES = (list, tuple, deque, set, frozenset)
_ALL_IN_PARTS = (
    *(*_SEQUENCES, dict, MappingProxyType, SimpleNamespace, functools.partial, weakref.ref),
    *(MethodType, CellType, staticmethod, classmethod, property),
)
# What Python keeps about a class, which moving, commenting or pickling it changes.
_BOOKKEEPING = {
    *("__module__", "__qualname__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__static_attributes__", "_abc_impl"),
    *("__dataclass_fields__", "__dataclass_params__"),
}
_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8
_LONGEST_SEARCHED = 1000


def parts(value: Any, *, inputs: bool = False) -> Parts:
    """List the values that ``value`` holds or, if it is a function, can reach.

    With ``inputs`` these are the ones that can act on a result. That leaves out what a function only writes or appends
    to, and takes in data and the user's Python modules, which training does not change.
    """
    if isinstance(value, _WITHOUT_PARTS) or value is os.environ or seeds.is_generator(value):
        return []
    if isinstance(value, nn.Module):
        return [*torch_compat.module_attributes(value).items(), ("(type)", type(value))]
    if isinstance(value, Tensor):
        return [(f"(hook {number})", hook) for number, hook in enumerate(torch_compat.gradient_hooks(value))]
    if isinstance(value, np.ndarray):
        return _items(value.ravel().tolist()) if inputs and value.dtype.hasobject else []
    if isinstance(value, FunctionType):
        return _function_parts(value, inputs)
    if isinstance(value, type):
        return [*_attributes(value), ("(bases)", value.__bases__)] if is_custom(value) else []
    if isinstance(value, ModuleType):
        return [part for part in vars(value).items() if inputs and is_user_code(value) and part[0][:2] != "__"]
    if isinstance(value, MethodType):
        return [("(function)", value.__func__), ("self", value.__self__)]
    if isinstance(value, BuiltinFunctionType):
        return [] if inputs and value.__name__ in functions.COLLECTING else [("self", value.__self__)]
    if isinstance(value, functools.partial):
        return [("(function)", value.func), ("args", value.args), *value.keywords.items()]
    if isinstance(value, staticmethod | classmethod):
        return [("(function)", value.__func__)]
    if isinstance(value, property):
        return [("(function)", value.fget), ("(setter)", value.fset)]
    if isinstance(value, weakref.ref):
        return [("(referent)", value())]
    if isinstance(value, CellType):
        return _items(gc.get_referents(value))
    if isinstance(value, GeneratorType):  # its function, its variables and the iterators of its loops
        return _items([held for held in gc.get_referents(value) if not isinstance(held, FrameType | CodeType)])
    if _is_table(value):
        return _table_parts(value) if inputs else []
    if isinstance(value, os.PathLike):
        return [("(path)", os.fspath(value))]
    if is_ours(value):
        return _our_parts(value, inputs)
    return [*_items(value), *_attributes(value), *(_pickled_parts(value) or ()), ("(type)", type(value))]


def contents(value: Any) -> Any:
    """Return what tells a value from another with the same parts. A tensor or an array is its own contents."""
    if isinstance(value, ATOMS):
        return value
    if isinstance(value, Tensor | np.ndarray):
        return None if isinstance(value, Tensor) and (nn.parameter.is_lazy(value) or value.is_meta) else value
    if isinstance(value, _WITHOUT_EFFECT) or value is os.environ or seeds.is_seeded(value):
        return None
    if seeds.is_generator(value):
        return seeds.get_state(value)
    if isinstance(value, CodeType) or (isinstance(value, FunctionType) and is_user_code(value)):
        return functions.code_digest(getattr(value, "__code__", value))
    if isinstance(value, FunctionType | BuiltinFunctionType) or (isinstance(value, type) and not is_custom(value)):
        package = [name for name in str(value.__module__).split(".") if not name.startswith("_")]
        return ".".join([*package, value.__qualname__])  # without the private path, which moves between versions
    if isinstance(value, _OPERATORS):
        return str(value)
    if isinstance(value, ModuleType):
        return None if is_user_code(value) else value.__name__
    if isinstance(value, torch.jit.ScriptFunction | torch.jit.ScriptModule):  # it numbers its classes as it meets them
        return re.sub(r"___torch_mangle_\d+\.", "", getattr(value, "code", ""))
    if isinstance(value, GeneratorType):
        return None if value.gi_frame is None else value.gi_frame.f_lasti
    if isinstance(value, type | os.PathLike) or _is_table(value) or _pickled_parts(value) is not None:
        return None
    text = repr(value)
    return UNKNOWN if text.startswith("<") or " at 0x" in text else text


def walk(roots: Parts, parts_of: Callable[[Any], Parts] = parts) -> Iterator[tuple[str, Any, Parts]]:
    """Yield each object once, nearest first, with its path and its parts."""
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


def parts_unless_long(value: Any) -> Parts:
    """List the parts for a search, which skips long lists, such as of files."""
    return [] if isinstance(value, (*_SEQUENCES, dict)) and len(value) > _LONGEST_SEARCHED else parts(value)


def generators_in(root: Any) -> list[Any]:
    """Find the script's own random generators that ``root`` can reach."""
    found = (value for _, value, _ in walk([("", root)], parts_unless_long))
    return [value for value in found if seeds.is_generator(value) and not seeds.is_seeded(value)]


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def item_name(key: Any) -> str:
    """Name the item of a dict that has this key."""
    return key if isinstance(key, str) and key.isidentifier() else repr(key)


def is_custom(kind: type) -> bool:
    """Tell whether a class is the user's, or was made for one module, as a parametrization's is."""
    made_at_run_time = issubclass(kind, nn.Module) and not hasattr(sys.modules.get(kind.__module__), kind.__name__)
    return made_at_run_time or is_user_code(kind)


def is_ours(value: Any) -> bool:
    """Tell whether a value is one of this package's records, such as a learner or a ``Data``."""
    return dataclasses.is_dataclass(type(value)) and str(type(value).__module__).startswith("bvd_torch.")


def is_uncopyable(value: Any) -> bool:
    """Tell whether a value is a file, a lock or the like, of which no second one can be made."""
    if isinstance(value, (*_WITHOUT_EFFECT, ModuleType)):
        return True
    return (
        not isinstance(value, Tensor | np.ndarray) and not seeds.is_generator(value) and _pickled_parts(value) is None
    )


def slots(value: Any) -> list[str]:
    """List the ``__slots__`` that are set."""
    slotted = (kind for kind in type(value).__mro__ if "__slots__" in vars(kind))
    names = (name for kind in slotted for name, slot in vars(kind).items() if isinstance(slot, MemberDescriptorType))
    return [name for name in names if hasattr(value, name)]


def _items(value: Any) -> Parts:
    if isinstance(value, dict | MappingProxyType):
        found: Parts = []
        for position, (key, item) in enumerate(list(value.items())):
            plain = isinstance(key, ATOMS)
            found += [(item_name(key), item)] if plain else [(f"key {position}", key), (f"item {position}", item)]
        return found
    if isinstance(value, set | frozenset):
        value = sorted(value, key=lambda item: re.sub(r" at 0x\w+", "", repr(item)))
    return [(str(position), item) for position, item in enumerate(value)] if isinstance(value, _SEQUENCES) else []


def _attributes(value: Any) -> Parts:
    own = getattr(value, "__dict__", None)
    found = (dict(own) if isinstance(own, Mapping) else {}) | {name: getattr(value, name) for name in slots(value)}
    return [
        (str(name), part) for name, part in found.items() if name not in _BOOKKEEPING and not _is_cache(value, name)
    ]


def _is_cache(value: Any, name: Any) -> bool:
    """Recognise a library's cached property. The user may assign to one of their own."""
    kind = type(value)
    return isinstance(getattr(kind, str(name), None), functools.cached_property) and not is_user_code(kind)


def _function_parts(function: FunctionType, inputs: bool) -> Parts:
    if not is_user_code(function):
        if hasattr(function, "__wrapped__"):
            return [("(wrapped)", function.__wrapped__)]
        return list(functions.closure(function).items()) if "<locals>" in function.__qualname__ else []
    return [
        *(functions.inputs if inputs else functions.variables)(function).items(),
        *((f"({name})", part) for name, part in _attributes(function)),
        ("(defaults)", function.__defaults__),
        ("(keywords)", function.__kwdefaults__),
    ]


def _our_parts(value: Any, inputs: bool) -> Parts:
    """List the fields that are set, so that one that a later release adds changes nothing."""
    if not inputs and str(type(value).__module__).startswith(("bvd_torch.data", "bvd_torch.results")):
        return []
    fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    chosen = [(f.name, held) for f, held in fields if type(held) is not type(f.default) or held != f.default]
    return [*chosen, ("(type)", type(value).__name__)]


def _is_table(value: Any) -> bool:
    kind = type(value)
    return str(kind.__module__).startswith("pandas") and (hasattr(kind, "iloc") or hasattr(value, "to_frame"))


def _table_parts(table: Any) -> Parts:
    from pandas import DataFrame
    from pandas.util import hash_pandas_object

    frame = table if isinstance(table, DataFrame) else table.to_frame()
    objects = [name for name, dtype in frame.dtypes.items() if dtype == np.dtype(object)]  # cells may be lists
    rows = hash_pandas_object(frame.astype(dict.fromkeys(objects, str))).to_numpy()
    return [("(rows)", rows), ("(columns)", repr([(name, str(dtype)) for name, dtype in frame.dtypes.items()]))]


@functools.lru_cache(maxsize=4096)
def _hides_state(kind: type) -> bool:
    """Tell whether a class has a base that is written in C, whose state is in no attribute."""
    return not issubclass(kind, _ALL_IN_PARTS) and any(
        base.__flags__ & _IMMUTABLE_TYPE
        or not base.__flags__ & _HEAP_TYPE
        or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        for base in kind.__mro__[:-1]
        if base.__module__ != "typing"
    )


def _pickled_parts(value: Any) -> Parts | None:
    """Return what pickle would save of an object that is written in C, such as a ufunc; or None if it refuses."""
    if not _hides_state(type(value)):  # type: ignore[arg-type]
        return []
    try:
        with warnings.catch_warnings(action="ignore"):
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = value.__reduce_ex__(4) if reducer is None else reducer(value)
    except Exception:
        return None
    if isinstance(reduced, str):
        return [("(name)", reduced)]
    return [
        ("(arguments)", reduced[1]),
        ("(state)", reduced[2:3]),
        *(("(items)", [*(it or ())]) for it in reduced[3:4]),
    ]
