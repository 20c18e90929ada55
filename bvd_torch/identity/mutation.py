"""The Python state of the user's objects within one process: noticing changes, comparing, undoing and copying it."""

from __future__ import annotations

import argparse
import copy
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._utils import seeds, torch_compat
from . import functions, walker
from .functions import is_user_code
from .walker import ATOMS, UNKNOWN, Parts

# Larger tensors and arrays, such as a captured data set, are not copied.
_MOST_VALUES = 2**20
# The library types whose insides may be written back. Any other may belong to a thread, as a logger's queue does.
_RESTORABLE = (
    *(list, tuple, dict, set, deque, SimpleNamespace, argparse.Namespace, partial, type),
    *(FunctionType, MethodType, BuiltinMethodType, staticmethod, classmethod, property),
    *(nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
)


class MutationWatch:
    """A record of all that can be reached from ``roots``, but for the insides of ``ignored``, to notice changes by."""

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
    """Copy a value's contents. A large tensor is represented by the count of the writes to it."""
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


def restorer(*roots: Any) -> Callable[[], None]:
    """Return a function that puts what can be reached from ``roots`` back as it is now."""

    def parts_of(value: Any) -> walker.Parts:
        return walker.parts(value) if _may_restore(value) or walker.is_ours(value) else []

    watch = MutationWatch([("", root) for root in roots], parts_of=parts_of)
    undo = {id(value): _undo_steps(value, contents) for _, value, _, contents in watch.noted}

    def restore() -> None:
        for _, value in list(watch.changes()):
            for step in undo[id(value)]:
                step()

    return restore


@contextmanager
def preserved(*roots: Any) -> Iterator[None]:
    """Undo what the body does to the state that can be reached from ``roots``."""
    restore = restorer(*roots)
    try:
        yield
    finally:
        restore()


def _may_restore(value: Any) -> bool:
    return isinstance(value, _RESTORABLE) or is_user_code(type(value))


def _undo_steps(value: Any, contents: Any) -> list[Callable[[], Any]]:
    """List the calls that give this one object its present parts and ``contents`` again."""
    steps: list[Callable[[], Any]] = []
    if contents is not None:
        steps.append(partial(_set_contents, value, contents))
    if isinstance(value, type):
        if is_user_code(value):
            steps.append(partial(_reset_attributes, value, dict(vars(value))))
    elif _may_restore(value):
        containers = [value, getattr(value, "__dict__", None)]
        if isinstance(value, nn.Module):
            containers += [*torch_compat.tensor_slots(value), torch_compat.child_slots(value)]
        steps += [
            partial(_refill, held, dict(held) if isinstance(held, dict) else list(held))
            for held in containers
            if isinstance(held, list | dict | set | deque)
        ]
        steps += [partial(object.__setattr__, value, n, getattr(value, n)) for n in walker.slots(value)]
    if isinstance(value, FunctionType):
        cells = functions.cells(value)
        steps += [partial(setattr, cells[n], "cell_contents", v) for n, v in functions.closure(value).items()]
        for _, scope, name in functions.global_variables(value) if is_user_code(value) else []:
            if name in scope:
                steps.append(partial(scope.update, {name: scope[name]}))
            else:
                steps.append(partial(scope.pop, name, None))
    return steps


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(items)


def _reset_attributes(kind: type, attributes: Mapping[str, Any]) -> None:
    for name in vars(kind).keys() - attributes.keys():
        delattr(kind, name)
    for name, value in attributes.items():
        if vars(kind).get(name) is not value:
            setattr(kind, name, value)


def _set_contents(value: Any, contents: Any) -> None:
    if isinstance(value, Tensor) and isinstance(contents[0], Tensor):
        value.data.copy_(contents[0])
    elif isinstance(value, np.ndarray):
        value[...] = contents
    elif seeds.is_generator(value):
        seeds.set_state(value, contents)


def own_copy(function: Any) -> Any:
    """Copy a callable object, or the owner of a bound method, for one member. A plain function is shared.

    What cannot be copied, such as a file or a lock, is shared by the copies, and all else is their own.
    """
    if owner_of(function) is None:
        return function
    try:
        return copy.deepcopy(function)
    except TypeError:
        shared = {id(value): value for _, value, _ in walker.walk([("", function)]) if walker.is_uncopyable(value)}
        return copy.deepcopy(function, shared)


def owner_of(function: Any) -> Any:
    """Return the module or the object of the user's that is called, or None for a plain function."""
    owner = function.__self__ if isinstance(function, MethodType) else function
    is_users_object = not isinstance(owner, type) and is_user_code(type(owner))
    return owner if is_users_object or isinstance(owner, nn.Module) else None
