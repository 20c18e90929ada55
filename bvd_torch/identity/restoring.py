"""Leaving the user's objects as they were found: undoing a trial's changes, and a copy for each member."""

from __future__ import annotations

import argparse
import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import BuiltinMethodType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._utils import seeds, torch_compat
from . import captures, walker
from .mutation import MutationWatch
from .origin import is_user_code

# The library types whose insides may be written back. Any other may belong to a thread, as a logger's queue does.
_RESTORABLE = (
    *(list, tuple, dict, set, deque, SimpleNamespace, argparse.Namespace, functools.partial, type),
    *(FunctionType, MethodType, BuiltinMethodType, staticmethod, classmethod, property),
    *(nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
)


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
        steps.append(functools.partial(_set_contents, value, contents))
    if isinstance(value, type):
        steps += [functools.partial(_reset_attributes, value, dict(vars(value)))] if is_user_code(value) else []
    elif _may_restore(value):
        containers = [value, getattr(value, "__dict__", None)]
        if isinstance(value, nn.Module):
            containers += [*torch_compat.tensor_slots(value), torch_compat.child_slots(value)]
        steps += [
            functools.partial(_refill, held, dict(held) if isinstance(held, dict) else list(held))
            for held in containers
            if isinstance(held, list | dict | set | deque)
        ]
        steps += [functools.partial(object.__setattr__, value, n, getattr(value, n)) for n in walker.slots(value)]
    if isinstance(value, FunctionType):
        cells = captures.cells(value)
        steps += [functools.partial(setattr, cells[n], "cell_contents", v) for n, v in captures.closure(value).items()]
        for _, scope, name in captures.global_variables(value) if is_user_code(value) else []:
            if name in scope:
                steps.append(functools.partial(scope.update, {name: scope[name]}))
            else:
                steps.append(functools.partial(scope.pop, name, None))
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
    return (
        owner if isinstance(owner, nn.Module) or (not isinstance(owner, type) and is_user_code(type(owner))) else None
    )
