"""The jobs that are timed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import nn

import bvd_torch as bvd


@dataclass(frozen=True)
class Case:
    name: str
    model: Callable[[], nn.Module]
    data: bvd.Data
    epochs: int
    members: int = 50
    size: int = 2000
    batch_size: int = 100

    @property
    def steps(self) -> int:
        return self.epochs * -(-self.size // self.batch_size)


def teacher_data(features: int) -> bvd.Data:
    """Ten classes set by a random linear map, so that each contender's loss shows that it learnt."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(5000, features, generator=generator)
    y = (x @ torch.randn(features, 10, generator=generator)).argmax(1)
    return bvd.Data(x[:4000], y[:4000], x[4000:], y[4000:])


def sequential(*widths: int) -> nn.Sequential:
    """A user's own net, not ``models.mlp``."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _dense(widths: tuple[int, ...], cpu_epochs: int, device: torch.device) -> Case:
    epochs = cpu_epochs if device.type == "cpu" else 50
    return Case("-".join(map(str, widths)), partial(sequential, *widths), teacher_data(widths[0]), epochs)


CASES: dict[str, Callable[[torch.device], Case]] = {
    "small": partial(_dense, (40, 16, 16, 10), 50),
    "medium": partial(_dense, (40, 300, 300, 10), 10),
    "wide": partial(_dense, (784, 1024, 10), 4),
}
