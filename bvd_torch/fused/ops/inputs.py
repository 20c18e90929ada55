"""Reading a batch: gathering its rows, normalising bytes, augmenting and mixing, and turning rows into lanes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from ..cpu.compiler import Int, Reals
from ..cpu.emit import cases, loop
from ..cpu.products import Matrix, copy, transpose
from ..cpu.program import FIRST_ROW, STEP, Call, Plan, round_up, row_stride
from ..cpu.values import (
    BYTE,
    INT32,
    INT64,
    Pointer,
    Value,
    at_least,
    at_most,
    constant,
    lane_numbers,
    lanes,
    real,
    shuffle,
    splat,
    where,
)
from ..graph import Op, Shape
from ..kernel import Crop

_MIX_FIELDS = 6


@dataclass(frozen=True)
class Input(Op):
    source: str  # "x", "labels", or under a mix "partners" for the partners' labels and "weight"

    def forward(self, plan: Plan) -> None:
        out = Matrix(plan[self.out].data, plan.pitch)
        if self.source == "x":
            transpose(plan, out, read_rows(plan, self.out.shape[1:]), plan.rows, self.out.numel, repeats=True)
        elif self.source == "weight":
            plan.add(_read_mix_weight, out)
        else:
            plan.add(_read_labels, self.source, out, self.out.numel, plan.rows)


def new_rows(plan: Plan, width: int, margin: int = 0) -> Matrix:
    """Make room for a matrix with a row of whole vectors for each of the batch's rows."""
    stride = row_stride(width, plan.lanes)
    margin = round_up(margin, plan.target.line)
    return Matrix(plan.scratch(plan.rows * stride + 2 * margin) + margin, stride)


