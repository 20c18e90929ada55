"""Leaving the user's objects as they were found: undoing a trial's changes, and a copy for each member."""

from __future__ import annotations

import argparse
import copy
import functools
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import BuiltinMethodType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import reachable, torch_compat
from .mutation import MutationWatch, contents_of
from .origin import is_user_code
from .reachable import Parts

# The library types whose insides may be written back. Any other may belong to a thread, as a logger's queue does.
_RESTORABLE = (
    *(list, tuple, dict, set, deque, SimpleNamespace, argparse.Namespace, functools.partial, type),
    *(FunctionType, MethodType, BuiltinMethodType, staticmethod, classmethod, property),
    *(nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
)


def restorer(*roots: Any) -> Callable[[], None]:
    """A function that puts what can be reached from ``roots`` back as it is now."""

    def parts_of(value: Any) -> Parts:
        return reachable.parts(value) if _may_restore(value) else []

    named = [("", root) for root in roots]
    watch = MutationWatch(named, parts_of=parts_of)
    undo = {id(value): _undo(value) for _, value, _ in reachable.walk(named, parts_of)}

    def restore() -> None:
        for _, value in list(watch.changes()):
            if id(value) in undo:
                undo[id(value)]()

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


def _undo(value: Any) -> Callable[[], None]:
    """A function that gives this one object its present parts and contents again."""
    contents = contents_of(value)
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
            functools.partial(_refill, c, _shallow(c)) for c in containers if isinstance(c, list | dict | set | deque)
        ]
        held = [name for name in reachable.slots(value) if hasattr(value, name)]
        steps += [functools.partial(object.__setattr__, value, name, getattr(value, name)) for name in held]
    if isinstance(value, FunctionType):
        cells = reachable.cells(value)
        steps += [functools.partial(setattr, cells[n], "cell_contents", v) for n, v in reachable.cell_values(value)]
        variables = reachable.global_variables(value) if is_user_code(value) else []
        for _, scope, name in variables:
            if name in scope:
                steps.append(functools.partial(scope.update, {name: scope[name]}))
            else:
                steps.append(functools.partial(scope.pop, name, None))

    def undo() -> None:
        for step in steps:
            step()

    return undo


def _shallow(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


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
    elif isinstance(value, torch.Generator | np.random.RandomState):
        value.set_state(contents)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = contents
    elif isinstance(value, random.Random):
        value.setstate(contents)


def own_copy(function: Any) -> Any:
    """A callable object, or the owner of a bound method, copied for one member. A plain function is shared."""
    if owner_of(function) is None:
        return function
    try:
        return copy.deepcopy(function)
    except TypeError:  # it holds a file or a lock, which members may share
        if isinstance(function, MethodType):
            return MethodType(function.__func__, copy.copy(function.__self__))
        return copy.copy(function)


def owner_of(function: Any) -> Any:
    """The module or the object of the user's that is called, or None for a plain function."""
    owner = function.__self__ if isinstance(function, MethodType) else function
    return (
        owner if isinstance(owner, nn.Module) or (not isinstance(owner, type) and is_user_code(type(owner))) else None
    )
