"""The small nets that ``bvd check`` trains. They are smooth, so that float32's rounding stays small."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..data import Data
from ..learners import Net
from ..plans import Subsample

SIDE = 6
FEATURES = SIDE * SIDE
CLASSES = 3
# Blocks of four and two members, and a short last batch in each epoch.
PLAN = Subsample(members=6, size=200)
BLOCK_SIZE = 4
BATCH_SIZE = 32
EPOCHS = 6
SGD = partial(torch.optim.SGD, lr=0.03, momentum=0.9, weight_decay=0.01)
# With the usual eps, Adam would scale up the rounding of a gradient near 0.
ADAM = partial(torch.optim.Adam, lr=0.01, eps=1e-4)


def make_data() -> Data:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(500, FEATURES, generator=generator, device="cpu")
    y = (x @ torch.randn(FEATURES, CLASSES, generator=generator, device="cpu")).argmax(1)
    return Data(x[:400], y[:400], x[400:], y[400:])


def dense(dropout: float) -> nn.Module:
    hidden = [nn.Linear(FEATURES, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 16), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(16, CLASSES))


def normalized(dropout: float) -> nn.Module:
    hidden = [nn.Linear(FEATURES, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(dropout)]
    return nn.Sequential(*hidden, nn.Linear(16, CLASSES))


def convolutional() -> nn.Module:
    layers = [nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3), nn.Tanh()]
    head = [nn.Flatten(), nn.Linear(4 * (SIDE - 4) ** 2, CLASSES)]
    return nn.Sequential(nn.Unflatten(1, (1, SIDE, SIDE)), *layers, *head)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rows = nn.GRU(SIDE, 16, batch_first=True)
        self.head = nn.Linear(16, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.rows(x.view(-1, SIDE, SIDE))
        return self.head(states[:, -1])


class Residual(nn.Module):
    """A residual net that is wide enough for Winograd's convolution."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Unflatten(1, (1, SIDE, SIDE)), nn.Conv2d(1, 16, 3))
        self.block = nn.Sequential(nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 16, 3, padding=1))
        self.head = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16 * (SIDE // 2 - 1) ** 2, CLASSES))

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        return self.head(x + self.block(x))


def transformer(dropout: float) -> nn.Module:
    layer = nn.TransformerEncoderLayer(SIDE, 2, 8, dropout, "gelu", batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (SIDE, SIDE)), layer, nn.Flatten(), nn.Linear(FEATURES, CLASSES))


@dataclass(frozen=True, eq=False)
class Case:
    """A net to check. Engines draw different masks, so ``model`` has its dropout off, and ``with_dropout`` on."""

    name: str
    model: Callable[[], nn.Module]
    with_dropout: Callable[[], nn.Module] | None = None
    optimizer: Callable[..., torch.optim.Optimizer] = SGD

    def net(self, engine: str, *, dropout: bool) -> Net:
        return Net(
            self.with_dropout if dropout and self.with_dropout else self.model,
            epochs=EPOCHS,
            batch_size=BATCH_SIZE,
            optimizer=self.optimizer,
            scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.8),
            checkpoints=[EPOCHS // 2],
            engine=engine,
            block_size=BLOCK_SIZE,
        )


CASES = (
    Case("dense", partial(dense, 0.0)),
    Case("dense, dropout", partial(dense, 0.0), partial(dense, 0.3), ADAM),
    Case("BatchNorm, dropout", partial(normalized, 0.0), partial(normalized, 0.3)),
    Case("convolutional", convolutional),
    Case("residual", Residual),
    Case("transformer", partial(transformer, 0.0), partial(transformer, 0.2)),
    Case("recurrent", Recurrent),
)
