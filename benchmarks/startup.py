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


def _first_call(name: str, device: torch.device) -> float:
    """The seconds by which it outlasts the second, once torch has loaded what any training needs."""
    case = replace(CASES[name](False), epochs=1, members=2)
    contenders.run_measure(case, device, "loop")
    first, second = (hardware.seconds(lambda: contenders.run_measure(case, device, "fused"), device) for _ in range(2))
    return first - second


def time_startup(device: torch.device) -> dict[str, dict[str, float]]:
    return {name: _cold_and_warm(name, device) for name in ["small", *["resnet4"] * (device.type == "cpu")]}


def _cold_and_warm(name: str, device: torch.device) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"NUMBA_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
        command = [sys.executable, "-m", __name__, name, str(device)]
        root = Path(__file__).parents[1]
        return {cache: float(subprocess.check_output(command, env=environment, cwd=root)) for cache in ("cold", "warm")}


def table(seconds: dict[str, dict[str, float]], trained: Sequence[dict[str, Any]]) -> str:
    lines = ["| compilation | paid | s |", "|---" * 3 + "|"]
    for name, own in seconds.items():
        nets = "MLPs" if name == "small" else "ResNets"
        lines.append(f"| `fused` for {nets}, compiling | once for an install | {own['cold']:.1f} |")
        lines.append(f"| `fused` for {nets}, from the cache | once for a process | {own['warm']:.1f} |")
    for label in ("JAX", "compiled loop"):
        times = [time for result in trained for key, time in result["warm_up_seconds"].items() if key.startswith(label)]
        if times:
            lines.append(f"| {label} | for each net | {min(times):.1f} to {max(times):.1f} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(_first_call(sys.argv[1], torch.device(sys.argv[2])))
