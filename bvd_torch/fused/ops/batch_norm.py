"""BatchNorm, with its running statistics. Both passes go through the tensor twice: for the sums, and for the result."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..cpu.compiler import Int, Real, Reals, Table
from ..cpu.elementwise import pass_gradient, put
from ..cpu.emit import Variable, loop, when
from ..cpu.program import Array, Plan
from ..cpu.values import (
    STREAM_LINES,
    Pointer,
    Value,
    at_least,
    constant,
    intrinsic,
    lanes,
    lanes_below,
    real,
    splat,
    sum_of_lanes,
    where,
)
from ..graph import View
from ..tracing import Tracer, matches, refuse
from .operands import WithEpilogue, dims_of, distinct


@dataclass(frozen=True)
class BatchNorm(WithEpilogue):
    """The channels are the last dimension. ``running`` is the mean and the variance, if they are kept."""

    x: View
    weight: View
    bias: View
    running: tuple[View, ...]
    uses_batch: bool
    momentum: float
    eps: float

    @property
    def mixes_rows(self) -> bool:
        return self.uses_batch

    def forward(self, plan: Plan) -> None:
        channels = self.x.shape[-1]
        kept = plan.saved[self.out.storage] = _Kept(*(plan.scratch(channels) for _ in _Kept._fields))
        running = tuple(plan[view].data for view in self.running) or (kept.scale, kept.shift)
        plan.add(
            _forward,
            _Grid.of(plan, plan[self.x], plan[self.out], plan[self.skip or self.out]),
            (plan[self.weight].data, plan[self.bias].data, *running),
            kept,
            plan.scratch(2 * channels * plan.lanes),
            (self.uses_batch, self.skip is not None, self.relu),
            (self.momentum, self.eps),
        )

    def backward(self, plan: Plan) -> None:
        # Without a skip connection, the sign of the result follows from the input, which is read anyway.
        gradient = plan.gradient(self.out) if self.skip is None else self.gradient_before_relu(plan)
        channels = self.x.shape[-1]
        wanted = plan.wants(self.x)
        in_place = wanted and self.skip is None and plan.hand_over(self.out, self.x)
        target = plan.gradient_to(self.x) if wanted and not in_place else gradient
        plan.add(
            _backward,
            _Grid.of(plan, plan[self.x], gradient, target),
            tuple(
                plan.gradient_to(v).data if plan.wants(v) else plan.scratch(channels) for v in (self.weight, self.bias)
            ),
            plan.saved[self.out.storage],
            plan.scratch(2 * channels * plan.lanes),
            (self.uses_batch, self.relu and self.skip is None, wanted, target.adds),
        )
        pass_gradient(plan, self.out, self.skip)


class _Kept(NamedTuple):
    """For each channel. The result is ``x * scale + shift``."""

    mean: Reals
    inverse: Reals
    scale: Reals
    shift: Reals


class _Grid(NamedTuple):
    """The pixels and channels of three arrays."""

    arrays: tuple[Reals, ...]
    pixels: Table
    count: Int
    steps: tuple[Int, ...]
    channels: Int
    rows: Int

    @classmethod
    def of(cls, plan: Plan, *arrays: Array) -> _Grid:
        pixels = np.stack([array.offsets(slice(-1)) for array in arrays], 1)
        steps = tuple(array.strides[-1] for array in arrays)
        return cls(tuple(array.data for array in arrays), pixels, len(pixels), steps, arrays[0].shape[-1], plan.rows)

    def cells(self, *, backwards: bool = False) -> Iterator[tuple[Value, list[Pointer]]]:
        """Emit the loops over pixels and channels, and give the channel and its rows in each array."""
        for pixel in loop(self.count):
            row = 3 * (self.count - 1 - pixel if backwards else pixel)
            starts = [array + self.pixels[row + place] for place, array in enumerate(self.arrays)]
            for number in loop(self.channels):
                channel = self.channels - 1 - number if backwards else number
                yield channel, [start + channel * step for start, step in zip(starts, self.steps, strict=True)]

    def add_up(self, sums: Pointer, terms: Any) -> Iterator[tuple[Value, Value, Value]]:
        """Emit two sums of ``terms(channel, starts)(at)`` for each channel, and then a loop that gives them."""
        for at in loop(2 * lanes() * self.channels, lanes()):
            sums.store(at, splat(0))
        # What was written last is still in the cache, and the next pass begins where this one ends.
        for channel, starts in self.cells(backwards=True):
            of_vector = terms(channel, starts)
            totals = Variable(splat(0)), Variable(splat(0))
            for at in loop(self.rows, lanes()):
                for total, term in zip(totals, of_vector(at), strict=True):
                    total.value += term
            for place, total in enumerate(totals):
                own = sums + (2 * channel + place) * lanes()
                own.store(0, own.load() + total.value)
        for channel in loop(self.channels):
            own = sums + 2 * channel * lanes()
            yield channel, sum_of_lanes(own.load()), sum_of_lanes(own.load(lanes()))


def _forward(
    _: Pointer,
    grid: _Grid,
    weights: tuple[Reals, ...],
    kept: _Kept,
    sums: Reals,
    flags: tuple[Int, ...],
    numbers: tuple[Real, ...],
) -> None:
    weight, bias, running_mean, running_variance = weights
    uses_batch, has_skip, relu = flags
    momentum, eps = numbers

    def keep(channel: Value, mean: Value, variance: Value) -> None:
        inverse = 1 / intrinsic("sqrt", variance + eps)
        kept.mean[channel], kept.inverse[channel] = mean, inverse
        kept.scale[channel] = weight[channel] * inverse
        kept.shift[channel] = bias[channel] - mean * weight[channel] * inverse

    def deviations(channel: Value, starts: list[Pointer]) -> Any:
        origin = kept.mean[channel]

        def of_vector(at: Value) -> tuple[Value, Value]:
            deviation = where(lanes_below(grid.rows - at), starts[0].stream(at, -1) - origin, 0)
            return deviation, deviation * deviation

        return of_vector

    with when(uses_batch > 0):
        # The sums are of deviations from the mean of a few values, which keeps one pass accurate.
        middle = grid.arrays[0] + grid.pixels[grid.count // 2 * 3]
        few = where(grid.rows < lanes(), grid.rows, lanes())
        for channel in loop(grid.channels):
            values = where(lanes_below(few), middle.load(channel * grid.steps[0]), 0)
            kept.mean[channel] = sum_of_lanes(values) / few.to(real())
        count = (grid.count * grid.rows).to(real())
        for channel, total, squares in grid.add_up(sums, deviations):
            mean = kept.mean[channel] + total / count
            variance = at_least(squares / count - total / count * (total / count), 0)
            running_mean[channel] += momentum * (mean - running_mean[channel])
            running_variance[channel] += momentum * (variance * count / (count - 1) - running_variance[channel])
            keep(channel, mean, variance)
    with when(uses_batch.equals(0)):
        for channel in loop(grid.channels):
            keep(channel, running_mean[channel], running_variance[channel])
    floor = where(relu > 0, constant(0, real()), -np.inf)
    for channel, (x, out, skip) in grid.cells():
        scale, shift = splat(kept.scale[channel]), splat(kept.shift[channel])
        for at in loop(grid.rows, lanes()):
            (out + at).prefetch(STREAM_LINES)
            result = Variable(x.stream(at) * scale + shift)
            with when(has_skip > 0):
                result.value += skip.stream(at)
            out.store(at, at_least(result.value, floor))


def _backward(
    _: Pointer, grid: _Grid, gradients: tuple[Reals, ...], kept: _Kept, sums: Reals, flags: tuple[Int, ...]
) -> None:
    of_weight, of_bias = gradients
    uses_batch, gates, wanted, adds = flags
    floor = where(gates > 0, constant(0, real()), -np.inf)

    def gated(channel: Value, starts: list[Pointer], direction: int = -1) -> Any:
        """Give a function for the gradient before the ReLU, and its product with the input's deviation."""
        mean, scale, shift = (splat(values[channel]) for values in (kept.mean, kept.scale, kept.shift))

        def of_vector(at: Value) -> tuple[Value, Value]:
            x = starts[0].stream(at, direction)
            gradient = where(x * scale + shift <= floor, 0, starts[1].stream(at, direction))
            return gradient, gradient * (x - mean)

        return of_vector

    share = uses_batch.to(real()) / (grid.count * grid.rows).to(real())
    for channel, total, along in grid.add_up(sums, gated):
        inverse, scale = kept.inverse[channel], kept.scale[channel]
        of_bias[channel] += total
        of_weight[channel] += along * inverse
        sums[2 * channel * lanes()] = -scale * along * inverse * inverse * share
        sums[2 * channel * lanes() + 1] = -scale * total * share
    with when(wanted > 0):
        for channel, starts in grid.cells():
            of_vector = gated(channel, starts, 1)
            slope, level = (splat(sums[2 * channel * lanes() + place]) for place in (0, 1))
            mean, scale = splat(kept.mean[channel]), splat(kept.scale[channel])
            for at in loop(grid.rows, lanes()):
                result = of_vector(at)[0] * scale + ((starts[0].load(at) - mean) * slope + level)
                (starts[2] + at).prefetch(STREAM_LINES)
                put(starts[2] + at, where(lanes_below(grid.rows - at), result, 0), adds > 0)


@matches(F.batch_norm)
def _batch_norm(
    tracer: Tracer,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> View:
    x = distinct(tracer, input)
    dims_of(x, 1, "BatchNorm whose channels run")
    if training and tracer.batch > 1 and x.axis is None:
        refuse("BatchNorm of a tensor that is the same for all rows")
    channels = input.shape[1]
    weight = torch.ones(channels, device="cpu") if weight is None else weight
    bias = torch.zeros(channels, device="cpu") if bias is None else bias
    vectors = [tracer.weight(v, "BatchNorm") for v in (weight, bias, running_mean, running_var) if v is not None]
    if any(view.shape != (channels,) or view.strides[0] > 1 for view in vectors):
        refuse("BatchNorm with weights that are not contiguous")
    if training and running_mean is not None:
        if not {id(running_mean), id(running_var)} <= tracer.weights.names.keys():
            refuse("BatchNorm with running statistics that are not buffers")
        tracer.weights.written.update(str(view.storage.name) for view in vectors[2:])
    x = x.movedim(1, -1)
    op = BatchNorm(
        tracer.new_like(x), x, vectors[0], vectors[1], tuple(vectors[2:]), bool(training), float(momentum), float(eps)
    )
    return tracer.add(op).movedim(-1, 1)
