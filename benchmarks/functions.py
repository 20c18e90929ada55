"""The tensor functions beside one ``sum`` over the same scores, which is the cost of reading them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch

import bvd_torch as bvd

from . import hardware

MEMBERS, VALUES_PER_MEMBER, REPEATS = 50, 5_000_000, 9
CALLS: dict[str, Callable[..., object]] = {
    "squared": bvd.squared,
    "zero_one": bvd.zero_one,
    "squared of logits": partial(bvd.squared, from_logits=True),
    "soft zero_one": partial(bvd.zero_one, soft=True),
    "cross_entropy": partial(bvd.cross_entropy, from_logits=True),
    "its plug-in": partial(bvd.cross_entropy, from_logits=True, unbiased=False),
}


def time_functions(classes: int, device: torch.device) -> dict[str, Any]:
    torch.manual_seed(0)
    points = VALUES_PER_MEMBER // classes
    scores = torch.randn(MEMBERS, points, classes, device=device).softmax(-1)
    labels = torch.randint(classes, (points,), device=device)
    works: dict[str, Callable[[], object]] = {"sum": scores.sum}
    works |= {name: partial(call, scores, labels) for name, call in CALLS.items()}
    rounds = [{name: hardware.seconds(work, device) for name, work in works.items()} for _ in range(REPEATS)]
    return {"shape": list(scores.shape), "seconds": {name: median(times[name] for times in rounds) for name in works}}


def table(results: Sequence[dict[str, Any]]) -> str:
    lines = [f"| scores | `sum`, ms | {' | '.join(CALLS)} |", "|---" * (2 + len(CALLS)) + "|"]
    for result in results:
        seconds = result["seconds"]
        ratios = " | ".join(f"{seconds[name] / seconds['sum']:.1f}×" for name in CALLS)
        lines.append(f"| {' × '.join(f'{n:,}' for n in result['shape'])} | {1000 * seconds['sum']:.0f} | {ratios} |")
    return "\n".join(lines)
