"""``bvd report`` on a sweep with many checkpoints, beside one table of it, which is the cost of the decompositions."""

from __future__ import annotations

import io
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch

import bvd_torch as bvd
from bvd_torch.cli.report import write_report

from . import hardware

WIDTHS, CHECKPOINTS, MEMBERS = (4, 8), 500, 5


def time_report() -> dict[str, Any]:
    data = bvd.datasets.digits()
    cpu = torch.device("cpu")

    def setup(width: int) -> tuple[bvd.Net, bvd.Data, bvd.Subsample]:
        model = partial(bvd.models.mlp, 64, [width], 10)
        net = bvd.Net(model, epochs=CHECKPOINTS, batch_size=50, checkpoints=tuple(range(1, CHECKPOINTS)))
        return net, data, bvd.Subsample(MEMBERS, 50)

    result = bvd.sweep(setup, {"width": WIDTHS}, device=cpu, progress=False)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return {
            "points": len(data.y_eval),
            "table": hardware.seconds(partial(result.table, "zero_one"), cpu),
            "report": hardware.seconds(partial(write_report, result, Path(folder), Path(folder)), cpu),
        }


def table(result: dict[str, Any]) -> str:
    case = f"{len(WIDTHS)} widths × {CHECKPOINTS} checkpoints, {MEMBERS} members, {result['points']} points"
    times = f"{result['table']:.1f} | {result['report']:.1f} | {result['report'] / result['table']:.1f}×"
    return f"| sweep | `Sweep.table`, s | its report, s | ratio |\n|---|---|---|---|\n| {case} | {times} |"
