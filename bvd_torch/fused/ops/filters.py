"""Sliding windows, and the three products of a convolution: its result, and its gradients by input and by weight.

A list of terms says which input pixel meets which output pixel, under which tap. Pools use the same lists.
Tensors are ``(*pixels, channels)`` in the lanes, and a weight is ``(outputs, inputs, *taps)`` of plain numbers.
"""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..cpu.elementwise import add_lanes
from ..cpu.products import Matrix, Sizes, Sums, multiply, multiply_lanes, transpose
from ..cpu.program import Array, Plan, row_stride
from ..graph import Shape, contiguous_strides

_PIXELS = slice(-1)
_TAPS = slice(2, None)
# A weight's gradient is summed over about this many rows of pixels at a time, which stay in the cache for all taps.
_ROWS_AT_ONCE = 1024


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


def _is_wide(shape: Shape, lanes: int) -> bool:
    """Tell whether a weight's gradient repays transposing the input."""
    return shape[1] >= 2 * lanes and shape[0] >= 16


def filter_strides(shape: Shape, lanes: int) -> Shape:
    """Lay a weight out as one matrix for each tap, with padding against collisions in the cache."""
    row = row_stride(shape[1], lanes if _is_wide(shape, lanes) else 1)
    matrix = row_stride(shape[0] * row, lanes)
    return row, 1, *(matrix * stride for stride in contiguous_strides(shape[2:]))


def _channels(array: Array, groups: int) -> Matrix:
    return Matrix(array.data, array.strides[-1], 1, array.shape[-1] // groups * array.strides[-1])


def _first_tap(weight: Array, groups: int) -> Matrix:
    return Matrix(weight.data, weight.strides[0], weight.strides[1], weight.shape[0] // groups * weight.strides[0])


def convolve(
    plan: Plan, out: Array, x: Array, weight: Array, terms: Terms, groups: int = 1, *, back: bool = False, **extras: Any
) -> None:
    """Plan the result from the input ``x``. Going ``back``, plan the input's gradient from the result's.

    The ``extras`` are those of ``multiply``, with ``start`` as an array that lies as ``out`` does.
    """
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]
    matrix = _first_tap(weight, groups)
    own, other = terms.out, terms.source
    if back:
        matrix, outputs, inputs, own, other = matrix.transposed(), inputs, outputs, other, own
    sums = Sums.of(out.offsets(_PIXELS), own, weight.offsets(_TAPS)[terms.tap], x.offsets(_PIXELS)[other])
    start = out if out.adds else extras.pop("start", None)
    sizes = Sizes(outputs, plan.pitch, inputs, groups)
    result, source = _channels(out, groups), _channels(x, groups)
    multiply(plan, result, matrix, source, sizes, sums, start=start and _channels(start, groups), **extras)


class WeightGradient:
    """Adds up a weight's gradient, which is a sum over the rows and so across the lanes.

    A wide weight's is an ordinary product with the transposed input. Otherwise each lane keeps a sum of its own, and
    ``finish`` adds those up.
    """

    def __init__(self, plan: Plan, gradient: Array, groups: int = 1) -> None:
        self._plan = plan
        self._gradient = gradient
        self._groups = groups
        shape, (row, step, *_) = gradient.shape, gradient.strides
        has_room = shape[1] % plan.lanes == 0 or (row, step) == filter_strides(shape, plan.lanes)[:2] != (shape[1], 1)
        self._by_lane = None
        if not (groups == step == 1 and _is_wide(shape, plan.lanes) and has_room):
            *taps, outputs, inputs = (plan.lanes * stride for stride in contiguous_strides((*shape[2:], *shape[:2])))
            self._by_lane = Array(plan.scratch(prod(shape) * plan.lanes), shape, (outputs, inputs, *taps))
            plan.fill(self._by_lane.data, prod(shape) * plan.lanes)

    def add(self, gradient: Array, x: Array, terms: Terms) -> None:
        """Plan the sum of the products of a result's gradient with the input."""
        plan, groups = self._plan, self._groups
        target = self._by_lane or self._gradient
        outputs, inputs = target.shape[0] // groups, target.shape[1]
        taps = target.offsets(_TAPS)
        keys, sum_of_term = np.unique(
            terms.out // max(1, _ROWS_AT_ONCE // plan.pitch) * len(taps) + terms.tap, return_inverse=True
        )
        of_sums = taps[keys % len(taps)], sum_of_term, gradient.offsets(_PIXELS)[terms.out]
        out = _first_tap(target, groups)
        left, right = _channels(gradient, groups), _channels(x, groups)
        if self._by_lane:
            sums = Sums.of(*of_sums, x.offsets(_PIXELS)[terms.source])
            sizes = Sizes(outputs, inputs, plan.pitch // plan.lanes, groups)
            vectors = left._replace(step=plan.lanes), right._replace(step=plan.lanes).transposed()
            multiply_lanes(plan, out, *vectors, sizes, sums, adds=True)
            return
        row = row_stride(inputs, plan.lanes)
        pixels = x.offsets(_PIXELS)
        transposed = Matrix(plan.scratch(len(pixels) * plan.rows * row), row, 1, plan.rows * row)
        transpose(plan, transposed, right, inputs, plan.rows, pixels)
        sums = Sums.of(*of_sums, terms.source * transposed.group)
        multiply(plan, out, left, transposed, Sizes(outputs, inputs, plan.rows), sums, start=out)

    def finish(self) -> None:
        if self._by_lane:
            add_lanes(self._plan, self._gradient, self._by_lane, self._plan.lanes)
