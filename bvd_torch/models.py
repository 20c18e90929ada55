"""Plain torch modules with a width: a perceptron, and convolutional nets for small images."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import pairwise

from torch import Tensor, nn

from ._utils.arguments import check_int

__all__ = ["cnn", "mlp", "resnet18"]


def mlp(
    inputs: int,
    hidden: Iterable[int],
    outputs: int,
    *,
    activation: Callable[[], nn.Module] = nn.ReLU,
    bias: bool = True,
) -> nn.Sequential:
    """Build linear layers of the widths in ``hidden``, with an activation after each but the last.

    It maps ``(batch, ...)`` with ``inputs`` values a row, images included, to ``(batch, outputs)``.

    >>> sum(p.numel() for p in mlp(64, [32], 10).parameters())
    2410
    """
    if not isinstance(hidden, Iterable):
        raise ValueError(f"hidden must be a list of widths, such as [{hidden}], not {hidden!r}")
    if isinstance(activation, nn.Module) or not callable(activation):
        raise ValueError(f"activation must make a module, as the class nn.Tanh does, but is {activation!r}")
    widths = [
        check_int(inputs, "inputs"),
        *(check_int(width, "a hidden width") for width in hidden),
        check_int(outputs, "outputs"),
    ]
    layers: list[nn.Module] = [nn.Flatten()]
    for depth, (fan_in, fan_out) in enumerate(pairwise(widths)):
        if depth:
            layers.append(activation())
        layers.append(nn.Linear(fan_in, fan_out, bias=bias))
    return nn.Sequential(*layers)


def cnn(width: int, channels: int = 3, classes: int = 10) -> nn.Sequential:
    """Build four 3×3 convolutions of 1, 2, 4 and 8 times ``width``, and a linear layer.

    Each has BatchNorm and ReLU. The last three are max-pooled by 2, and then what is left by its
    maximum, so ``(batch, channels, height, width)`` may have any size.
    """
    fan_in = check_int(channels, "channels")
    width = check_int(width, "width")
    layers: list[nn.Module] = []
    for stage in range(4):
        fan_out = width * 2**stage
        layers += [nn.Conv2d(fan_in, fan_out, 3, padding=1, bias=False), nn.BatchNorm2d(fan_out), nn.ReLU()]
        layers += [nn.MaxPool2d(2, ceil_mode=True)] if stage else []
        fan_in = fan_out
    return nn.Sequential(
        *layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(fan_in, check_int(classes, "classes"))
    )


def resnet18(width: int = 64, channels: int = 3, classes: int = 10) -> nn.Sequential:
    """Build a pre-activation ResNet-18 with a 3×3 stem, and stages of 1, 2, 4 and 8 times ``width``.

    >>> sum(p.numel() for p in resnet18(64).parameters())
    11172170
    """
    fan_in = width = check_int(width, "width")
    layers: list[nn.Module] = [nn.Conv2d(check_int(channels, "channels"), width, 3, padding=1, bias=False)]
    for stage in range(4):
        fan_out = width * 2**stage
        layers += [_Block(fan_in, fan_out, 2 if stage else 1), _Block(fan_out, fan_out, 1)]
        fan_in = fan_out
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(fan_in, check_int(classes, "classes"))]
    return nn.Sequential(*layers, nn.BatchNorm2d(fan_in), nn.ReLU(inplace=True), *head)


class _Block(nn.Module):
    """Adds two pre-activated 3×3 convolutions to a shortcut."""

    def __init__(self, fan_in: int, fan_out: int, stride: int) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm2d(fan_in)
        self.conv1 = nn.Conv2d(fan_in, fan_out, 3, stride, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(fan_out)
        self.conv2 = nn.Conv2d(fan_out, fan_out, 3, 1, 1, bias=False)
        self.shortcut = nn.Conv2d(fan_in, fan_out, 1, bias=False) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.norm1(x).relu_()
        residual: Tensor = self.conv2(self.norm2(self.conv1(active)).relu_())
        # A slice and not a strided convolution, which oneDNN gets wrong for few channels laid out last.
        return residual + (x if self.shortcut is None else self.shortcut(active[:, :, ::2, ::2]))
