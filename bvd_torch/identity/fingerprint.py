"""An experiment's fingerprint as it is stored, and where two of them differ."""

from __future__ import annotations

import hashlib
import json
import math
import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TypeAlias, TypedDict

Tree: TypeAlias = "str | dict[str, Tree]"

# It stands for one value that training changes, such as a counter of steps, and matches any other.
CHANGED_BY_TRAINING = "(changed by training)"
# In a node that has this key, an optional name counts only if both trees have it.
GROWS = "(grows)"
# How descriptions and probes are made. Fingerprints that were made in different ways cannot be compared.
METHOD = 2

_ABSENT = "absent"
_DIFFERENCES_SHOWN = 5


class Observation(TypedDict):
    """What the probe saw. Numbers may differ by ``atol`` plus ``rtol`` times their size; other values must be equal."""

    values: list[Any]
    atol: float
    rtol: float


Behaviour = dict[str, Observation]


@dataclass(frozen=True)
class Difference:
    """Where two fingerprints differ. A value that must not be shown is given by a hash, which has a ``#``."""

    path: tuple[str, ...]
    stored: str
    current: str
    remark: str = "differs"

    @property
    def is_readable(self) -> bool:
        return "#" not in self.stored + self.current

    def __str__(self) -> str:
        name = ".".join(self.path)
        return f"{name} was {self.stored} and is now {self.current}" if self.is_readable else f"{name} {self.remark}"


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """``tree`` is compared exactly, and ``behaviour`` within its tolerances.

    ``names`` and ``unknown`` are the ``Describer``'s, and are not stored.
    """

    tree: dict[str, Tree]
    behaviour: Behaviour | None
    python: str = field(default_factory=platform.python_version)
    method: int = METHOD
    names: Mapping[str, str] = field(default_factory=dict)
    unknown: Sequence[tuple[str, ...]] = ()

    @cached_property
    def digest(self) -> str:
        return digest([self.tree, self.behaviour])[1:]

    def to_json(self) -> dict[str, Any]:
        return {"fingerprint": self.tree, "behaviour": self.behaviour, "python": self.python, "method": self.method}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Fingerprint:
        return cls(record["fingerprint"], record.get("behaviour"), record["python"], record.get("method", 1))

    def differences(self, current: Fingerprint) -> list[Difference]:
        """List them, those that can be put in values first.

        Only what both probes saw is compared, as another version of torch may give an optimizer another option.
        """
        found = list(tree_differences(self.tree, current.tree))
        ours = self.behaviour or {}
        for key, theirs in (current.behaviour or {}).items():
            if key in ours and not agree(ours[key], theirs):
                found.append(((key,), _show(ours[key]), _show(theirs)))
        named = [Difference(current.readable(path), stored, now) for path, stored, now in found]
        return sorted(named, key=lambda difference: not difference.is_readable)

    def doubts(self) -> list[Difference]:
        """List the objects that nobody can tell to be the same as any other."""
        return [Difference(self.readable(path), "#", "#", "cannot be compared") for path in self.unknown]

    def readable(self, path: Sequence[str]) -> tuple[str, ...]:
        """Undo the hashing of a path, up to a name that is not known here or is a quoted key."""
        names = []
        for key in path:
            if (name := self.names.get(key, key)).startswith(("#", "+", "'", '"')):
                break
            names.append(name)
        return tuple(names)


def explain(found: Sequence[Difference], stored_python: str) -> str:
    """Word differences for a message. ``stored_python`` is the version that made the stored results."""
    parts = list(dict.fromkeys(map(str, found)))
    text = "; ".join(parts[:_DIFFERENCES_SHOWN])
    if len(parts) > _DIFFERENCES_SHOWN:
        text += f"; and {len(parts) - _DIFFERENCES_SHOWN} more"
    if stored_python.split(".")[:2] != platform.python_version().split(".")[:2]:
        text += f" (code is compared as bytecode, and these results are from Python {stored_python})"
    return text


def digest(value: object) -> str:
    """Hash anything that JSON can hold."""
    return "#" + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@lru_cache(maxsize=4096)
def hidden_name(name: str, *, optional: bool = False) -> str:
    """Hash a name of the user's for a tree. See ``GROWS`` for ``optional``."""
    return ("+" if optional else "#") + digest(name)[1:13]


def tree_differences(stored: Tree, current: Tree, path: tuple[str, ...] = ()) -> Iterator[tuple[Any, str, str]]:
    """Yield the path of each difference, with the two values."""
    if stored == current or CHANGED_BY_TRAINING in (stored, current):
        return
    if isinstance(stored, str) or isinstance(current, str):
        yield path, *(tree if isinstance(tree, str) else digest(tree) for tree in (stored, current))  # type: ignore[misc]
        return
    grows = GROWS in stored or GROWS in current
    for key in stored | current:
        if key != GROWS and not (grows and key.startswith("+") and (key in stored) != (key in current)):
            yield from tree_differences(stored.get(key, _ABSENT), current.get(key, _ABSENT), (*path, key))


def mark_changes(before: Tree, after: Tree) -> Tree:
    """Return ``before``, with a mark on each value that differs in ``after`` and each collection that has grown."""
    if before == after:
        return before
    if isinstance(before, str) or isinstance(after, str):
        return CHANGED_BY_TRAINING
    added = [key for key in after if key.startswith("+") and key not in before]
    keys = [key for key in before | after if key in before or not key.startswith("+")]
    marked = {key: mark_changes(before.get(key, _ABSENT), after.get(key, _ABSENT)) for key in keys}
    return {**marked, GROWS: ""} if added else marked


def shorten(tree: Tree, depth: int = 8) -> Tree:
    """Replace what is too deep, wide or long to be worth storing by its hash, unless it holds a mark."""
    if isinstance(tree, str):
        return tree if len(tree) <= 200 else digest(tree)
    if (depth <= 0 or len(tree) > 40) and not _has_mark(tree):
        return digest(tree)
    return {key: shorten(branch, depth - 1) for key, branch in tree.items()}


def _has_mark(tree: Tree) -> bool:
    return tree == CHANGED_BY_TRAINING if isinstance(tree, str) else GROWS in tree or any(map(_has_mark, tree.values()))


def observation(values: Iterable[Any], *, atol: float = 0.0, rtol: float = 0.0) -> Observation:
    """Record values. JSON has no NaN or infinity, and which one a diverging member reaches depends on rounding."""
    finite = ["not finite" if isinstance(value, float) and not math.isfinite(value) else value for value in values]
    return {"values": finite, "atol": atol if math.isfinite(atol) else 0.0, "rtol": rtol}


def agree(first: Observation, second: Observation) -> bool:
    if len(first["values"]) != len(second["values"]):
        return False
    atol = max(first["atol"], second["atol"])
    rtol = max(first["rtol"], second["rtol"])
    return all(
        a == b or (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=rtol, abs_tol=atol))
        for a, b in zip(first["values"], second["values"], strict=True)
    )


def _show(observed: Observation) -> str:
    if len(observed["values"]) > 2 or observed["atol"]:
        return "#"
    return ", ".join(f"{value:.8g}" if isinstance(value, float) else str(value) for value in observed["values"])