def read_rows(plan: Plan, shape: Shape) -> Matrix:
    """Plan the reading of the rows, which have this shape, as the recipe says."""
    recipe = plan.layout.recipe
    width = prod(shape)
    image = (width // prod(shape[-2:]), *shape[-2:]) if len(shape) > 1 else (1, 1, width)
    augmentations = recipe.augmentations if plan.training else ()
    margin = max((plan.lanes + part[0] for part in augmentations), default=0)
    rows = new_rows(plan, width, margin)
    if recipe.pixels is None:
        plan.add(_read_floats, rows, plan.rows, width)
    else:
        numbers = np.array(recipe.pixels, f"f{plan.target.itemsize}")
        plan.add(_read_bytes, rows, plan.rows, numbers, len(numbers), width // len(numbers))
    for place, part in enumerate(augmentations):
        draws = place, len(augmentations)
        if isinstance(part, Crop):
            source, rows = rows, new_rows(plan, width, margin)
            plan.add(_crop, rows, source, plan.rows, image, draws, part.padding)
        else:
            plan.add(_cut_out, rows, plan.rows, image, draws, part.size)
    if recipe.mix and plan.training:
        source, rows = rows, new_rows(plan, width)
        plan.add(_mix, recipe.mix, rows, source, plan.rows, image)
    return rows


def _first(call: Call) -> Value:
    """Give the place among the call's positions of the first row that is in work."""
    return call.bounds[call.cursor[STEP]] + call.cursor[FIRST_ROW]  # type: ignore[no-any-return]


def _pool_rows(call: Call, rows: Value) -> Iterator[tuple[Value, Value]]:
    positions = call.positions + _first(call)
    return ((row, call.rows[positions[row].to(INT64)]) for row in loop(rows))


def _read_floats(words: Pointer, out: Matrix, rows: Int, width: Int) -> None:
    call = Call.at(words)
    for row, number in _pool_rows(call, rows):
        copy(out.vector(row), Pointer.at(call.x, real()) + number * width, width)


def _read_bytes(words: Pointer, out: Matrix, rows: Int, numbers: Reals, channels: Int, size: Int) -> None:
    call = Call.at(words)
    for row, number in _pool_rows(call, rows):
        for channel in loop(channels):
            source = Pointer.at(call.x, BYTE) + (number * channels + channel) * size
            values = out.vector(row, channel * size)
            scale, shift = numbers[2 * channel], numbers[2 * channel + 1]
            for at in loop(size & -lanes(), lanes()):
                values.store(at, source.load(at).to(INT32).to(real()) * scale + shift)
            for at in loop(size, start=size & -lanes()):
                values[at] = source[at].to(INT32).to(real()) * scale + shift


def _mix_draw(call: Call) -> Pointer:
    return call.mixes + call.cursor[STEP] * _MIX_FIELDS  # type: ignore[no-any-return]


def _read_mix_weight(words: Pointer, out: Matrix) -> None:
    for at in loop(out.stride, lanes()):
        out.data.store(at, splat(_mix_draw(Call.at(words))[0]))


def _read_labels(words: Pointer, source: str, out: Matrix, width: Int, rows: Int) -> None:
    call = Call.at(words)
    positions = call.positions + _first(call)
    shift = _mix_draw(call)[1].to(INT64) if source == "partners" else None
    for k in loop(width):
        for lane in loop(out.stride):
            row = at_most(lane, rows - 1)
            position = positions[row if shift is None else (row + shift) % rows].to(INT64)
            out.vector(k)[lane] = call.labels[position * width + k]


def _draws(words: Pointer, rows: Value, draws: tuple[Int, ...]) -> Iterator[tuple[Value, Value]]:
    call = Call.at(words)
    place, count = draws
    return ((row, call.draws[(_first(call) + row) * count + place]) for row in loop(rows))


def _crop(
    words: Pointer, out: Matrix, source: Matrix, rows: Int, image: tuple[Int, ...], draws: tuple[Int, ...], padding: Int
) -> None:
    """Emit the crops and flips. Vectors overrun a line, into the margins at most, and the next overwrites that."""
    channels, height, width = image
    span = 2 * padding + 1
    for row, draw in _draws(words, rows, draws):
        down, across = draw % span - padding, draw // span % span - padding
        for mirrored in cases((draw >= span * span).to(INT64), [False, True]):
            for channel in loop(channels):
                for y in loop(height):
                    line = source.vector(row, (channel * height + at_most(at_least(y + down, 0), height - 1)) * width)
                    columns = where((y + down >= 0) & (y + down < height), width, 0).to(INT32)
                    for x in loop(width, lanes()):
                        first = (width - x - lanes() if mirrored else x) + across
                        numbers = lane_numbers() + first.to(INT32)
                        values = where((numbers >= 0) & (numbers < columns), line.load(first), 0)
                        values = shuffle(values, values, range(lanes())[::-1]) if mirrored else values
                        out.vector(row, (channel * height + y) * width).store(x, values)


def _box(image: tuple[Int, ...], top: Value, bottom: Value, left: Value, right: Value) -> Iterator[Value]:
    """Emit a loop over the pixels of all channels in the part of a box that is in the image."""
    channels, height, width = image
    for channel in loop(channels):
        for y in loop(at_most(bottom, height), start=at_least(top, 0)):
            for x in loop(at_most(right, width), start=at_least(left, 0)):
                yield (channel * height + y) * width + x


def _cut_out(
    words: Pointer, images: Matrix, rows: Int, image: tuple[Int, ...], draws: tuple[Int, ...], size: Int
) -> None:
    for row, draw in _draws(words, rows, draws):
        top, left = draw // image[2] - size // 2, draw % image[2] - size // 2
        for pixel in _box(image, top, top + size, left, left + size):
            images.vector(row)[pixel] = constant(0, real())


def _mix(words: Pointer, kind: str, out: Matrix, source: Matrix, rows: Int, image: tuple[Int, ...]) -> None:
    draw = _mix_draw(Call.at(words))
    weight, (shift, *edges) = draw[0], (draw[place].to(INT64) for place in range(1, _MIX_FIELDS))
    for row in loop(rows):
        own, partner = source.vector(row), source.vector((row + shift) % rows)
        for at in loop(prod(image), lanes()):
            blend = partner.load(at) + weight * (own.load(at) - partner.load(at))
            out.vector(row).store(at, blend if kind == "mixup" else own.load(at))
        for pixel in _box(image, *edges) if kind == "cutmix" else ():
            out.vector(row)[pixel] = partner[pixel]


def write_rows(plan: Plan, values: Matrix, width: int) -> None:
    """Plan the copy of predictions from the lanes to the call's output."""
    rows = new_rows(plan, width)
    transpose(plan, rows, values, width, plan.rows)
    plan.add(_write_rows, rows, plan.rows, width)


def _write_rows(words: Pointer, source: Matrix, rows: Int, width: Int) -> None:
    call = Call.at(words)
    for row in loop(rows):
        copy(call.out + (_first(call) + row) * width, source.vector(row), width)
