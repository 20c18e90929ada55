"""Convolutions with any kernel, stride, padding, dilation and groups. A linear layer is one whose kernel is 1."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..cpu.elementwise import Formula, add_lanes, apply, pass_gradient, same
from ..cpu.products import NOTHING, RELU, Matrix
from ..cpu.program import Array, Plan
from ..graph import Shape, View
from ..tracing import Tracer, matches, refuse
from . import winograd
from .arithmetic import Arithmetic, add, arithmetic, divide, multiply
from .filters import WeightGradient, Window, convolve, filter_strides, terms_of
from .operands import Spread, WithEpilogue, dims_of, distinct, in_lanes, per_axis

# A weight that is computed has a copy for each row, which only a small one can afford.
_MOST_COMPUTED_WEIGHTS = 2**11


@dataclass(frozen=True)
class Convolution(WithEpilogue):
    """The channels are the last dimension, and each of the others has a window."""

    x: View
    weight: View
    bias: View | None
    windows: tuple[Window, ...]
    groups: int = 1

    @property
    def products(self) -> int:
        return prod(self.out.shape[:-1]) * self.weight.numel

    @property
    def is_dense(self) -> bool:
        """Whether it is a linear layer of one vector for each row."""
        return self.weight.shape[1:] == (self.x.numel,)

    def laid_out(self, lanes: int) -> dict[View, Shape]:
        return {self.weight: filter_strides(self.weight.shape, lanes)}

    def forward(self, plan: Plan) -> None:
        out, x, weight = plan[self.out], plan[self.x], plan[self.weight]
        skip = self.skip and plan[self.skip]
        bias = None
        if self.bias is not None:
            step = self.bias.strides[0]
            bias = Matrix(plan[self.bias].data, step, 1, self.bias.numel // self.groups * step)
        is_plain = self.groups == self.x.strides[-1] == 1 and weight.strides == filter_strides(weight.shape, plan.lanes)
        if is_plain and self.weight.is_contiguous and winograd.suits(self.windows, weight.shape):
            plan.saved[self.out.storage] = tiled = winograd.Winograd(plan, self.windows, weight)
            tiled.forward(out, x, bias, skip, self.relu)
        else:
            finish = RELU if self.relu else NOTHING
            convolve(plan, out, x, weight, terms_of(self.windows), self.groups, start=skip, bias=bias, finish=finish)

    def backward(self, plan: Plan) -> None:
        gradient, x = self.gradient_before_relu(plan), plan[self.x]
        if self.bias is not None and plan.wants(self.bias):
            add_lanes(plan, plan.gradient_to(self.bias), _sum_over_pixels(plan, gradient), plan.pitch)
        tiled = plan.saved.get(self.out.storage)
        of_weight = plan.gradient_to(self.weight) if plan.wants(self.weight) else None
        of_input = plan.gradient_to(self.x) if plan.wants(self.x) else None
        if tiled is not None:
            tiled.backward(gradient, x, of_input, of_weight)
        elif of_weight is not None:
            sums = WeightGradient(plan, of_weight, self.groups)
            sums.add(gradient, x, terms_of(self.windows))
            sums.finish()
        if tiled is None and of_input is not None:
            convolve(plan, of_input, gradient, plan[self.weight], terms_of(self.windows), self.groups, back=True)
        pass_gradient(plan, self.out, self.skip)


def _sum_over_pixels(plan: Plan, array: Array) -> Array:
    channels = array.shape[-1:]
    if prod(array.shape) == channels[0]:
        return array._replace(shape=channels, strides=array.strides[-1:])
    total = plan.new(channels)
    plan.fill(total.data, channels[0] * plan.pitch)
    repeated = Array(total.data, array.shape, (*[0] * (len(array.shape) - 1), *total.strides), adds=True)
    apply(plan, same, [repeated], [array])
    return total


def stored(tracer: Tracer, weight: Tensor) -> tuple[View, Formula | None, View | None] | None:
    """Find the stored weight that a tensor is. If it is that times or over one number, give the formula and number."""
    view = tracer.view(weight)
    if view.storage.is_weight:
        return None if view.repeats else (view, None, None)
    producers = {op.out.storage: op for op in tracer.ops}
    op = producers[view.storage]
    if isinstance(op, Arithmetic) and op.formula in (multiply, divide):
        for values, number in [op.operands, op.operands[::-1]][: 1 + (op.formula is multiply)]:
            source = producers[values.storage]
            is_number = number.axis is None and number.without_repeats().numel == 1
            if is_number and isinstance(source, Spread) and source.weight.is_contiguous and values.lies_like(op.out):
                return view._replace(storage=source.weight.storage), op.formula, number._replace(shape=(), strides=())
    return None


def _add(tracer: Tracer, x: View, weight: Tensor, bias: Tensor | None, windows: list[Window], groups: int) -> View:
    """Add a convolution. A number that scales its weight, and a bias that is computed, are applied to the result."""
    dims_of(x, -1, "a linear layer or convolution")
    weights, formula, number = stored(tracer, weight) or refuse("a large layer whose weights are computed in forward")
    shifts = None if bias is None else tracer.view(bias)
    if x.shape[-1] != weight.shape[1] * groups or weights.repeats:
        refuse(f"a weight of shape {tuple(weight.shape)} on {x.shape[-1]} input channels or features")
    own = shifts if shifts and shifts.storage.is_weight and shifts.shape == weight.shape[:1] and not formula else None
    shape = *(window.outputs for window in windows), weight.shape[0]
    out = tracer.add(Convolution(tracer.new(shape, x, range(len(shape))), x, weights, own, tuple(windows), groups))
    out = out if formula is None else arithmetic(formula, tracer, out, number)
    return out if shifts is own else arithmetic(add, tracer, out, shifts)


@matches(F.linear)
def _linear(tracer: Tracer, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 2:
        refuse("a linear layer whose weight is not a matrix")
    if weight.numel() <= _MOST_COMPUTED_WEIGHTS and stored(tracer, weight) is None:
        with tracer:
            product = (input[..., None, :] @ weight.mT[None]).reshape(*input.shape[:-1], -1)
            return product if bias is None else product + bias
    whole = in_lanes(tracer, input)
    x = distinct(tracer, whole.without_repeats(keep=input.ndim - 1))
    out = _add(tracer, x, weight, bias, [Window(size, size) for size in x.shape[:-1]], 1)
    return out.expand((*whole.shape[:-1], weight.shape[0]))


@matches(torch.conv1d, torch.conv2d, torch.conv3d)
def _convolution(
    tracer: Tracer,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> View:
    axes = weight.ndim - 2
    x = distinct(tracer, input)
    dims_of(x, range(-axes, 0), "a convolution")
    x = x.movedim(-axes - 1, -1)
    windows = [Window(size, size) for size in x.shape[: -axes - 1]]
    paddings = per_axis(0 if isinstance(padding, str) else padding, axes)
    for settings in zip(
        input.shape[-axes:], weight.shape[2:], per_axis(stride, axes), paddings, per_axis(dilation, axes), strict=True
    ):
        window = Window.sliding(*settings)
        if padding == "same":
            window = window._replace(outputs=window.inputs, padding=window.dilation * (window.kernel - 1) // 2)
        windows.append(window)
    return _add(tracer, x, weight, bias, windows, groups).movedim(-1, -axes - 1)
