"""Which input pixel meets which output pixel, under which tap. Convolutions and pools differ in nothing else."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    """The window along one axis. A ``kernel`` of 0 stands for the windows of an adaptive pool."""

    inputs: int
    outputs: int
    kernel: int = 1
    stride: int = 1
    padding: int = 0  # before the first input
    dilation: int = 1

    @classmethod
    def sliding(cls, inputs: int, kernel: int, stride: int, padding: int, dilation: int, ceil: bool = False) -> Window:
        room = inputs + 2 * padding - dilation * (kernel - 1) - 1
        outputs = (room + (stride - 1) * ceil) // stride + 1
        outputs -= ceil and (outputs - 1) * stride >= inputs + padding  # no window starts in the padding at the end
        return cls(inputs, outputs, kernel, stride, padding, dilation)

    def terms(self) -> Terms:
        if not self.kernel:
            places = np.arange(self.outputs + 1)[:, None] * self.inputs
            pixels = np.arange(self.inputs)
            out, source = np.nonzero((places[:-1] // self.outputs <= pixels) & (pixels * self.outputs < places[1:]))
            return Terms(out, source, 0 * out)
        out, tap = np.divmod(np.arange(self.outputs * self.kernel), self.kernel)
        source = out * self.stride - self.padding + tap * self.dilation
        inside = (source >= 0) & (source < self.inputs)
        return Terms(out[inside], source[inside], tap[inside])


class Terms(NamedTuple):
    """The numbers of the output pixel, the input pixel and the tap of each term. Those in the padding are left out."""

    out: np.ndarray
    source: np.ndarray
    tap: np.ndarray


@lru_cache(maxsize=64)
def terms_of(windows: tuple[Window, ...]) -> Terms:
    """Combine the axes. The terms are in the order of their output pixels, and then of their taps."""
    found = [np.zeros(1, np.int64)] * 3
    for window in windows:
        sizes = window.outputs, window.inputs, max(1, window.kernel)
        found = [
            np.add.outer(old * size, new).ravel() for old, size, new in zip(found, sizes, window.terms(), strict=True)
        ]
    order = np.lexsort((found[1], found[0]))
    return Terms(*(numbers[order] for numbers in found))
