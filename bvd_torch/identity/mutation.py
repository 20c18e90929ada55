"""Noticing changes in, and comparing, the Python state of the user's modules and functions within one process."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from .._utils import torch_compat
from . import walker
from .walker import ATOMS, UNKNOWN, Parts

# Larger tensors and arrays, such as a captured data set, are not copied.
_MOST_VALUES = 2**20


class MutationWatch:
    """Notes all that can be reached from ``roots``, but for the insides of ``ignored``, to tell what has changed."""

    def __init__(
        self, roots: Parts, ignored: Collection[Any] = (), parts_of: Callable[[Any], Parts] = walker.parts
    ) -> None:
        self._parts_of = parts_of
        ids = {id(value) for value in ignored}
        found = walker.walk(roots, lambda value: [] if id(value) in ids else parts_of(value))
        self.noted = [(path, value, held, _copy_contents(value)) for path, value, held in found if id(value) not in ids]

    def changes(self) -> Iterator[tuple[str, Any]]:
        """Yield the path of each change, with the object that was written to."""
        for path, value, held, contents in self.noted:
            # An iterator that does not show its position is taken to have moved.
            if not _equal(contents, _copy_contents(value)) or (contents is UNKNOWN and isinstance(value, Iterator)):
                yield path, value
            elif (name := _changed_part(held, self._parts_of(value))) is not None:
                yield walker.join(path, name), value

    def first_change(self) -> str | None:
        return next((path for path, _ in self.changes()), None)


def _copy_contents(value: Any) -> Any:
    contents = walker.contents(value)
    if contents is value and isinstance(value, Tensor):
        small = value.numel() <= _MOST_VALUES
        return value.detach().clone() if small else torch_compat.write_count(value), value.requires_grad
    if isinstance(contents, np.ndarray):
        return value.copy() if value.size <= _MOST_VALUES else None
    return contents


def _changed_part(before: Parts, after: Parts) -> str | None:
    if (name := _unmatched_name(before, after)) is not None:
        return name
    pairs = zip(before, after, strict=True)
    return next((name for (name, a), (_, b) in pairs if a is not b and first_difference(a, b) is not None), None)


def _unmatched_name(first: Parts, second: Parts) -> str | None:
    ours = [name for name, _ in first]
    theirs = [name for name, _ in second]
    return None if ours == theirs else min(set(ours) ^ set(theirs), default="(order)")


def first_difference(
    first: Any, second: Any, same: Collection[tuple[Any, Any]] = (), seen: dict[int, Any] | None = None
) -> str | None:
    """Return the path at which two values differ, if they do. The pairs in ``same`` count as equal.

    Calls that compare one unchanged value with many others may share a dict ``seen``, and so walk it only once.
    """
    seen = {} if seen is None else seen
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
        if id(a) not in seen:
            seen[id(a)] = a, walker.contents(a), walker.parts(a)
        _, contents, ours = seen[id(a)]
        if not _shallow_equal(a, contents, b):
            return path
        if isinstance(a, ATOMS):
            continue
        if not isinstance(a, tuple):
            partners[id(a)] = a, b
        theirs = walker.parts(b)
        if (name := _unmatched_name(ours, theirs)) is not None:
            return walker.join(path, name)
        pairs = zip(ours, theirs, strict=True)
        waiting.extend(
            (walker.join(path, name), x, y) for (name, x), (_, y) in pairs if x is not y or id(x) in partners
        )
    return None


def _shallow_equal(a: Any, contents: Any, b: Any) -> bool:
    """Compare the type and contents of two objects, ignoring their parts."""
    if type(a) is not type(b) and not (walker.is_custom(type(a)) and walker.is_custom(type(b))):
        return False
    if isinstance(a, type):
        return walker.is_custom(a) and walker.is_custom(b)
    return contents is not UNKNOWN and _equal(contents, walker.contents(b))


def _equal(a: Any, b: Any) -> bool:
    """Compare contents. NaN equals NaN."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return False
        a = a.detach().to_dense()
        b = b.detach().to_dense()
        return bool(((a == b) | ((a != a) & (b != b))).all())
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return _equal(tuple(a.items()), tuple(b.items()))
    return type(a) is type(b) and bool(a == b or (a != a and b != b))
