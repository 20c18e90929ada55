"""A sweep on one and on two single-threaded workers of ``--workers``, and what a task costs beyond its training."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from statistics import median
from typing import Any

import torch

import bvd_torch as bvd
from bvd_torch.sweeps.processes import LocalWorkers

from . import hardware

WIDTHS, EPOCHS, EMPTY_TASKS = (8, 12, 16, 24, 32, 48, 64, 96), 200, 20


def _seconds(executor: Executor | None, data: bvd.Data, widths: Sequence[int], epochs: int, size: int) -> float:
    def setup(width: int) -> tuple[bvd.Net, bvd.Data, bvd.Subsample]:
        net = bvd.Net(partial(bvd.models.mlp, 64, [width], 10), epochs=epochs, batch_size=100)
        return net, data, bvd.Subsample(20, size)

    with tempfile.TemporaryDirectory() as out:
        work = partial(bvd.sweep, setup, {"width": widths}, out=out, device="cpu", executor=executor, progress=False)
        return hardware.seconds(work, torch.device("cpu"))


def time_workers(repeats: int) -> dict[str, Any]:
    """The workers are started, and have imported torch and loaded their kernels, before anything is timed."""
    data, threads = bvd.datasets.digits(), torch.get_num_threads()
    warnings.simplefilter("ignore", bvd.MissingClassWarning)  # the one-step tasks have ten rows
    torch.set_num_threads(1)  # which the workers then share
    try:
        with LocalWorkers(1, "cpu") as one, LocalWorkers(2, "cpu") as two:
            pools = {"no executor": None, "1 worker": one, "2 workers": two}
            times: dict[str, dict[str, list[float]]] = {name: {"sweep": [], "empty": []} for name in pools}
            for executor in pools.values():
                _seconds(executor, data, WIDTHS, EPOCHS, 1000)
            for _ in range(repeats):
                for name, executor in pools.items():
                    times[name]["sweep"].append(_seconds(executor, data, WIDTHS, EPOCHS, 1000))
                    times[name]["empty"].append(_seconds(executor, data, range(1, 1 + EMPTY_TASKS), 1, 10))
    finally:
        torch.set_num_threads(threads)
    return times


def table(times: dict[str, Any]) -> str:
    lines = ["| one thread each | sweep, s | speed against 1 worker | a one-step task, ms |", "|---" * 4 + "|"]
    for name, found in times.items():
        sweep, each = median(found["sweep"]), 1000 * median(found["empty"]) / EMPTY_TASKS
        lines.append(f"| {name} | {sweep:.1f} | {median(times['1 worker']['sweep']) / sweep:.2f}× | {each:.0f} |")
    return "\n".join(lines)
