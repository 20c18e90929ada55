"""Flags of ``bvd sweep`` that the other flags leave without effect."""

from __future__ import annotations

import inspect
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from .._utils.arguments import resolve_device
from ..data import Data
from ..plans import rows_each


def warn_of_unused_flags(arguments: Namespace, data: Data, setup: Callable[..., Any]) -> None:
    for flag, reason in _unused(arguments, data, setup):
        if flag.split()[0] in arguments.given:
            warnings.warn(f"{flag} has no effect, as {reason}", stacklevel=1)


def _unused(arguments: Namespace, data: Data, setup: Callable[..., Any]) -> Iterator[tuple[str, str]]:
    axes = {name: values for name, values in arguments.numbers.items() if isinstance(values, list)}
    largest = arguments.numbers | {name: max(values) for name, values in axes.items()}
    if not _takes_depth(arguments.model):
        yield "--depth", f"--model {arguments.model} takes no depth"
    if arguments.model == "mlp" and largest["depth"] == 0:
        yield "--width", "--depth 0 has no hidden layer"
    length, unit = (largest["steps"], "step") if largest["steps"] else (largest["epochs"], "epoch")
    if late := [count for count in arguments.checkpoints if count > length]:
        yield f"--checkpoints {_listing(late)}", f"training ends after {length} {unit}(s)"

    rows = rows_each(setup(**{name: largest[name] for name in axes})[2], data)
    full = [size for size in axes.get("batch_size", ()) if size >= rows]
    if len(full) > 1:
        yield f"--batch-size {_listing(sorted(full)[1:])}", f"{min(full)} already covers a member's {rows} rows"
    if arguments.precision == "tf32" and not arguments.scheduler and resolve_device(arguments.device).type == "cpu":
        yield "--precision tf32", "the device is a CPU"


def _takes_depth(model: str) -> bool:
    """For a model that ``flags.load_model`` has loaded."""
    if ":" not in model:
        return model == "mlp"
    function = getattr(sys.modules["bvd_model"], model.rpartition(":")[2])
    return "depth" in inspect.signature(function).parameters


def _listing(values: list[int]) -> str:
    return ",".join(map(str, values))
