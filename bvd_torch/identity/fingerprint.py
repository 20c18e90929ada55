"""Fingerprints: what is stored of an experiment, where two differ, and the description of any Python value.

A description is the same in every process, and shows none of the user's text.
"""

from __future__ import annotations

import hashlib
import io
import json
import math
import os
import platform
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache, partial
from types import BuiltinMethodType, FunctionType
from typing import Any, TypeAlias, TypedDict

import numpy as np
from torch import Tensor, nn

from .._utils import torch_compat
from .._utils.hashing import tensor_sha256, type_and_shape
from . import functions, walker
from .functions import is_user_code

Tree: TypeAlias = "str | dict[str, Tree]"

# It stands for one value that training changes, such as a counter of steps, and matches any other.
CHANGED_BY_TRAINING = "(changed by training)"
# In a node that has this key, an optional name counts only if both trees have it.
GROWS = "(grows)"
# How descriptions and probes are made. Fingerprints that were made in different ways cannot be compared.
METHOD = 2

_ABSENT = "absent"
_DIFFERENCES_SHOWN = 5
_NUMBERS = (bool, int, float)
_DEEPEST = 100
_LONGEST_ITEMISED = 1000
JOB_ID = re.compile("JOB_?ID$")
_TIME_STAMP = re.compile(r"(?<!\d)(20\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)(?:\D?\d\d(?:\.\d{6})?)?(?!\d)")
_REREADING = ("getvalue", "getbuffer", "seek")
_BYTES_OF_A_FILE = 2**20
# For each clock, a reading from shortly before this process began.
_CLOCKS = {clock: max(clock() - 600, clock() / 2) for clock in (time.time, time.monotonic, time.perf_counter)}

Path = tuple[str, ...]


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
    """An experiment's description ``tree``, which is compared exactly, and its ``behaviour``, within tolerances.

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
        """List the differences from ``current``, with those whose values may be shown first.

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
        """List as differences the objects that could not be looked into, and so may have changed."""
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
    texts = dict.fromkeys(map(str, found))
    parts = [text for text in texts if f"learner.{text}" not in texts]  # the probe may see a changed setting too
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
    """Tell whether two observations are equal, within the wider of their tolerances."""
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


class Describer:
    """A maker of descriptions, which are trees of hashes.

    The user's code counts by its bytecode and what it reads, and a library's by its name. Any value or name may be a
    secret, so all are hashed but the settings themselves and the numbers given to them by keyword. The tensors in
    ``without_values`` count by type and shape alone.

    Attributes:
        names: the name behind each hashed one, for messages.
        unknown: the paths of the objects that it could not look into.
        reads_streams: whether the content of an open file or a buffer has counted.
    """

    def __init__(self, without_values: Mapping[int, Tensor] | None = None) -> None:
        self._without_values = without_values or {}
        self._seen: dict[int, tuple[Path, Any]] = {}
        self._words: set[str] = set()
        self._handles = 0
        self._streams: list[tuple[io.IOBase, dict[str, Tree]]] = []
        self.reads_streams = False
        self.names: dict[str, str] = {}
        self.unknown: list[Path] = []

    def settings(self, values: Mapping[str, Any], path: Path = ()) -> dict[str, Tree]:
        """Describe settings by their names. None stands for one that is not set, and a dict for a group of them."""
        return {name: self._setting(value, (*path, name)) for name, value in values.items() if value is not None}

    def _setting(self, value: Any, path: Path) -> Tree:
        if (text := _plain_text(value)) is not None:
            return text
        if type(value) is dict:
            return self.settings(value, path)
        self._seen = {}
        self._words = set()
        self._streams = []
        by_keyword = isinstance(value, partial) or hasattr(type(value), "get_params") or walker.is_ours(value)
        tree = self._visit(value, path, shows_numbers=by_keyword)
        for stream, node in self._streams:  # only now is all the code known that may read them
            if (content := _content_to_read(stream, rereads=not self._words.isdisjoint(_REREADING))) is not None:
                node[self.hide("(contents)")] = digest(content)
                self.reads_streams = True
        if not isinstance(tree, dict) or self._words.isdisjoint(("environ", "getenv")):
            return tree
        # However the code gets at a variable, its name is among the strings that the code holds.
        names = sorted(name for name in self._words & os.environ.keys() if name != "_" and not JOB_ID.search(name))
        return {**tree, self.hide("(environment)"): {self._key(name): digest(os.environ[name]) for name in names}}

    def hide(self, name: str, *, optional: bool = False) -> str:
        """Hash a name, and remember it for messages."""
        key = hidden_name(name, optional=optional)
        self.names[key] = name
        return key

    def _key(self, name: str) -> str:
        """Hash a part's name. Positions and keys that are no identifiers are those of a collection that may grow."""
        return self.hide(name, optional=not (name.isidentifier() or name.startswith("(")))

    def _visit(self, value: Any, path: Path, *, shows_numbers: bool = False) -> Tree:
        if _is_clock_reading(value):
            return "a time"
        if isinstance(value, walker.ATOMS):
            if type(value) is str:
                self._words.add(value)
                value = _TIME_STAMP.sub(_unless_of_this_process, value)
            return digest(repr(value.item() if isinstance(value, np.generic) else value))
        if isinstance(value, nn.Module):
            value = torch_compat.uncompiled(value)
        if type(value) not in (tuple, frozenset):  # whether two equal ones are one object is up to Python
            if id(value) in self._seen:
                return digest(["the same as", self._seen[id(value)][0]])
            self._seen[id(value)] = path, value  # held, so that its id is not reused
        self._note(value)
        if isinstance(value, io.IOBase):
            self._streams.append((value, {}))
            return self._streams[-1][1]
        contents = walker.contents(value)
        if contents is walker.UNKNOWN or len(path) > _DEEPEST:
            self.unknown.append(path)
            return "unknown"
        handles = self._handles
        unknown = len(self.unknown)
        own = self._contents(contents, path)
        tree = self._parts(value, path, shows_numbers)
        if self._handles > handles and _is_library_object(value):
            del self.unknown[unknown:]
            return "an output"  # a library's writer or client, whose paths and ids differ in every run
        return {**tree, self.hide("(code)" if callable(value) else "(contents)"): own} if tree else own

    def _note(self, value: Any) -> None:
        """Count open handles, and collect the words by which code could read the environment or a stream."""
        self._handles += isinstance(value, walker.HANDLES)
        if value is os.environ or value is os.getenv:
            self._words.add("environ")
        elif isinstance(value, FunctionType) and is_user_code(value):
            self._words |= functions.words(value.__code__)
        elif isinstance(value, BuiltinMethodType) and isinstance(value.__self__, io.IOBase):
            self._words.add(value.__name__)

    def _contents(self, contents: Any, path: Path) -> str:
        if isinstance(contents, Tensor):
            text = type_and_shape(contents) if id(contents) in self._without_values else tensor_text(contents)
            return text + " with a gradient" * contents.requires_grad
        if isinstance(contents, np.ndarray):
            values = b"" if contents.dtype.hasobject else np.ascontiguousarray(contents).tobytes()
            return f"{contents.dtype.name}{list(contents.shape)} #{hashlib.sha256(values).hexdigest()[:16]}"
        return digest(contents if isinstance(contents, str | None) else self._visit(contents, path))

    def _parts(self, value: Any, path: Path, shows_numbers: bool) -> dict[str, Tree]:
        parts = walker.parts(value, inputs=True)
        if len(parts) > _LONGEST_ITEMISED and all(type(part) in (*_NUMBERS, str, type) for _, part in parts):
            return {self.hide("(items)"): digest(repr(parts))}
        arguments = getattr(value, "__constants__", ()) if str(type(value).__module__).startswith("torch.nn.") else ()
        tree: dict[str, Tree] = {}
        for name, part in parts:
            key = self._key(name)
            shown = type(part) in _NUMBERS and (shows_numbers or name in arguments)
            tree[key] = repr(part) if shown else self._visit(part, (*path, key))
        if isinstance(value, dict | nn.Module):  # order can act, as in the layers of a Sequential
            tree[self.hide("(order)")] = digest(list(tree))
        return tree


