"""Calling a user's module on a batch, in the recipe's precision, and reading what it returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from ..data.features import Inputs, count_rows, tensors_in
from .job import Job


def invoke(module: nn.Module, x: Inputs) -> Any:
    """A dict is passed as keywords where ``forward`` takes those, and otherwise whole."""
    if isinstance(x, dict) and _takes_keywords(type(module).forward, tuple(x)):
        return module(**x)
    return module(x)


@lru_cache(maxsize=64)
def _takes_keywords(forward: Callable[..., Any], names: tuple[str, ...]) -> bool:
    try:
        inspect.signature(forward).bind(None, **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def predict(job: Job, module: nn.Module, x: Inputs) -> Tensor:
    """One member's outputs ``(batch, outputs)``."""
    if job.config.precision != "bfloat16":
        return read_output(job, invoke(module, x), count_rows(x))
    # The cache of cast weights would outlive a step in a CUDA graph.
    with torch.autocast(tensors_in(x)[0].device.type, torch.bfloat16, cache_enabled=False):
        return read_output(job, invoke(module, x), count_rows(x)).float()


def read_output(job: Job, output: Any, batch: int) -> Tensor:
    if not isinstance(output, Tensor):
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
        if not isinstance(logits, Tensor):
            raise ValueError(f"the model must return a tensor or have .logits, but returns {type(output).__name__}")
        output = logits
    if not output.is_floating_point():
        raise ValueError(f"the model must return floating-point outputs, but returns {output.dtype}")
    if output.shape == (batch, job.outputs):
        return output
    if job.outputs == 1 and output.ndim < 2 and output.numel() == batch:
        return output.reshape(batch, 1)
    need = f"the data has {job.outputs} classes" if job.classifies else f"y has {job.outputs} output(s)"
    raise ValueError(
        f"{need}, so for {batch} rows the model must return shape ({batch}, {job.outputs}), but it "
        f"returns {tuple(output.shape)}"
    )


@contextmanager
def float32_arithmetic(job: Job) -> Iterator[None]:
    """Make float32 products exact or TF32 as the recipe says. torch's default is TF32 in cuDNN alone."""
    backends: Any = torch.backends
    if job.device.type == "cuda":
        switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        wanted = "ieee" if job.config.precision == "float32" else "tf32"
    else:
        switches, wanted = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn], "ieee"
    found = [(switch, switch.fp32_precision) for switch in switches]
    changed = [(switch, value) for switch, value in found if value.replace("none", "ieee") != wanted]
    try:
        for switch, _ in changed:
            switch.fp32_precision = wanted
        yield
    finally:
        for switch, value in changed:
            switch.fp32_precision = value
