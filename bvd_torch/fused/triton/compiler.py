"""Compiling the program for a GPU, and choosing its tiling from what the compiler reports."""

from __future__ import annotations

import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from ..._utils.refusal import UnsupportedByEngine
from .program import train
from .tiling import THREAD_REGISTERS, WARPS, Spec, Tiling, candidates

# Left to itself, ptxas spills to make room for a second program on the multiprocessor.
OPTIONS = {"num_warps": WARPS, "num_stages": 1, "maxnreg": THREAD_REGISTERS}

_OLDEST_ARCHITECTURE = 80


@dataclass(frozen=True)
class Resources:
    registers: int  # of each thread
    spilled: int  # bytes of each thread
    shared: int  # bytes of each program


def check_compiles(spec: Spec, device: torch.device) -> None:
    """Refuse a GPU for which Triton cannot compile the program, or which lacks the memory for it."""
    if triton.knobs.runtime.interpret:
        return
    with torch.cuda.device(device):
        try:
            target = triton.runtime.driver.active.get_current_target()
        except (RuntimeError, AssertionError, OSError, subprocess.CalledProcessError) as error:
            raise UnsupportedByEngine(f"Triton needs a C compiler, Python's headers and libcuda: {error}") from error
        if target.backend != "cuda" or target.arch < _OLDEST_ARCHITECTURE:
            raise UnsupportedByEngine(
                f"the kernel is for NVIDIA GPUs from sm_{_OLDEST_ARCHITECTURE}, not {target.backend} {target.arch}"
            )
        needed = resources(choose_tiling(spec, device), spec.recipe.dtype, target).shared
        if needed > (available := _shared_memory()):
            raise UnsupportedByEngine(
                f"the fused kernel needs {needed:,} bytes of shared memory, but the GPU gives a block {available:,}"
            )


def choose_tiling(spec: Spec, device: torch.device) -> Tiling:
    """Choose the first candidate that fits in shared memory and spills nothing, or else the nearest to that."""
    if triton.knobs.runtime.interpret:
        return candidates(spec)[0]
    excess = {}
    with torch.cuda.device(device):
        target = triton.runtime.driver.active.get_current_target()
        for tiling in candidates(spec):
            used = resources(tiling, spec.recipe.dtype, target)
            excess[tiling] = max(0, used.shared - _shared_memory()), used.spilled
            if not any(excess[tiling]):
                break
    return min(excess, key=excess.__getitem__)


@lru_cache(maxsize=256)
def resources(tiling: Tiling, dtype: torch.dtype, target: GPUTarget) -> Resources:
    """Compile for the current device, which is a ``target``. Triton keeps the binary for launches, and on disk."""
    compiled = train.warmup(*_argument_types(tiling, dtype), NET=tiling, grid=(1,), **OPTIONS)
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "train.cubin")
        binary.write_bytes(compiled.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    [(registers, stack)] = re.findall(r"REG:(\d+) STACK:(\d+)", report)
    return Resources(int(registers), int(stack), compiled.metadata.shared)


def _argument_types(tiling: Tiling, dtype: torch.dtype) -> list[Any]:
    integers = {
        "rows": torch.int32,
        "labels": torch.int64 if tiling.loss == "cross_entropy" else dtype,
        "seeds": torch.int64,
        "active": torch.int32,
        "positions": torch.int32,
        "bounds": torch.int32,
    }
    variables = [parameter for parameter in train.params if not parameter.is_constexpr]
    return [0 if parameter.do_not_specialize else integers.get(parameter.name, dtype) for parameter in variables]


def _shared_memory() -> int:
    driver = triton.runtime.driver.active
    return driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"]