def tensor_text(tensor: Tensor) -> str:
    """Give a tensor's type, its shape and a hash of its values."""
    return f"{type_and_shape(tensor)} #{tensor_sha256(tensor)[:16]}"


def value_digest(value: Any) -> str:
    """Hash the whole description of a value."""
    return digest(Describer().settings({"": value}))


def _plain_text(value: Any) -> str | None:
    """Write a number, a string or a list of those. Return None for anything else."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (*_NUMBERS, str):
        return repr(value)
    if type(value) in (list, tuple) and None not in (items := [_plain_text(item) for item in value]):
        return f"[{', '.join(map(str, items))}]"
    return None


def _content_to_read(stream: Any, *, rereads: bool) -> str | None:
    """Hash what code can read from a buffer or an open file. A log gives None, unless the code ``rereads``."""
    with suppress(OSError, ValueError):  # it is closed
        if isinstance(stream, io.StringIO | io.BytesIO):
            content = stream.getvalue()[0 if rereads else stream.tell() :]
            return hashlib.sha256(ascii(content).encode()).hexdigest() if content or rereads else None
        name = getattr(stream, "name", None)
        if stream.readable() and (rereads or not stream.writable()) and isinstance(name, str) and os.path.isfile(name):
            with open(name, "rb") as file:
                return f"{os.path.getsize(name)} {hashlib.sha256(file.read(_BYTES_OF_A_FILE)).hexdigest()}"
    return None


def _is_clock_reading(value: Any) -> bool:
    """Recognise a time that this process took, such as its start, which differs in every run."""
    if type(value) is datetime and value.microsecond and value.year > 2000:
        return _CLOCKS[time.time] <= value.timestamp() <= time.time()
    if type(value) is not float or value == round(value, 3):
        return False
    return any(earliest <= value <= clock() for clock, earliest in _CLOCKS.items())


def _unless_of_this_process(stamp: re.Match[str]) -> str:
    """Blank a date and time that this process took, as for the name of its run, and keep any other."""
    year, month, day, hour, minute = map(int, stamp.groups())
    with suppress(ValueError):  # it is no date
        if _CLOCKS[time.time] <= datetime(year, month, day, hour, minute).timestamp() <= time.time():
            return "a time"
    return stamp[0]


def _is_library_object(value: Any) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    ordinary = package in sys.stdlib_module_names or package == "bvd_torch" or hasattr(type(value), "get_params")
    return not (ordinary or isinstance(value, type | nn.Module) or is_user_code(type(value)))
