"""Whether convolutions run with the channels last in memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..identity import preserved
from .checks.optimizers import ELEMENTWISE
from .job import Job

_FEWEST_CHANNELS = 16


def prefers_channels_last(job: Job) -> bool:
    """Tell whether it is faster, and safe. ``view`` fails on it, so a few rows are tried.

    It suits a GPU's tensor cores, and a CPU unless a BatchNorm has too few channels to fill a vector.
    """
    layers = list(job.probe_model.modules())
    narrow = any(isinstance(layer, nn.BatchNorm2d) and layer.num_features < _FEWEST_CHANNELS for layer in layers)
    suits = not narrow if job.device.type == "cpu" else job.config.precision != "float32"
    if not suits or job.pool.dtype == torch.float64 or not any(isinstance(layer, nn.Conv2d) for layer in layers):
        return False
    with preserved(job.config.model, job.config.functions()):
        return _runs_channels_last(job)


def _runs_channels_last(job: Job) -> bool:
    member = job.make_member(0)
    module = member.module
    if type(member.optimizer) not in ELEMENTWISE:
        return False
    try:
        module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        with _RefuseUnsafeConvolutions():
            outputs = job.forward(
                module, job.pool.take(torch.arange(3, device=job.pool.storage_device) % len(job.pool))
            )
        outputs.sum().backward()
    except RuntimeError:
        return False
    return True


class _RefuseUnsafeConvolutions(TorchFunctionMode):
    """oneDNN corrupts memory in the backward pass of a strided 1×1 convolution whose channels, laid out last,
    do not fill a vector: https://github.com/uxlfoundation/oneDNN/issues/6035
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.conv2d, torch.conv_transpose2d):
            given = dict(zip(("input", "weight"), args, strict=False)) | (kwargs or {})
            x = given["input"]
            weight = given["weight"]
            strided = result.shape[-2:] != x.shape[-2:]
            if x.device.type == "cpu" and strided and weight.shape[2:] == (1, 1) and weight.shape[1] % 16:
                raise RuntimeError("this convolution is not safe with the channels last")
        return result
