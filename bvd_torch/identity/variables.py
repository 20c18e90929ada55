"""The settings among the variables of the user's running functions, such as the options that one has parsed."""

from __future__ import annotations

import inspect
import os
import platform
import re
import time
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from . import bytecode, walker
from .description import JOB_ID
from .origin import is_library_file, is_user_code

_MOST_ITEMS = 48
_LONGEST_TEXT = 80
_NO_SETTING = re.compile(
    r"""
    [/\\] | ^tmp | [^.]\.[a-z]{2,4}$  # a path, a temporary name or a file's name
    | ^(cpu|cuda|mps|xpu)(:\d+)?$     # a device
    | [A-Za-z]{2}:?\s+-?\d            # a message, such as "loss 0.69"
    """,
    re.VERBOSE,
)
_STAMPS = ("%m%d", "%d%m", "%b%d", "%d%b", "%H%M")


def running_settings(fit: Callable[..., Any]) -> dict[str, Any]:
    """Return the settings that ``fit`` and the functions that it has called now hold, by their paths.

    Of a dict or an object, only the entries that the user's code names count.
    """
    frames = []
    frame = inspect.currentframe()
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith("bvd_torch.learners"):
        frames += [] if is_library_file(frame.f_code.co_filename) else [frame]
        frame = frame.f_back
    reached = (value for _, value, _ in walker.walk([("", fit)], walker.parts_unless_long))
    codes = [value.__code__ for value in reached if isinstance(value, FunctionType) and is_user_code(value)]
    words = {word for code in (*codes, *(frame.f_code for frame in frames)) for word in bytecode.words(code)}

    def named_parts(value: Any) -> walker.Parts:
        if type(value) is list and value and isinstance(value[0], LRScheduler):  # those of a SequentialLR
            return walker.parts(value)
        if isinstance(value, list | tuple | nn.Module | type) or inspect.ismodule(value) or inspect.isroutine(value):
            return []
        return [part for part in walker.parts(value) if isinstance(value, LRScheduler) or part[0] in words]

    found: dict[str, Any] = {}
    for frame in frames:
        variables = list(frame.f_locals.items())
        found |= variables
        for path, _, held in walker.walk(variables, named_parts):
            found |= {walker.join(path, name): part for name, part in held}
    return {path: listed for path, value in found.items() if _is_setting(listed := _listed(value))}


def _listed(value: Any) -> Any:
    """Turn a set of numbers or a table by number, such as a scheduler's milestones, into a list."""
    if not isinstance(value, dict | set | frozenset) or not 0 < len(value) <= _MOST_ITEMS:
        return value
    if not all(type(key) in (int, float) or (type(key) is str and key.isdigit()) for key in value):
        return value
    return sorted(value.items() if isinstance(value, dict) else value, key=repr)


def _is_setting(value: Any) -> bool:
    """Recognise what a person types. A loss or a time has many more digits."""
    if type(value) in (list, tuple):
        return len(value) <= _MOST_ITEMS and all(map(_is_setting, value))
    if type(value) is str:
        return len(value) <= _LONGEST_TEXT and not _NO_SETTING.search(value) and not _names_this_run(value)
    return value is None or (type(value) in (bool, int, float) and abs(value) < 1e9 and value == float(f"{value:.6g}"))


def _names_this_run(text: str) -> bool:
    """Recognise text that holds the present date or time, or the name of this machine, process or job."""
    jobs = (value for name, value in os.environ.items() if JOB_ID.search(name))
    names = (name for name in (platform.node().partition(".")[0], str(os.getpid()), *jobs) if len(name) > 2)
    if any(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", text) for name in names):
        return True
    bare = re.sub(r"[\W_]", "", text)
    return any(stamp in bare and stamp != text for stamp in _recent_stamps())  # "1000" is a number, also at ten


def _recent_stamps() -> Iterator[str]:
    for moment in (time.time() - 60, time.time()):
        yield str(int(moment))[:7]
        yield from (time.strftime(form, zone(moment)) for form in _STAMPS for zone in (time.localtime, time.gmtime))
