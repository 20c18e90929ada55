"""How the cost of error bars and of an ensemble curve grows with the members."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from statistics import median

import torch

import bvd_torch as bvd
from bvd_torch.plans import Plan

from . import hardware

MEMBERS = (100, 1000)
POINTS = 100
CLASSES = 10
REPEATS = 3
_CPU = torch.device("cpu")


def _runs(members: int) -> dict[str, bvd.Run]:
    """Random logits under each plan. The learner only supplies the plan's groups."""
    torch.manual_seed(0)
    data = bvd.Data.split(torch.randn(5 * POINTS, 2), torch.arange(5 * POINTS) % CLASSES, pool=4 * POINTS)
    plans: dict[str, Plan] = {
        "Subsample": bvd.Subsample(members, 200),
        "Disjoint": bvd.Disjoint(members, 200),
        "Crossed": bvd.Crossed(200, samples=members // 10, seeds=10),
    }
    outputs = torch.randn(members, POINTS, CLASSES)
    return {
        name: replace(
            bvd.measure(bvd.KNN(1), data, plan, device=_CPU, progress=False), outputs=outputs, output="logits"
        )
        for name, plan in plans.items()
    }


def _standard_errors(run: bvd.Run, loss: str) -> object:
    return run.decompose(loss).stderr


def time_error_bars() -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {}
    for members in MEMBERS:
        runs = _runs(members)
        works = {
            f"`{loss}` with `stderr`, `{plan}`": partial(_standard_errors, run, loss)
            for plan, run in runs.items()
            for loss in ("zero_one", "squared")
        }
        works["`ensemble_curve(sizes=[1, 3, 9])`"] = partial(runs["Subsample"].ensemble_curve, sizes=[1, 3, 9])
        for name, work in works.items():
            seconds.setdefault(name, []).append(median(hardware.seconds(work, _CPU) for _ in range(REPEATS)))
    return seconds


def table(seconds: dict[str, list[float]]) -> str:
    lines = [f"| call | {MEMBERS[0]:,} members, ms | {MEMBERS[1]:,} members, ms | ratio |", "|---|---|---|---|"]
    for name, (few, many) in seconds.items():
        lines.append(f"| {name} | {1000 * few:.0f} | {1000 * many:.0f} | {many / few:.1f}× |")
    return "\n".join(lines)
