"""What the usual recipe costs a fused ResNet."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from statistics import median

import torch

import bvd_torch as bvd

from . import hardware


def time_recipe(device: torch.device, repeats: int) -> dict[int, dict[str, float]]:
    """Time whole jobs with and without the recipe, in turns, for each width."""
    x, y = torch.randint(256, (1152, 3, 32, 32), dtype=torch.uint8), torch.arange(1152) % 10
    data = bvd.Data(x[:1024], y[:1024], x[1024:], y[1024:])
    found = {}
    for width in (1, 4):
        sgd = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
        plain = bvd.Net(partial(bvd.models.resnet18, width), epochs=32 // width, optimizer=sgd)
        whole = replace(
            plain,
            augment=[bvd.CropFlip(), bvd.Cutout()],
            mix=bvd.Mixup(),
            ema=0.99,
            loss=torch.nn.CrossEntropyLoss(label_smoothing=0.1),
            scheduler=bvd.WarmupCosine(),
        )
        jobs = [
            partial(bvd.measure, net, data, bvd.Disjoint(2), device=device, progress=False) for net in (plain, whole)
        ]
        turns = [[hardware.seconds(job, device) for job in jobs] for _ in range(repeats + 1)][1:]
        found[width] = {"plain": median(turn[0] for turn in turns), "speed": median(a / b for a, b in turns)}
    return found


def table(results: dict[int, dict[str, float]]) -> str:
    rows = (f"| {width} | {own['plain']:.2f} | {own['speed']:.0%} |" for width, own in results.items())
    return "\n".join(["| width | without, s | speed with the recipe |", "|---" * 3 + "|", *rows])
