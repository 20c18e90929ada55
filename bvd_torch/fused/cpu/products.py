"""Matrix products and transposes. The sums of a product are listed in tables, so it knows nothing of geometry."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from .compiler import Int, Reals, Table
from .emit import Variable, cases, loop, repeat_while, when
from .program import Plan
from .values import TARGET, Pointer, Value, at_least, at_most, lanes, shuffle, splat, where

# What is done to a tile of a product on its way to memory. GATE gives zero where another matrix is not positive.
NOTHING, RELU, GATE = range(3)


class Matrix(NamedTuple):
    """The distances between its rows, its columns and its groups. Vectors of columns need a step of 1."""

    data: Reals
    stride: Int
    step: Int = 1
    group: Int = 0

    def at(self, row: Int = 0, column: Int = 0, group: Int = 0, offset: Int = 0) -> Matrix:
        """Take the part that begins there."""
        return self._replace(data=self.data + (offset + group * self.group + row * self.stride + column * self.step))

    def transposed(self) -> Matrix:
        return self._replace(stride=self.step, step=self.stride)

    def vector(self, row: Int, column: Int = 0) -> Pointer:
        return self.data + row * self.stride + column  # type: ignore[no-any-return]


class Sums(NamedTuple):
    """Each sum has an offset in the result and a range of terms. Each term has an offset in both factors."""

    sums: Table
    size: Int
    terms: Table

    @classmethod
    def of(cls, places: np.ndarray, sum_of_term: np.ndarray, first: np.ndarray, second: np.ndarray) -> Sums:
        """Sum number i goes to ``places[i]``. Its terms keep their order, and it may have none."""
        order = np.argsort(sum_of_term, kind="stable")
        bounds = 2 * np.searchsorted(sum_of_term[order], np.arange(len(places) + 1))
        return cls(np.stack([places, bounds[:-1], bounds[1:]], 1), len(places), np.stack([first, second], 1)[order])

    def __call__(self) -> Iterator[tuple[Value, Value, Callable[[], Iterator[tuple[Value, Value]]]]]:
        """Emit the loop over the sums. It gives the number, the offset, and a function that emits the terms' loop."""

        def terms(start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
            return ((self.terms[at], self.terms[at + 1]) for at in loop(stop, 2, start=start))

        for number in loop(self.size):
            row = self.sums + 3 * number
            yield number, row[0], partial(terms, row[1], row[2])


_ZERO = np.zeros(1, np.int64)
ONE_PRODUCT = Sums.of(*[_ZERO] * 4)


class Sizes(NamedTuple):
    rows: Int
    columns: Int
    depth: Int
    groups: Int = 1


def multiply(
    plan: Plan,
    out: Matrix,
    a: Matrix,
    b: Matrix,
    sizes: Sizes,
    sums: Sums = ONE_PRODUCT,
    *,
    start: Matrix | None = None,
    bias: Matrix | None = None,
    finish: int = NOTHING,
    gate: Matrix | None = None,
) -> None:
    """Plan ``out = start + bias + the sum of a @ b``, with one bias for each row and columns in whole vectors."""
    optional = start or out, int(start is not None), bias or out, int(bias is not None)
    plan.add(_multiply, out, a, b, sizes, sums, *optional, finish, gate or out)


def _multiply(
    _: Pointer,
    out: Matrix,
    a: Matrix,
    b: Matrix,
    sizes: Sizes,
    sums: Sums,
    start: Matrix,
    has_start: Int,
    bias: Matrix,
    has_bias: Int,
    finish: Int,
    gate: Matrix,
) -> None:
    def tile(row: Value, height: int, columns: range) -> None:
        places = list(product(range(height), columns))

        def vectors_of(matrix: Matrix) -> list[Pointer]:
            lines = list(
                accumulate([matrix.stride] * (height - 1), initial=matrix.at(row, 0, group, offset + column).data)
            )
            return [lines[i] + j for i, j in places]

        totals = [Variable(splat(0)) for _ in places]
        with when(has_start > 0):
            for total, vector in zip(totals, vectors_of(start), strict=True):
                total.value = vector.load()
        with when(has_bias > 0):
            shifts = bias.at(row, 0, group)
            by_row = [splat(shifts.data[i * bias.stride]) for i in range(height)]
            for total, (i, _j) in zip(totals, places, strict=True):
                total.value += by_row[i]
        left, right = a.at(row, 0, group).data, b.at(0, 0, group, column).data
        for in_a, in_b in terms():
            for k in loop(sizes.depth):
                a_column, b_row = left + (in_a + k * a.step), right + (in_b + k * b.stride)
                factors = [splat(a_column[i * a.stride]) for i in range(height)], {j: b_row.load(j) for j in columns}
                for total, (i, j) in zip(totals, places, strict=True):
                    total.value += factors[0][i] * factors[1][j]
        results = vectors_of(out)
        with when(sums.size > 1):
            for result in results:
                (result + to_later_sum).prefetch()
        for how in cases(finish, [NOTHING, RELU, GATE]):
            gates = vectors_of(gate) if how == GATE else results
            for total, result, other in zip(totals, results, gates, strict=True):
                value = where(other.load() <= 0, 0, total.value) if how == GATE else total.value
                result.store(0, at_least(value, 0) if how == RELU else value)

    widest = TARGET.get().tile_vectors
    for number, offset, terms in sums():  # noqa: B007
        to_later_sum = sums.sums[3 * at_most(number + 2, sums.size - 1)] - offset
        for group in loop(sizes.groups):  # noqa: B007
            for column in loop(sizes.columns, widest * lanes()):
                left_over = (sizes.columns - column + (lanes() - 1)) // lanes()
                for vectors in cases(at_most(left_over, widest) - 1, range(1, widest + 1)):
                    # The tallest tile whose sums fit in the registers beside a row of b and a value of a.
                    tallest = min(8, (TARGET.get().registers - vectors - 1) // vectors // 2 * 2)
                    for row, height in _tiles(sizes.rows, [tallest, 4, 2, 1]):
                        tile(row, height, range(0, vectors * lanes(), lanes()))


def _tiles(length: Value, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Emit a loop for each size, which covers what the larger ones have left. 8 is taken as 4 + 4, and not 6 + 2."""
    done = Variable(0)
    for size in sizes:
        lopsided = 8 if size == 6 else -1
        with repeat_while(lambda: (done.value + size <= length) & ~(length - done.value).equals(lopsided)):  # noqa: B023
            yield done.value, size
            done.value += size


def multiply_lanes(plan: Plan, out: Matrix, a: Matrix, b: Matrix, sizes: Sizes, sums: Sums, *, adds: bool) -> None:
    """Plan ``out = the sum of a @ b`` for matrices whose elements are vectors, so that each lane has its own."""
    plan.add(_multiply_lanes, out, a, b, sizes, sums, int(adds))


def _multiply_lanes(_: Pointer, out: Matrix, a: Matrix, b: Matrix, sizes: Sizes, sums: Sums, adds: Int) -> None:
    heights = [4 if TARGET.get().registers >= 32 else 3, 2, 1]
    for _number, offset, terms in sums():
        for group in loop(sizes.groups):
            for row, height in _tiles(sizes.rows, heights):
                for column, width in _tiles(sizes.columns, [4, 2, 1]):
                    result = out.at(row, column, group, offset)
                    places = list(product(range(height), range(width)))
                    totals = {place: Variable(splat(0)) for place in places}
                    with when(adds > 0):
                        for i, j in places:
                            totals[i, j].value = result.at(i, j).data.load()
                    for in_a, in_b in terms():
                        left, right = a.at(row, 0, group, in_a), b.at(0, column, group, in_b)
                        for k in loop(sizes.depth):
                            a_column = [left.at(i, k).data.load() for i in range(height)]
                            for j in range(width):
                                factor = right.at(k, j).data.load()
                                for i in range(height):
                                    totals[i, j].value += a_column[i] * factor
                    for i, j in places:
                        result.at(i, j).data.store(0, totals[i, j].value)


def transpose(
    plan: Plan,
    out: Matrix,
    source: Matrix,
    rows: int,
    columns: int,
    starts: np.ndarray = _ZERO,
    *,
    repeats: bool = False,
) -> None:
    """Plan the transpose of a matrix at each of the ``starts``, into one group of ``out`` after another.

    The rows of both are padded to whole vectors. The result's padding is zero, or ``repeats`` its last column.
    """
    plan.add(_transpose, out, source, rows, columns, starts, len(starts), int(repeats))


def _transpose(
    _: Pointer, out: Matrix, source: Matrix, rows: Int, columns: Int, starts: Table, count: Int, repeats: Int
) -> None:
    size = lanes()
    for group in loop(count):
        for row in loop(rows, size):
            for column in loop(columns, size):
                block = source.at(row, offset=starts[group] + column)
                result = out.at(column, group=group, offset=row)
                last_row, last_column = rows - row - 1, columns - column - 1
                is_full = (last_row >= size - 1) & (last_column >= size - 1)
                for full in cases(is_full.to(rows.type), [False, True]):
                    square = [block.vector(i if full else at_most(last_row, i)).load() for i in range(size)]
                    if not full:
                        square = [where((last_row >= i) | (repeats > 0), square[i], 0) for i in range(size)]
                    # Vectors beyond the last column go to its place, and are then overwritten.
                    for i, vector in reversed(list(enumerate(_transposed(square)))):
                        result.vector(i if full else at_most(last_column, i)).store(0, vector)


def _transposed(square: list[Value]) -> list[Value]:
    """Transpose a square by interleaving the first half of its rows with the second, log2(n) times over."""
    size = len(square)
    half = size // 2
    low = [lane // 2 + size * (lane % 2) for lane in range(size)]
    high = [lane + half for lane in low]
    for _ in range(size.bit_length() - 1):
        square = [shuffle(square[i], square[i + half], picks) for i in range(half) for picks in (low, high)]
    return square


def copy(out: Pointer, source: Pointer, count: Value) -> None:
    """Emit a copy that touches exactly ``count`` elements, so that it suits rows that are not padded."""
    with when(count < lanes()):
        for i in loop(count):
            out[i] = source[i]
    with when(count >= lanes()):
        last = count - lanes()
        for i in loop(last, lanes()):
            out.store(i, source.load(i))
        out.store(last, source.load(last))
