"""Whether a stored sweep takes ten times as long on ten times the grid points."""

from __future__ import annotations

import tempfile
from functools import partial
from statistics import median
from typing import Any

import torch

import bvd_torch as bvd

from . import hardware

SIZES = (100, 1000)


def _seconds(grid_points: int) -> dict[str, float]:
    """The learner takes next to no time, so what is left is the sweep's own work."""
    x = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
    data = bvd.Data(x[:40], x[:40, 0].sin(), x[40:], x[40:, 0].sin())

    def setup(ridge: int) -> tuple[bvd.LeastSquares, bvd.Data, bvd.Subsample]:
        return bvd.LeastSquares(ridge=ridge), data, bvd.Subsample(4, 20)

    with tempfile.TemporaryDirectory() as out:
        sweep = partial(bvd.sweep, setup, {"ridge": range(grid_points)}, out=out, device="cpu", progress=False)
        cases = {"a new sweep": sweep, "a finished sweep": sweep, "`load_sweep`": partial(bvd.load_sweep, out)}
        return {name: hardware.seconds(work, torch.device("cpu")) for name, work in cases.items()}


def time_scale() -> list[dict[str, float]]:
    _seconds(2)  # for the imports
    rounds = [[_seconds(size) for size in SIZES] for _ in range(3)]
    return [{name: median(one[name] for one in own) for name in own[0]} for own in zip(*rounds, strict=True)]


def table(times: list[dict[str, Any]]) -> str:
    small, large = times
    lines = [f"| | {SIZES[0]:,} grid points, s | {SIZES[1]:,} grid points, s | ratio |", "|---" * 4 + "|"]
    lines += [f"| {name} | {small[name]:.2f} | {large[name]:.2f} | {large[name] / small[name]:.1f} |" for name in small]
    return "\n".join(lines)
