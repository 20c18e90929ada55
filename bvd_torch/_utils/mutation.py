"""Noticing changes in, and comparing, the Python-side state of the user's modules and functions.

It decides what an engine may do within one process. A sweep's identity has code of its own, in ``fingerprint``.
"""

from __future__ import annotations

import operator
import random
import re
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import reachable, torch_compat
from .reachable import ATOMS, Parts

# Larger tensors and arrays, such as a captured data set, are not copied.
_MOST_VALUES = 2**20
_ALL_IN_PARTS = (list, tuple, dict, set, frozenset, deque, MethodType, property, weakref.ref)
# These are seeded for each member, and ``seeds.fork_rng`` looks after them.
_GLOBAL_GENERATORS = (random.getstate.__self__, np.random.get_state.__self__, torch.default_generator)  # type: ignore[attr-defined]


class MutationWatch:
    """Notes all that can be reached from ``roots``, but for the insides of ``ignored``, to tell what has changed."""

    def __init__(
        self, roots: Parts, ignored: Collection[Any] = (), parts_of: Callable[[Any], Parts] = reachable.parts
    ) -> None:
        self._parts_of = parts_of
        ids = {id(value) for value in ignored}
        found = reachable.walk(roots, lambda value: [] if id(value) in ids else parts_of(value))
        self._noted = [(path, value, held, contents_of(value)) for path, value, held in found if id(value) not in ids]

    def changes(self) -> Iterator[tuple[str, Any]]:
        """The path of each change, with the object that was written to."""
        for path, value, held, contents in self._noted:
            if not _equal(contents, contents_of(value)):
                yield path, value
            elif (name := _changed_part(held, self._parts_of(value))) is not None:
                yield reachable.join(path, name), value

    def first_change(self) -> str | None:
        return next((path for path, _ in self.changes()), None)


def _changed_part(before: Parts, after: Parts) -> str | None:
    if (name := _other_name(before, after)) is not None:
        return name
    pairs = zip(before, after, strict=True)
    return next((name for (name, a), (_, b) in pairs if a is not b and first_difference(a, b) is not None), None)


def _other_name(first: Parts, second: Parts) -> str | None:
    """A name that only one of them has."""
    ours = [name for name, _ in first]
    theirs = [name for name, _ in second]
    return None if ours == theirs else min(set(ours) ^ set(theirs), default="(order)")


def first_difference(first: Any, second: Any, same: Collection[tuple[Any, Any]] = ()) -> str | None:
    """The path at which two values differ, if they do. The pairs in ``same`` count as equal."""
    partners = {id(a): (a, b) for a, b in same}
    waiting = deque([("", first, second)])
    while waiting:
        path, a, b = waiting.popleft()
        if id(a) in partners:
            if partners[id(a)][1] is not b:
                return path
            continue
        if a is b:
            continue
        if not _alike(a, b):
            return path
        if isinstance(a, ATOMS):
            continue
        if not isinstance(a, tuple):
            partners[id(a)] = a, b
        ours = reachable.parts(a)
        theirs = reachable.parts(b)
        if (name := _other_name(ours, theirs)) is not None:
            return reachable.join(path, name)
        pairs = zip(ours, theirs, strict=True)
        waiting.extend(
            (reachable.join(path, name), x, y) for (name, x), (_, y) in pairs if x is not y or id(x) in partners
        )
    return None


def _alike(a: Any, b: Any) -> bool:
    """But for their parts."""
    if type(a) is not type(b) and not (reachable.is_custom(type(a)) and reachable.is_custom(type(b))):
        return False
    if isinstance(a, ATOMS):
        return bool(a == b or (a != a and b != b))
    if isinstance(a, type):
        return reachable.is_custom(a) and reachable.is_custom(b)
    if isinstance(a, FunctionType):
        return bool(a.__code__ == b.__code__)
    if isinstance(a, Tensor | np.ndarray):
        return _equal(a, b)
    if reachable.is_opaque(a):
        return _text(a) == _text(b)
    return _equal(contents_of(a), contents_of(b))


def contents_of(value: Any) -> Any:
    """A copy of what a value holds that is not among its parts."""
    if any(value is generator for generator in _GLOBAL_GENERATORS):
        return None
    if isinstance(value, Tensor):
        if nn.parameter.is_lazy(value) or value.is_meta:
            return None
        small = value.numel() <= _MOST_VALUES
        return value.detach().clone() if small else torch_compat.write_count(value), value.requires_grad
    if isinstance(value, np.ndarray):
        return value.copy() if value.size <= _MOST_VALUES else None
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate()
    if isinstance(value, BuiltinMethodType):
        return value.__name__
    if isinstance(value, _ALL_IN_PARTS) or hasattr(value, "__dict__") or reachable.is_opaque(value):
        return None
    return _text(value), operator.length_hint(value) if isinstance(value, Iterator) else None


def _text(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _equal(a: Any, b: Any) -> bool:
    """For what ``contents_of`` returns. NaN equals NaN."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return False
        a = a.detach().to_dense()
        b = b.detach().to_dense()
        return a.is_meta or bool(((a == b) | ((a != a) & (b != b))).all())
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return _equal(tuple(a.items()), tuple(b.items()))
    return type(a) is type(b) and bool(a == b)
