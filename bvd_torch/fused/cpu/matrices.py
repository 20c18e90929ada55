"""Products, transposes and copies of matrices whose rows are padded to whole vectors."""

from __future__ import annotations

from enum import IntEnum
from itertools import product
from typing import NamedTuple

from .emit import Variable, cases, loop, repeat_while, routine, when
from .values import TARGET, Pointer, Value, at_least, at_most, lanes, shuffle, splat, where

# A long sum is taken in parts, so that the columns of b under a tile stay in the cache from one tile to the next.
_DEPTH_AT_ONCE = 384


class Matrix(NamedTuple):
    """``stride`` and ``step`` are the distances between rows and between columns. Vectors need a step of 1."""

    data: Pointer
    stride: Value | int
    step: Value | int = 1

    def at(self, row: Value | int, column: Value | int = 0) -> Matrix:
        """The part that begins there."""
        return Matrix(self.data + row * self.stride + column * self.step, self.stride, self.step)

    def transposed(self) -> Matrix:
        return Matrix(self.data, self.step, self.stride)

    def load(self, row: Value | int, column: Value | int = 0) -> Value:
        return (self.data + row * self.stride).load(column)

    def store(self, row: Value | int, column: Value | int, vector: Value) -> None:
        (self.data + row * self.stride).store(column, vector)


class Finish(IntEnum):
    """What is done to a tile of a product on its way to memory."""

    NOTHING = 0
    RELU = 1
    RELU_BACKWARD = 2  # zero where ``gate``, which has the result's stride, is not positive


def padded(count: Value) -> Value:
    return (count + (lanes() - 1)) & -lanes()


def _tile_heights(vectors: int) -> list[int]:
    """The tallest tile whose sums fit in the registers beside a row of b and a value of a, then smaller ones."""
    tallest = min(8, (TARGET.get().registers - vectors - 1) // vectors // 2 * 2)
    return [tallest, 4, 2]


def multiply(
    out: Matrix,
    start: Matrix,
    a: Matrix,
    b: Matrix,
    rows: Value,
    columns: Value,
    depth: Value,
    finish: Value | int,
    gate: Pointer,
) -> None:
    """``out = start + a @ b``, with each sum taken in order.

    ``rows`` is rounded up to an even number, and ``columns`` to whole vectors.
    """
    for first in loop(depth, _DEPTH_AT_ONCE):
        stop = at_most(first + _DEPTH_AT_ONCE, depth)
        so_far = Matrix(out.data.unless(first.equals(0), start.data), where(first > 0, out.stride, start.stride))
        how = where(stop < depth, Finish.NOTHING.value, finish)
        _multiply(out, so_far, a.at(0, first), b.at(first), rows, columns, stop - first, how, gate)


@routine
def _multiply(
    out: Matrix,
    start: Matrix,
    a: Matrix,
    b: Matrix,
    rows: Value,
    columns: Value,
    depth: Value,
    finish: Value,
    gate: Pointer,
) -> None:
    def tile(row: Value, column: Value, height: int, vectors: int) -> None:
        places = list(product(range(height), range(0, vectors * lanes(), lanes())))
        sums = {(i, j): Variable(start.at(row, column).load(i, j)) for i, j in places}
        for k in loop(depth):
            b_row = {j: b.load(k, column + j) for j in range(0, vectors * lanes(), lanes())}
            a_column = [splat(a.at(row, k).at(i).data[0]) for i in range(height)]
            for i, j in places:
                sums[i, j].value += a_column[i] * b_row[j]
        for how in cases(finish, list(Finish)):
            for i, j in places:
                result = sums[i, j].value
                if how is Finish.RELU:
                    result = at_least(result, 0)
                elif how is Finish.RELU_BACKWARD:
                    result = where(Matrix(gate, out.stride).at(row, column).load(i, j) <= 0, 0, result)
                out.at(row, column).store(i, j, result)

    widest = TARGET.get().tile_vectors
    for column in loop(columns, widest * lanes()):
        for vectors in cases(at_most(padded(columns - column) // lanes(), widest) - 1, range(1, widest + 1)):
            row = Variable(0)
            for height in _tile_heights(vectors):
                with repeat_while(lambda: row.value + (height - 1) <= rows):  # noqa: B023
                    tile(row.value, column, height, vectors)
                    row.value += height


@routine
def transpose(out: Matrix, source: Matrix, rows: Value, columns: Value) -> None:
    """``rows`` and ``columns`` are the source's, and are rounded up to whole vectors."""
    for row in loop(rows, lanes()):
        for column in loop(columns, lanes()):
            square = [source.load(row + i, column) for i in range(lanes())]
            for i, vector in enumerate(_transposed(square)):
                out.store(column + i, row, vector)


def _transposed(square: list[Value]) -> list[Value]:
    """Interleaving the first half of the rows with the second, log2(n) times over, transposes them."""
    size = len(square)
    half = size // 2
    low = [lane // 2 + size * (lane % 2) for lane in range(size)]
    high = [lane + half for lane in low]
    for _ in range(size.bit_length() - 1):
        square = [shuffle(square[i], square[i + half], picks) for i in range(half) for picks in (low, high)]
    return square


def add_rows(out: Pointer, start: Pointer, source: Matrix, rows: Value, columns: Value) -> None:
    """``out = start + source.sum(0)``, in four sums that need not wait for each other."""
    for column in loop(columns, lanes()):
        sums = [Variable(start.load(column)), *(Variable(splat(0)) for _ in range(3))]
        for row in loop(rows - 3, 4):
            for i, total in enumerate(sums):
                total.value += source.load(row + i, column)
        for row in loop(rows, start=rows & -4):
            sums[0].value += source.load(row, column)
        out.store(column, (sums[0].value + sums[1].value) + (sums[2].value + sums[3].value))


def copy(out: Pointer, source: Pointer, count: Value) -> None:
    """Touches exactly ``count`` elements, so it suits rows that are not padded."""
    with when(count < lanes()):
        for i in loop(count):
            out[i] = source[i]
    with when(count >= lanes()):
        last = count - lanes()
        for i in loop(last, lanes()):
            out.store(i, source.load(i))
        out.store(last, source.load(last))
