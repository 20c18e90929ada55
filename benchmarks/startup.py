"""What the fused engine costs once: compiling its kernel on a new install, and loading it in each new process."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from . import contenders, hardware
from .cases import CASES


def _first_call(device: torch.device) -> float:
    """The seconds by which it outlasts the second, once torch has loaded what any training needs."""
    case = replace(CASES["small"](False), epochs=1, members=2)
    contenders.run_measure(case, device, "loop")
    first, second = (hardware.seconds(lambda: contenders.run_measure(case, device, "fused"), device) for _ in range(2))
    return first - second


def time_startup(device: torch.device) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"NUMBA_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
        command = [sys.executable, "-m", __name__, str(device)]
        root = Path(__file__).parents[1]
        return {cache: float(subprocess.check_output(command, env=environment, cwd=root)) for cache in ("cold", "warm")}


def table(seconds: dict[str, float], trained: Sequence[dict[str, Any]]) -> str:
    lines = [
        "| compilation | paid | s |",
        "|---" * 3 + "|",
        f"| `fused`, compiling | once for an install | {seconds['cold']:.1f} |",
        f"| `fused`, from the cache | once for a process | {seconds['warm']:.1f} |",
    ]
    for label in ("JAX", "compiled"):
        times = [time for result in trained for key, time in result["warm_up_seconds"].items() if key.startswith(label)]
        if times:
            lines.append(f"| {label} | for each net | {min(times):.1f} to {max(times):.1f} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(_first_call(torch.device(sys.argv[1])))
