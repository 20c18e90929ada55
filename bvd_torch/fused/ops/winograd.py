"""Winograd's convolution F(4×4, 3×3) (Lavin and Gray 2016): 36 products for a tile of 16 outputs, and not 144.

With the rows in the lanes, each of its transforms is a sum of whole runs of floats. The backward pass is the transpose
of the forward one, so both gradients share one transform of the result's.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

import numpy as np

from ..cpu.compiler import Address, Int, Real, Reals, Table
from ..cpu.emit import loop, on_stack
from ..cpu.products import Matrix, Sizes, multiply
from ..cpu.program import TILE, Array, Call, Plan, round_up
from ..cpu.values import INT64, Pointer, Value, at_least, lanes, real, where
from ..graph import Shape
from .filters import Terms, WeightGradient, Window, convolve, filter_strides

# Each is applied to both axes of a square: M x M'.
_MATRICES = {
    "input": [
        [4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1],
    ],
    "output": [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    "filter": np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}  # fmt: skip
_POINTS = 36
_EACH_POINT = Terms(*[np.arange(_POINTS)] * 3)
# Every output of a tile has this point with the factor 1, so a bias is added there.
_BIAS_POINT = 7
# The transforms of one channel of a tile take as long as about this many products.
_TRANSFORM_PRODUCTS = 220
# A tile has more runs than the processor follows by itself.
_LINES_AHEAD = 4


def suits(windows: tuple[Window, ...], weight_shape: Shape) -> bool:
    """Tell whether a convolution without groups has this form, and is faster so."""
    if len(windows) != 3 or windows[0].inputs > 1:
        return False
    if any((window.kernel, window.stride, window.dilation) != (3, 1, 1) for window in windows[1:]):
        return False
    outputs, inputs = weight_shape[:2]
    tiles = prod(-(-window.outputs // 4) for window in windows[1:])
    direct = prod(len(window.terms().out) for window in windows[1:]) * outputs * inputs
    return tiles * (_POINTS * outputs * inputs + _TRANSFORM_PRODUCTS * (outputs + inputs)) < direct


class _Square(NamedTuple):
    """The runs of floats that a transform reads or writes: where each begins, or -1 for one beyond the image."""

    data: Reals
    places: Table
    per_tile: Int  # how far the table goes on from one tile to the next
    outside: Reals  # zeros to read, or room to write

    @classmethod
    def of(cls, array: Array, dims: Sequence[int]) -> _Square:
        return cls(array.data, array.offsets(dims), 0, array.data)


class Winograd:
    """Plans one convolution's passes. Its tensors' channels lie side by side, and its weight as ``filter_strides``."""

    def __init__(self, plan: Plan, windows: tuple[Window, ...], weight: Array) -> None:
        self._plan = plan
        self._windows = windows[1:]
        self._tiles = prod(-(-window.outputs // 4) for window in self._windows)
        self._outputs, self._inputs = weight.shape[:2]
        self._floats_of_a_tap = round_up(self._outputs * weight.strides[0], plan.lanes)
        self._filters = self._new_filters()
        _add(plan, "filter", _Square.of(self._filters, [2]), _Square.of(weight, [2, 3]), self._floats_of_a_tap)

    def forward(self, out: Array, x: Array, bias: Matrix | None, skip: Array | None, relu: bool) -> None:
        plan = self._plan
        points, results, zeros, spare = self._new_buffers()
        with plan.repeat(TILE, 0, self._tiles):
            _add(plan, "input", _Square.of(points, [0]), self._square(x, 6, zeros), self._inputs * plan.pitch)
            convolve(plan, results, points, self._filters, _EACH_POINT)
            if bias is not None:
                point = Matrix(results.data + _BIAS_POINT * results.strides[0], plan.pitch)
                multiply(plan, point, bias, point, Sizes(self._outputs, plan.pitch, 0), start=point, bias=bias)
            pixels, start = self._square(out, 4, spare), skip and self._square(skip, 4, zeros)
            _add(plan, "output", pixels, _Square.of(results, [0]), self._outputs * plan.pitch, start, relu)

    def backward(self, gradient: Array, x: Array, of_input: Array | None, of_weight: Array | None) -> None:
        plan = self._plan
        points, results, zeros, spare = self._new_buffers()
        if of_weight is not None:
            of_filters = self._new_filters()
            plan.fill(of_filters.data, _POINTS * of_filters.strides[2])
            sums = WeightGradient(plan, of_filters)
        with plan.repeat(TILE, 0, self._tiles):
            pixels = self._square(gradient, 4, zeros)
            _add(plan, "output back", _Square.of(results, [0]), pixels, self._outputs * plan.pitch)
            if of_weight is not None:
                _add(plan, "input", _Square.of(points, [0]), self._square(x, 6, zeros), self._inputs * plan.pitch)
                sums.add(results, points, _EACH_POINT)
            if of_input is not None:
                convolve(plan, points, results, self._filters, _EACH_POINT, back=True)
                start = self._square(of_input, 6, zeros)
                if not of_input.adds:  # tiles overlap, and the first to reach a pixel starts from zero
                    start.places[np.unique(start.places, return_index=True)[1]] = -1
                pixels = self._square(of_input, 6, spare)
                _add(plan, "input back", pixels, _Square.of(points, [0]), self._inputs * plan.pitch, start)
        if of_weight is not None:
            sums.finish()
            taps = _Square.of(of_weight, [2, 3])
            _add(plan, "filter back", taps, _Square.of(of_filters, [2]), self._floats_of_a_tap, taps)

    def _new_filters(self) -> Array:
        shape = self._outputs, self._inputs, _POINTS
        strides = filter_strides(shape, self._plan.lanes)
        return Array(self._plan.scratch(_POINTS * strides[2]), shape, strides)

    def _new_buffers(self) -> tuple[Array, Array, Address, Address]:
        """Make room for a tile's transformed inputs and results, and for the pixels beyond the image."""
        plan = self._plan
        floats = max(self._inputs, self._outputs) * plan.pitch
        plan.fill(zeros := plan.scratch(floats), floats)
        points, results = (plan.new((_POINTS, channels), (0, 1)) for channels in (self._inputs, self._outputs))
        return points, results, zeros, plan.scratch(floats)

    def _square(self, image: Array, side: int, outside: Address) -> _Square:
        """List each tile's 6×6 inputs or 4×4 outputs."""
        places, inside = [], []
        for window, size, stride in zip(self._windows, image.shape[1:], image.strides[1:], strict=False):
            numbers = np.add.outer(np.arange(0, window.outputs, 4), np.arange(side) - window.padding * (side == 6))
            places.append(numbers * stride)
            inside.append((numbers >= 0) & (numbers < size))
        table = np.where(np.logical_and.outer(*inside), np.add.outer(*places), -1).transpose(0, 2, 1, 3)
        return _Square(image.data, table.flatten(), side * side, outside)


