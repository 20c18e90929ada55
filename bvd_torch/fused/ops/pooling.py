"""Max, average and adaptive pooling, and the maximum along a dimension."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..cpu.compiler import Int, Table
from ..cpu.elementwise import put
from ..cpu.emit import Variable, loop
from ..cpu.products import Matrix, Sums
from ..cpu.program import Array, Plan
from ..cpu.values import Pointer, lanes, real, splat, where
from ..graph import Op, View
from ..tracing import Tracer, matches, refuse
from .filters import Window, terms_of
from .operands import dims_of, distinct, per_axis
from .views import reshaped


@dataclass(frozen=True)
class Pool(Op):
    """The channels are the last dimension. An average has each output pixel's ``divisors``, and a maximum has none."""

    x: View
    windows: tuple[Window, ...]
    divisors: tuple[int, ...] | None

    def forward(self, plan: Plan) -> None:
        self._add(plan, _forward, (plan[self.x], plan[self.out]))

    def backward(self, plan: Plan) -> None:
        terms = terms_of(self.windows)
        covers_once = np.array_equal(np.sort(terms.source), np.arange(self.x.numel // self.x.shape[-1]))
        target = plan.gradient_to(self.x, adds=not covers_once)
        self._add(plan, _backward, (plan[self.x], plan[self.out], target, plan.gradient(self.out)), int(target.adds))

    def _add(self, plan: Plan, instruction: Any, arrays: Sequence[Array], *more: int) -> None:
        terms = terms_of(self.windows)
        sources = arrays[0].offsets(slice(-1))[terms.source]
        sums = Sums.of(arrays[1].offsets(slice(-1)), terms.out, sources, terms.out)
        matrices = tuple(Matrix(array.data, array.strides[-1]) for array in arrays)
        kind = "max" if self.divisors is None else "average"
        divisors = np.array(self.divisors or [], np.int64)
        plan.add(instruction, kind, sums, matrices, self.x.shape[-1], plan.pitch, divisors, *more)


def _forward(
    _: Pointer, kind: str, sums: Sums, arrays: tuple[Matrix, ...], channels: Int, pitch: Int, divisors: Table
) -> None:
    x, out = arrays
    for pixel, offset, terms in sums():
        share = 1 / divisors[pixel].to(real()) if kind == "average" else 1
        for channel in loop(channels):
            for at in loop(pitch, lanes()):
                result = Variable(splat(-math.inf if kind == "max" else 0))
                for source, _pixel in terms():
                    value = x.vector(channel, source + at).load()
                    larger = (value > result.value) | ~value.equals(value)
                    result.value = where(larger, value, result.value) if kind == "max" else result.value + value
                out.vector(channel, offset + at).store(0, result.value * share)


def _backward(
    _: Pointer, kind: str, sums: Sums, arrays: tuple[Matrix, ...], channels: Int, pitch: Int, divisors: Table, adds: Int
) -> None:
    """Emit the backward pass. The first of equal maxima takes the gradient, as in torch."""
    x, out, target, gradient = arrays
    for pixel, offset, terms in sums():
        share = 1 / divisors[pixel].to(real()) if kind == "average" else 1
        for channel in loop(channels):
            for at in loop(pitch, lanes()):
                left = Variable(gradient.vector(channel, offset + at).load() * share)
                largest = out.vector(channel, offset + at).load()
                for source, _pixel in terms():
                    part = left.value
                    if kind == "max":
                        taken = x.vector(channel, source + at).load().equals(largest)
                        part, left.value = where(taken, part, 0), where(taken, 0, part)
                    put(target.vector(channel, source + at), part, adds > 0)


def _pool(tracer: Tracer, input: Tensor, windows: Sequence[Window], counts: Sequence[np.ndarray] | None = None) -> View:
    """Pool the last dimensions. An average divides by the product of one count for each axis."""
    x = distinct(tracer, input)
    dims_of(x, range(-len(windows), 0), "pooling")
    channel = -len(windows) - 1
    x = x.movedim(channel, -1)
    leading = [Window(size, size) for size in x.shape[:channel]]
    divisors = None
    if counts is not None:
        ones = [np.ones(window.outputs, np.int64) for window in leading]
        divisors = tuple(reduce(np.multiply.outer, [*ones, *counts]).ravel().tolist())
    shape = *(window.outputs for window in (*leading, *windows)), x.shape[-1]
    out = tracer.new(shape, x, range(len(shape)))
    return tracer.add(Pool(out, x, (*leading, *windows), divisors)).movedim(-1, channel)


def _sliding(
    axes: int, input: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> list[Window]:
    settings = (per_axis(value, axes) for value in (kernel_size, stride or kernel_size, padding, dilation))
    return [
        Window.sliding(size, kernel, step, pad, gap, ceil)
        for size, kernel, step, pad, gap in zip(input.shape[-axes:], *settings, strict=True)
    ]


def _max_pool(
    axes: int,
    tracer: Tracer,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> View:
    return _pool(tracer, input, _sliding(axes, input, kernel_size, stride, padding, dilation, ceil_mode))


def _average_pool(
    axes: int,
    tracer: Tracer,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> View:
    windows = _sliding(axes, input, kernel_size, stride, padding, 1, ceil_mode)
    padded = [w._replace(inputs=w.inputs + 2 * w.padding, padding=0) if count_include_pad else w for w in windows]
    counts = [np.bincount(window.terms().out) for window in padded]
    if divisor_override:
        counts = [np.full_like(own, 1 if axis else divisor_override) for axis, own in enumerate(counts)]
    return _pool(tracer, input, windows, counts)


def _adaptive_pool(
    axes: int, averages: bool, tracer: Tracer, input: Tensor, output_size: Any, return_indices: bool = False
) -> View:
    sizes = zip(input.shape[-axes:], per_axis(output_size, axes), strict=True)
    windows = [Window(inputs, outputs or inputs, 0) for inputs, outputs in sizes]
    return _pool(tracer, input, windows, [np.bincount(w.terms().out) for w in windows] if averages else None)


for _axes in (1, 2, 3):
    matches(getattr(F, f"max_pool{_axes}d"), getattr(torch, f"max_pool{_axes}d"))(partial(_max_pool, _axes))
    matches(f"avg_pool{_axes}d")(partial(_average_pool, _axes))
    matches(getattr(F, f"adaptive_max_pool{_axes}d"))(partial(_adaptive_pool, _axes, False))
    matches(f"adaptive_avg_pool{_axes}d")(partial(_adaptive_pool, _axes, True))


@matches("max")
def _max(tracer: Tracer, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if not isinstance(dim, int) or input.ndim < 2:
        if dim is None or isinstance(dim, int):
            refuse("max over a whole tensor")
        with tracer:
            return torch.maximum(input, dim)
    x = tracer.stand_in(tracer.view(input).movedim(dim, -1))
    shape = list(input.shape)
    shape[dim % input.ndim : dim % input.ndim + 1] = [1] * keepdim
    pooled = _pool(tracer, x, [Window(input.shape[dim], 1, 0)]).movedim(-1, dim)
    return torch.return_types.max((tracer.stand_in(reshaped(tracer, pooled, shape)), tracer.blank(shape, torch.int64)))
