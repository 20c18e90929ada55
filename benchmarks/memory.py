"""The peak memory of jobs with very many classes or members, each in a process of its own."""

from __future__ import annotations

import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

import bvd_torch as bvd

from .hardware import resident_bytes


def _votes(points: int, classes: int) -> None:
    bvd.zero_one(torch.randint(classes, (50, points)), torch.randint(classes, (points,)))


def _wide_nets(members: int) -> None:
    x, y = torch.randn(1400, 784), torch.arange(1400) % 10
    net = bvd.Net(partial(bvd.models.mlp, 784, [4096], 10), epochs=1, optimizer=torch.optim.Adam)
    data = bvd.Data(x[:400], y[:400], x[400:], y[400:])
    bvd.measure(net, data, bvd.Subsample(members, 200), device="cpu", progress=False)


JOBS = {
    "`zero_one`, votes of 50 members × 100,000 points, 1,000 classes": partial(_votes, 100_000, 1000),
    "`zero_one`, votes of 50 members × 1,000,000 points, 50,000 classes": partial(_votes, 1_000_000, 50_000),
    "20 members of 784-4096-10 with Adam, one epoch of 200 rows, 1,000 points": partial(_wide_nets, 20),
    "the same with 200 members": partial(_wide_nets, 200),
}


def peak_bytes() -> dict[str, float]:
    root = Path(__file__).parents[1]
    return {job: float(subprocess.check_output([sys.executable, "-m", __name__, job], cwd=root)) for job in JOBS}


def table(peaks: dict[str, float]) -> str:
    return "\n".join(["| job | GB |", "|---|---|", *(f"| {job} | {peak / 1e9:.2f} |" for job, peak in peaks.items())])


if __name__ == "__main__":
    JOBS[sys.argv[1]]()
    print(resident_bytes("VmHWM"))
