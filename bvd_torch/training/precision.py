"""Training in the precision that was asked for, whatever mode the caller has put torch in.

For TF32, torch has an older and a newer set of switches.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .._utils import seeds

_backends: Any = torch.backends


@contextmanager
def isolated(device: torch.device, precision: str | None) -> Iterator[None]:
    """Train the same whatever mode the caller is in, and leave its generators and settings as they were."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        stack.enter_context(seeds.fork_rng(device))
        if precision is not None:
            stack.enter_context(float32_arithmetic(device, precision))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


@contextmanager
def float32_arithmetic(device: torch.device, precision: str) -> Iterator[None]:
    """Make float32 products exact or TF32 as ``precision`` says. torch's default is TF32 in cuDNN alone."""
    if device.type == "cuda":
        with _on_cuda(tf32=precision != "float32"):
            yield
    else:
        with _switched([_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn], "ieee"):
            yield


@contextmanager
def _switched(switches: list[Any], value: str) -> Iterator[None]:
    """Set those of the newer switches that differ. One that is "none" follows its backend's, and ends as "ieee"."""
    found = [(switch, switch.fp32_precision) for switch in switches]
    try:
        for switch, before in found:
            if before.replace("none", "ieee") != value:
                switch.fp32_precision = value
        yield
    finally:
        for switch, before in found:
            if switch.fp32_precision != before:
                switch.fp32_precision = "none"
            if switch.fp32_precision != before:
                switch.fp32_precision = before


@contextmanager
def _on_cuda(*, tf32: bool) -> Iterator[None]:
    """Set both kinds of switch alike: reading the older raises otherwise, and Inductor and ``cudnn.flags`` do.

    The caller's may disagree, so the newer ones are first given values under which the older can be read.
    """
    products = [_backends.cuda.matmul, _backends.mkldnn.matmul]
    cudnn = [_backends.cudnn.conv, _backends.cudnn.rnn]
    with _switched(products, "ieee"), _switched(cudnn, "tf32"):
        matmul_precision = torch.get_float32_matmul_precision()
        cudnn_tf32 = _cudnn_allows_tf32()
        try:
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
            _backends.cudnn.allow_tf32 = tf32
            with _switched(cudnn, "tf32" if tf32 else "ieee"):  # turned off, they would follow the backend's
                yield
        finally:
            torch.set_float32_matmul_precision(matmul_precision)
            _backends.cudnn.allow_tf32 = cudnn_tf32


def _cudnn_allows_tf32() -> bool:
    """Read the older switch, while the newer ones say "tf32"."""
    try:
        return bool(_backends.cudnn.allow_tf32)
    except RuntimeError:
        return False
