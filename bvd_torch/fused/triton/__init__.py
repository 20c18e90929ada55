"""The fused engine's kernel for NVIDIA GPUs. Triton is imported only for a net that may fit."""

from __future__ import annotations

import importlib.util

import torch

from ..._utils.refusal import UnsupportedByEngine
from .tiling import REGISTERS, Spec, resident_registers


def check_fits(spec: Spec, device: torch.device) -> None:
    """Refuse a net that the kernel cannot train on this GPU. Finding out may compile it, which takes seconds."""
    if (needed := resident_registers(spec)) > REGISTERS:
        raise UnsupportedByEngine(
            f"the net is too large for the GPU's fused kernel: a member's weights, gradients and optimizer state take "
            f"{needed * 4 // 1024} KiB with padding, but a multiprocessor's registers hold {REGISTERS * 4 // 1024} KiB"
        )
    if importlib.util.find_spec("triton") is None:
        raise UnsupportedByEngine("Triton is not installed")
    from .compiler import check_compiles

    check_compiles(spec, device)
