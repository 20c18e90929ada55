"""Calling a user's module on a batch, in the config's precision, and reading what it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from .._utils import torch_compat
from ..data.features import Inputs, count_rows, tensors_in


def invoke(module: nn.Module, x: Inputs) -> Any:
    """A dict is passed as keywords where ``forward`` takes those, and otherwise whole."""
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


@dataclass(frozen=True)
class Forward:
    """Calls one member on a batch, and returns its outputs ``(batch, outputs)``."""

    outputs: int
    classifies: bool
    precision: str

    def __call__(self, module: nn.Module, x: Inputs) -> Tensor:
        if self.precision != "bfloat16":
            return self.read(invoke(module, x), count_rows(x))
        # The cache of cast weights would outlive a step in a CUDA graph.
        with torch.autocast(tensors_in(x)[0].device.type, torch.bfloat16, cache_enabled=False):
            return self.read(invoke(module, x), count_rows(x)).float()

    def read(self, output: Any, batch: int) -> Tensor:
        if not isinstance(output, Tensor):
            logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
            if not isinstance(logits, Tensor):
                raise ValueError(f"the model must return a tensor or have .logits, but returns {type(output).__name__}")
            output = logits
        if not output.is_floating_point():
            raise ValueError(f"the model must return floating-point outputs, but returns {output.dtype}")
        if output.shape == (batch, self.outputs):
            return output
        if self.outputs == 1 and output.ndim < 2 and output.numel() == batch:
            return output.reshape(batch, 1)
        need = f"the data has {self.outputs} classes" if self.classifies else f"y has {self.outputs} output(s)"
        raise ValueError(
            f"{need}, so for {batch} rows the model must return shape ({batch}, {self.outputs}), but it "
            f"returns {tuple(output.shape)}"
        )
