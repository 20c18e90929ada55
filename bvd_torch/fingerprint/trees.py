"""Descriptions are trees of text, which can be stored as JSON and compared."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeAlias

from torch import Tensor

from .._utils.hashing import tensor_sha256, type_and_shape

Tree: TypeAlias = "str | dict[str, Tree]"

ABSENT = "absent"
# It stands for state such as a counter of steps, and matches anything.
CHANGED_BY_TRAINING = "(changed by training)"


@dataclass(frozen=True)
class Difference:
    """A value that must not be shown, or has no short text, is given by a hash, which has a ``#``."""

    path: tuple[str, ...]
    stored: str
    current: str

    @property
    def is_readable(self) -> bool:
        return "#" not in self.stored + self.current

    def __str__(self) -> str:
        name = ".".join(takewhile(lambda key: not key.startswith("#"), self.path))
        return f"{name} was {self.stored} and is now {self.current}" if self.is_readable else f"{name} differs"


def digest(value: object) -> str:
    """A short hash of anything that JSON can hold."""
    return "#" + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def tensor_digest(tensor: Tensor) -> str:
    """Type, shape and a hash of the values in row-major order."""
    return f"{type_and_shape(tensor)} #{tensor_sha256(tensor)[:16]}"


def as_text(tree: Tree) -> str:
    return tree if isinstance(tree, str) else digest(tree)


def shorten(tree: Tree, depth: int = 8) -> Tree:
    """Replace what is too deep, wide or long to be worth storing by its hash."""
    if isinstance(tree, str):
        return tree if len(tree) <= 200 else digest(tree)
    if depth == 0 or len(tree) > 40:
        return digest(tree)
    return {name: shorten(branch, depth - 1) for name, branch in tree.items()}


def differences(stored: Tree, current: Tree, path: tuple[str, ...] = ()) -> Iterator[Difference]:
    if stored == current or CHANGED_BY_TRAINING in (stored, current):
        return
    if isinstance(stored, dict) and isinstance(current, dict):
        for name in stored | current:
            yield from differences(stored.get(name, ABSENT), current.get(name, ABSENT), (*path, name))
    else:
        yield Difference(path, as_text(stored), as_text(current))


def without_changes(before: Tree, after: Tree) -> Tree:
    """``before``, with ``CHANGED_BY_TRAINING`` for each value that differs and each collection that has grown."""
    if before == after:
        return before
    if isinstance(before, str) or isinstance(after, str):
        return CHANGED_BY_TRAINING
    if not all(name.isidentifier() for name in before.keys() ^ after.keys()):
        return CHANGED_BY_TRAINING
    return {name: without_changes(before.get(name, ABSENT), after.get(name, ABSENT)) for name in before | after}
