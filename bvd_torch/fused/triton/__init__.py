"""The fused engine's kernel for NVIDIA GPUs. Triton is imported only for a net that may fit."""

from __future__ import annotations

import importlib.util

import torch

from ..chain import Spec
from .tiling import REGISTERS, resident_registers


def why_not(spec: Spec, device: torch.device) -> str | None:
    """Why the kernel cannot train this net on this GPU. Finding out may compile it, which takes seconds."""
    if reason := why_not_before_compiling(spec):
        return reason
    from .compiler import why_not_compiled

    return why_not_compiled(spec, device)


def why_not_before_compiling(spec: Spec) -> str | None:
    if (needed := resident_registers(spec)) > REGISTERS:
        return (
            f"a member's padded weights, gradients and optimizer state take {needed * 4 // 1024} KiB, "
            f"but a multiprocessor's registers hold {REGISTERS * 4 // 1024} KiB"
        )
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    return None
