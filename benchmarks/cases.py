"""The jobs that are timed. On a GPU they run for more epochs, so as to last long enough to matter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

import bvd_torch as bvd

_LOOPS = "loop", "compiled loop"
_IMAGE_LOOPS = *_LOOPS, "channels last"


@dataclass(frozen=True)
class Case:
    title: str
    model: Callable[[], nn.Module]
    data: bvd.Data
    epochs: int
    members: int = 50
    size: int = 2000
    batch_size: int = 100
    bootstrap: bool = False
    precision: str = "float32"
    adam: bool = False  # or SGD with momentum
    widths: tuple[int, ...] = ()  # if the model is an MLP with ReLU
    baselines: tuple[str, ...] = ("loop", "JAX", "vmap", "stacked", "fused")  # those that are timed unless asked

    @property
    def steps(self) -> int:
        return self.epochs * -(-self.size // self.batch_size)


def _labelled(x: Tensor, features: Tensor, points: int) -> bvd.Data:
    """Ten classes set by a random linear map, so that each contender's loss shows what it learnt."""
    y = (features @ torch.randn(features.shape[1], 10)).argmax(1)
    y[:10] = torch.arange(10)
    return bvd.Data(x[:-points], y[:-points], x[-points:], y[-points:])


def _vectors(features: int) -> bvd.Data:
    x = torch.randn(5000, features)
    return _labelled(x, x, 1000)


def _sequential(*widths: int) -> nn.Sequential:
    """A user's own net, not ``models.mlp``."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Perceptron(nn.Module):
    """An MLP as most people write one."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(40, 16)
        self.second = nn.Linear(16, 16)
        self.head = nn.Linear(16, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.relu(self.first(x))
        x = nn.functional.relu(self.second(x))
        return self.head(x)


class Normalised(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(40, 32), nn.Linear(32, 32)])
        self.norms = nn.ModuleList([nn.BatchNorm1d(32), nn.BatchNorm1d(32)])
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = self.dropout(norm(layer(x)).relu())
        return self.head.forward(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(64, 32)
        self.positions = nn.Parameter(torch.zeros(16, 32))
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(2)))
        self.head = nn.Linear(32, 10)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head.forward(self.layers(self.tokens(ids) + self.positions).mean(1))


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.steps = nn.GRU(8, 32, batch_first=True)
        self.head = nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head.forward(self.steps(x)[0][:, -1])


def lenet() -> nn.Sequential:
    convolutions = [nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
    head = [nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    return nn.Sequential(*convolutions, nn.Flatten(), *head)


def _dense(widths: tuple[int, ...], epochs: int, gpu: bool) -> Case:
    title = "-".join(map(str, widths))
    return Case(title, partial(_sequential, *widths), _vectors(widths[0]), 50 if gpu else epochs, widths=widths)


def _as_class(gpu: bool) -> Case:
    return Case("40-16-16-10 as a class, Adam", Perceptron, _vectors(40), 50, adam=True, widths=(40, 16, 16, 10))


def _digits(gpu: bool) -> Case:
    widths = 64, 32, 10
    model = partial(_sequential, *widths)
    case = Case("64-32-10 on digits", model, bvd.datasets.digits(), 100, size=1000, bootstrap=True, widths=widths)
    return replace(case, baselines=(*case.baselines, "mlxtend"))


def _normalised(gpu: bool) -> Case:
    return Case(
        "40-32-32-10, BatchNorm and dropout", Normalised, _vectors(40), 50 if gpu else 15, baselines=(*_LOOPS, "vmap")
    )


def _transformer(gpu: bool) -> Case:
    ids = torch.randint(64, (2500, 16))
    data = _labelled(ids, nn.functional.one_hot(ids).sum(1).float(), 500)
    epochs = 50 if gpu else 3
    return Case("transformer of width 32", Transformer, data, epochs, 20, 1024, 32, baselines=(*_LOOPS, "vmap"))


def _gru(gpu: bool) -> Case:
    x = torch.randn(2500, 40, 8)
    data = _labelled(x, x[:, -3:].sum(1), 500)
    return Case("GRU of width 32 over 40 steps", Reader, data, 50 if gpu else 6, 20, 1024, 64, baselines=_LOOPS[:1])


def _lenet(gpu: bool) -> Case:
    x = torch.randn(2500, 1, 28, 28)
    data = _labelled(x, nn.functional.avg_pool2d(x, 7).flatten(1), 500)
    return Case("LeNet", lenet, data, 50 if gpu else 12, 10, 1024, 128, baselines=_IMAGE_LOOPS)


def _resnet(width: int, members: int, size: int, epochs: int, gpu: bool) -> Case:
    members, size, epochs, points = (20, 12_800, 6, 2000) if gpu else (members, size, epochs, 128)
    x = torch.randn(size + points, 3, 32, 32)
    data, model = _labelled(x, x.mean((2, 3)), points), partial(bvd.models.resnet18, width)
    baselines = (*_IMAGE_LOOPS, *["JAX"] * (width == 4))
    return Case(f"ResNet-18 of width {width}", model, data, epochs, members, size, 128, baselines=baselines)


CASES: dict[str, Callable[[bool], Case]] = {
    "small": partial(_dense, (40, 16, 16, 10), 50),
    "class": _as_class,
    "digits": _digits,
    "width64": partial(_dense, (40, 64, 64, 10), 25),
    "medium": partial(_dense, (40, 300, 300, 10), 10),
    "wide": partial(_dense, (784, 1024, 10), 3),
    "batchnorm": _normalised,
    "transformer": _transformer,
    "gru": _gru,
    "lenet": _lenet,
    "resnet1": partial(_resnet, 1, 4, 512, 16),
    "resnet4": partial(_resnet, 4, 4, 512, 12),
    "resnet16": partial(_resnet, 16, 2, 256, 12),
    "resnet64": partial(_resnet, 64, 2, 128, 6),
}
