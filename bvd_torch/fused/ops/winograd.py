"""Winograd's convolution F(4×4, 3×3) (Lavin and Gray 2016): 36 products for a tile of 16 outputs, and not 144.

With the rows in the lanes, each of its transforms is a sum of whole runs of floats. The backward pass is the transpose
of the forward one, so both gradients share one transform of the result's.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

import numpy as np

from ..cpu.compiler import Address, Int, Reals, Table
from ..cpu.emit import cases, loop, on_stack
from ..cpu.products import Matrix
from ..cpu.program import TILE, Array, Call, Plan, round_up
from ..cpu.values import INT64, Pointer, Value, at_least, lanes, real, where
from ..graph import Shape
from .filters import WeightGradient, convolve, filter_strides
from .windows import Terms, Window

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


class Winograd:
    """Plans one convolution's passes. Its tensors' channels lie side by side, and its weight as ``filter_strides``."""

    def __init__(self, plan: Plan, windows: tuple[Window, ...], weight: Array) -> None:
        self._plan = plan
        self._windows = windows[1:]
        self._shape = weight.shape[:2]
        self._filters = self._new_filters()
        self._transform(
            "filter", self._filters.data, self._filters.offsets([2]), weight.data, weight.offsets([2, 3]), self._matrix
        )

    def forward(self, out: Array, x: Array, bias: Matrix | None, skip: Array | None, relu: bool) -> None:
        plan = self._plan
        points, results = (plan.new((_POINTS, channels), (0, 1)) for channels in self._shape[::-1])
        with self._tiles(x, out) as outside:
            self._spread("input", points, x, outside)
            convolve(plan, results, points, self._filters, _EACH_POINT)
            if bias is not None:
                point = results._replace(
                    data=results.data + _BIAS_POINT * results.strides[0],
                    shape=results.shape[1:],
                    strides=results.strides[1:],
                    adds=True,
                )
                nothing = Terms(*[np.zeros(0, np.int64)] * 3)
                convolve(plan, point, points, self._filters, nothing, bias=bias)
            self._gather("output", out, results, outside, skip, relu)

    def backward(self, gradient: Array, x: Array, of_input: Array | None, of_weight: Array | None) -> None:
        """``of_input`` is added to."""
        plan = self._plan
        points, results = (plan.new((_POINTS, channels), (0, 1)) for channels in self._shape[::-1])
        if of_weight is not None:
            of_filters = self._new_filters()
            plan.fill(of_filters.data, _POINTS * of_filters.strides[2])
            sums = WeightGradient(plan, of_filters)
        with self._tiles(x, gradient) as outside:
            self._spread("output back", results, gradient, outside)
            if of_weight is not None:
                self._spread("input", points, x, outside)
                sums.add(results, points, _EACH_POINT)
            if of_input is not None:
                convolve(plan, points, results, self._filters, _EACH_POINT, back=True)
                self._gather("input back", of_input, points, outside, of_input, False)
        if of_weight is not None:
            sums.finish()
            taps = of_weight.data, of_weight.offsets([2, 3])
            self._transform(
                "filter back", *taps, of_filters.data, of_filters.offsets([2]), self._matrix, start=of_weight.data
            )

    @property
    def _matrix(self) -> int:
        """The floats of one tap's weights."""
        return round_up(self._shape[0] * filter_strides(self._shape, self._plan.lanes)[0], self._plan.lanes)

    def _new_filters(self) -> Array:
        shape = (*self._shape, _POINTS)
        strides = filter_strides(shape, self._plan.lanes)
        return Array(self._plan.scratch(_POINTS * strides[2]), shape, strides)

    @contextmanager
    def _tiles(self, *arrays: Array) -> Iterator[tuple[Address, Address]]:
        """Repeat for each tile. Pixels beyond the image are read from the first address, and written to the second."""
        plan = self._plan
        floats = max(array.shape[-1] for array in arrays) * plan.pitch
        outside = plan.scratch(floats), plan.scratch(floats)
        plan.fill(outside[0], floats)
        with plan.repeat(TILE, 0, prod(-(-window.outputs // 4) for window in self._windows)):
            yield outside

    def _pixels(self, name: str, image: Array) -> np.ndarray:
        """List the offsets of each tile's 6×6 inputs or 4×4 outputs, with -1 for those beyond the image."""
        places, inside = [], []
        for window, size, stride in zip(self._windows, image.shape[1:], image.strides[1:], strict=False):
            around = np.arange(6) - window.padding if name.startswith("input") else np.arange(4)
            numbers = np.add.outer(np.arange(0, window.outputs, 4), around)
            places.append(numbers * stride)
            inside.append((numbers >= 0) & (numbers < size))
        return np.where(np.logical_and.outer(*inside), np.add.outer(*places), -1).transpose(0, 2, 1, 3).ravel()

    def _spread(self, name: str, points: Array, image: Array, outside: tuple[Address, Address]) -> None:
        run = image.shape[-1] * self._plan.pitch
        self._transform(name, points.data, points.offsets([0]), image.data, self._pixels(name, image), run, outside)

    def _gather(
        self, name: str, image: Array, points: Array, outside: tuple[Address, Address], start: Array | None, relu: bool
    ) -> None:
        run = image.shape[-1] * self._plan.pitch
        self._transform(
            name,
            image.data,
            self._pixels(name, image),
            points.data,
            points.offsets([0]),
            run,
            outside,
            start and start.data,
            relu,
        )

    def _transform(
        self,
        name: str,
        out: Address,
        out_places: np.ndarray,
        source: Address,
        source_places: np.ndarray,
        run: int,
        outside: tuple[Address, Address] | None = None,
        start: Address | None = None,
        relu: bool = False,
    ) -> None:
        """A list of places that is longer than one square has a square for each tile."""
        sides = _matrix_of(name).shape
        tiled = tuple(
            int(len(places) > side**2) for places, side in zip((out_places, source_places), sides, strict=True)
        )
        arrays = out, source, start or out, *(outside or (out, out))
        self._plan.add(_transform, name, arrays, (out_places, source_places), tiled, run, start is not None, relu)


def _matrix_of(name: str) -> np.ndarray:
    matrix = np.array(_MATRICES[name.removesuffix(" back")], np.float64)
    return matrix.T if name.endswith(" back") else matrix


def _transform(
    words: Pointer,
    name: str,
    arrays: tuple[Reals, ...],
    places: tuple[Table, ...],
    tiled: tuple[Int, ...],
    run: Int,
    has_start: Int,
    relu: Int,
) -> None:
    out, source, start, zeros, spare = arrays
    matrix = _matrix_of(name)
    height, width = matrix.shape

    def square(base: Pointer, which: int, side: int, outside: Pointer) -> Pointer:
        """The addresses are kept in memory, as they outnumber the registers."""
        found = on_stack(INT64, side * side)
        own = places[which] + Call.at(words).cursor[TILE] * tiled[which] * side * side
        for place in loop(side * side):
            found[place] = where(own[place] < 0, outside.address(), (base + own[place]).address())
        return found

    results, starts, sources = (
        square(out, 0, height, spare),
        square(start, 0, height, zeros),
        square(source, 1, width, zeros),
    )
    for adds in cases(has_start, [False, True]):
        for at in loop(run, lanes()):
            columns = [
                _times(matrix, [Pointer.at(sources[i * width + j], real()).load(at) for i in range(width)])
                for j in range(width)
            ]
            for i in range(height):
                for j, value in enumerate(_times(matrix, [column[i] for column in columns])):
                    if adds:
                        value += Pointer.at(starts[i * height + j], real()).load(at)
                    if name == "output":
                        value = at_least(value, where(relu > 0, 0, Value(real()(-np.inf))))
                    Pointer.at(results[i * height + j], real()).store(at, value)


def _times(matrix: np.ndarray, vectors: list[Value]) -> list[Value]:
    """Multiply by a matrix. Rows 1 to 4 come in pairs that differ in the signs of their odd terms, and share sums."""

    def combine(factors: np.ndarray, places: range) -> Value | None:
        terms = sorted(
            ((float(factors[at]), vectors[at]) for at in places if factors[at]), key=lambda term: term[0] != 1
        )
        if not terms:
            return None
        total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
        for factor, vector in terms[1:]:
            total = total + vector * factor
        return total

    return [combine(row, range(len(row))) for row in matrix]  # type: ignore[misc]
