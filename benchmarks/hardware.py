"""What the machine is, and how near a job comes to its ceilings."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from .cases import Case


def name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    model = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.processor())
    return f"{model}, {torch.get_num_threads()} threads"


def seconds(work: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    work()
    return now() - start


def ceilings(device: torch.device, precision: str) -> dict[str, float]:
    """Operations a second in a large product, and bytes a second (read and written) in a large copy."""
    side = 8192 if device.type == "cuda" else 2048
    a = torch.randn(side, side, device=device, dtype=torch.bfloat16 if precision == "bfloat16" else torch.float32)
    source = torch.randn(2**26, device=device)
    copy = torch.empty_like(source)
    return {
        "arithmetic": 2 * side**3 / min(seconds(lambda: a @ a, device) for _ in range(8)),
        "bandwidth": 2 * source.nbytes / min(seconds(lambda: copy.copy_(source), device) for _ in range(8)),
    }


def least_work(case: Case) -> dict[str, float]:
    """The training's operations in products, and the bytes of its batches, weights and momentum."""
    model, batch = case.model(), case.data.x[: case.batch_size]
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(batch).sum().backward()
    weights, steps = sum(p.nbytes for p in model.parameters()), case.steps * case.members
    return {"arithmetic": counter.get_total_flops() * steps, "bandwidth": (batch.nbytes + 4 * weights) * steps}
