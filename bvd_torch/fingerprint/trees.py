"""Descriptions are trees of text, which can be stored as JSON and compared."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from typing import TypeAlias

from torch import Tensor

from .._utils.hashing import tensor_sha256, type_and_shape

Tree: TypeAlias = "str | dict[str, Tree]"


def digest(value: object) -> str:
    """A short hash of anything that JSON can hold."""
    return "#" + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def tensor_digest(tensor: Tensor) -> str:
    """Type, shape and a hash of the values in row-major order."""
    return f"{type_and_shape(tensor)} #{tensor_sha256(tensor)[:16]}"


def shorten(tree: Tree, depth: int = 8) -> Tree:
    """Replace what is too deep, wide or long to be worth storing by its hash."""
    if isinstance(tree, str):
        return tree if len(tree) <= 200 else digest(tree)
    if depth == 0 or len(tree) > 40:
        return digest(tree)
    return {name: shorten(branch, depth - 1) for name, branch in tree.items()}


def differences(first: Tree | None, second: Tree | None, path: str = "") -> Iterator[tuple[str, str, str]]:
    """Each place where two descriptions differ, with what either has there."""
    if first == second:
        return
    if isinstance(first, dict) and isinstance(second, dict):
        for name in first | second:
            yield from differences(first.get(name), second.get(name), f"{path}.{name}" if path else name)
    else:
        yield path, _leaf(first), _leaf(second)


def _leaf(tree: Tree | None) -> str:
    return "absent" if tree is None else tree if isinstance(tree, str) else digest(tree)