def _add(
    plan: Plan, name: str, out: _Square, source: _Square, run: int, start: _Square | None = None, relu: bool = False
) -> None:
    """Plan ``out = start + M source M'``. A name that ends in "back" stands for the transposed matrix."""
    plan.add(_transform, name, out, source, start, run, 0.0 if relu else -np.inf)


def _transform(
    words: Pointer, name: str, out: _Square, source: _Square, start: _Square | None, run: Int, floor: Real
) -> None:
    matrix = np.array(_MATRICES[name.removesuffix(" back")], np.float64)
    matrix = matrix.T if name.endswith(" back") else matrix
    height, width = matrix.shape

    def runs(square: _Square, side: int) -> Callable[[int, int], Pointer]:
        """Emit a table of the runs' addresses, which outnumber the registers."""
        found = on_stack(INT64, side * side)
        own = square.places + Call.at(words).cursor[TILE] * square.per_tile
        for place in loop(side * side):
            found[place] = where(own[place] < 0, square.outside.address(), (square.data + own[place]).address())
        return lambda i, j: Pointer.at(found[i * side + j], real())

    def read(place: Pointer, from_afar: bool) -> Value:
        if from_afar:
            place.prefetch(_LINES_AHEAD)
        return place.load()

    results, sources, starts = runs(out, height), runs(source, width), start and runs(start, height)
    to_pixels = name in ("output", "input back")
    for at in loop(run, lanes()):
        columns = [
            _times(matrix, [read(sources(i, j) + at, not to_pixels) for i in range(width)]) for j in range(width)
        ]
        for i in range(height):
            for j, value in enumerate(_times(matrix, [column[i] for column in columns])):
                if to_pixels:
                    (results(i, j) + at).prefetch(_LINES_AHEAD)
                value = value + read(starts(i, j) + at, name == "output") if starts else value
                results(i, j).store(at, at_least(value, floor) if name == "output" else value)


def _times(matrix: np.ndarray, vectors: list[Value]) -> list[Value]:
    """Multiply by a matrix, leaving out its zeros. Each sum starts from a term that needs no product, if it has one."""
    results = []
    for row in matrix.tolist():
        terms = sorted((term for term in zip(row, vectors, strict=True) if term[0]), key=lambda term: term[0] != 1)
        results.append(reduce(operator.add, (vector * factor for factor, vector in terms)))
    return results
