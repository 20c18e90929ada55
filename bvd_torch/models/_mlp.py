"""The multilayer perceptron."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import pairwise

from torch import nn

from .._utils.arguments import check_int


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
