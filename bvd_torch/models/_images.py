"""Convolutional nets for small images, with the width as a setting."""

from __future__ import annotations

from torch import Tensor, nn

from .._utils.arguments import check_int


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
