"""What the machine is, and how near a job comes to its ceilings."""

from __future__ import annotations

import platform
import re
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from .cases import Case


def name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    model = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.processor())
    return f"{model} with {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def seconds(work: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    work()
    return now() - start


@cache
def ceilings(device: torch.device, precision: str) -> dict[str, float]:
    """Operations a second in the best large product, and bytes a second (read and written) in a large copy."""
    side = 8192 if device.type == "cuda" else 2048
    a = torch.randn(side, side, device=device, dtype=torch.bfloat16 if precision == "bfloat16" else torch.float32)
    products: list[Callable[[], object]] = [partial(torch.mm, a, a)]
    if device.type == "cpu" and a.dtype == torch.float32:  # torch's own BLAS may be far from the best on this processor
        products.append(partial(np.matmul, a.numpy(), a.numpy()))
        if torch.backends.mkldnn.is_available():
            products.append(partial(torch.nn.functional.linear, a.to_mkldnn(), a.to_mkldnn()))
    source = torch.randn(2**26, device=device)
    copy = torch.empty_like(source)
    with threadpool_limits(torch.get_num_threads()):
        fastest = min(seconds(product, device) for product in products for _ in range(8))
    return {
        "arithmetic": 2 * side**3 / fastest,
        "bandwidth": 2 * source.nbytes / min(seconds(lambda: copy.copy_(source), device) for _ in range(8)),
    }


def least_work(case: Case) -> dict[str, float]:
    """The operations in the products of training and predicting, and the bytes of batches, weights and momentum."""
    model = case.model()
    batch = case.data.x[: case.batch_size]
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        outputs = model(batch)
        forward = counter.get_total_flops()
        outputs.sum().backward()
    predicted_batches = (len(case.data.y_eval) + case.size) / case.batch_size
    weights = sum(p.nbytes for p in model.parameters())
    return {
        "arithmetic": case.members * (case.steps * counter.get_total_flops() + predicted_batches * forward),
        "bandwidth": case.members * case.steps * (batch.nbytes + 4 * weights),
    }


def resident_bytes(field: str) -> float:
    """Return one of Linux's measures of this process's memory in bytes, or NaN on another system."""
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else float("nan")
