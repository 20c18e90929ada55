"""Calling a user's module on a batch, and finding the tensors in what it takes and returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from . import torch_compat


def invoke(module: nn.Module, x: Tensor | dict[str, Tensor]) -> Any:
    """Call the module. A dict is passed as keywords where ``forward`` takes those, and otherwise whole."""
    if isinstance(x, dict) and _takes_keywords(torch_compat.uncompiled(module), tuple(x)):
        return module(**x)
    return module(x)


def _takes_keywords(module: nn.Module, names: tuple[str, ...]) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return set(names) <= {argument.name for argument in module.forward.schema.arguments}  # type: ignore[attr-defined]
    return _binds(type(module).forward, names)


@lru_cache(maxsize=64)
def _binds(forward: Callable[..., Any], names: tuple[str, ...]) -> bool:
    try:
        inspect.signature(forward).bind(None, **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def output_tensor(output: Any) -> Tensor:
    """Return the output itself, or its ``logits`` where it has those, as Hugging Face models do."""
    if type(output) is tuple and output and all(rest is None for rest in output[1:]):  # (logits, None), as in nanoGPT
        output = output[0]
    if not isinstance(output, Tensor):
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
        if not isinstance(logits, Tensor):
            raise ValueError(f"the model must return a tensor or have .logits, but returns {type(output).__name__}")
        output = logits
    if not output.is_floating_point():
        raise ValueError(f"the model must return floating-point outputs, but returns {output.dtype}")
    return output  # type: ignore[no-any-return]


def tensors_within(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested tuples, lists and dicts, such as a call's arguments."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_within(part)
