"""A description of any Python value that is the same in every process, and shows none of the user's text."""

from __future__ import annotations

import hashlib
import io
import os
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from types import BuiltinMethodType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn

from .._utils import torch_compat
from .._utils.hashing import tensor_sha256, type_and_shape
from . import functions, walker
from .fingerprint import Tree, digest, hidden_name
from .functions import is_user_code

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


class Describer:
    """Turns values into trees. The user's code counts by its bytecode and what it reads, and a library's by its name.

    Any value or name may be a secret, so all are hashed but the settings themselves and the numbers given to them by
    keyword. The tensors in ``without_values`` count by type and shape alone.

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
        return {**tree, self.hide("(environment)"): {self.hide(name): digest(os.environ[name]) for name in names}}

    def hide(self, name: str) -> str:
        """Hash a name. Positions and keys that are no identifiers are those of a collection that may grow."""
        key = hidden_name(name, optional=not (name.isidentifier() or name.startswith("(")))
        self.names[key] = name
        return key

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
            key = self.hide(name)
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
