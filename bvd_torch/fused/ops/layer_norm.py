"""LayerNorm, RMSNorm, GroupNorm and InstanceNorm: each standardises a part of a row, then scales and shifts it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..cpu.compiler import Int, Real
from ..cpu.elementwise import Lines, put
from ..cpu.emit import Variable, when
from ..cpu.program import Plan
from ..cpu.values import Pointer, intrinsic, real, splat
from ..graph import Op, Shape, View
from ..tracing import Tracer, matches, refuse, rewrites
from .operands import dims_of, distinct


@dataclass(frozen=True)
class Standardise(Op):
    x: View
    dims: Shape
    eps: float
    centres: bool

    def forward(self, plan: Plan) -> None:
        shape = tuple(1 if dim in self.dims else size for dim, size in enumerate(self.x.shape))
        arrays = plan[self.x], plan[self.out], plan.saved.setdefault(self.out.storage, plan.new(shape))
        plan.add(_forward, Lines.of(plan, self.dims, *arrays), self.eps, self.centres)

    def backward(self, plan: Plan) -> None:
        arrays = plan.gradient_to(self.x), plan[self.out], plan.saved[self.out.storage], plan.gradient(self.out)
        plan.add(_backward, Lines.of(plan, self.dims, *arrays), self.centres, int(arrays[0].adds))


def _forward(_: Pointer, lines: Lines, eps: Real, centres: Int) -> None:
    share = 1 / lines.length.to(real())
    for starts in lines():
        total, squares = Variable(splat(0)), Variable(splat(0))
        with when(centres > 0):
            for x, *_others in lines.along(starts):
                total.value += x.load()
        mean = total.value * share
        for x, *_others in lines.along(starts):
            squares.value += (x.load() - mean) * (x.load() - mean)
        inverse = 1 / intrinsic("sqrt", squares.value * share + eps)
        starts[2].store(0, inverse)
        for x, out, _inverse in lines.along(starts):
            out.store(0, (x.load() - mean) * inverse)


def _backward(_: Pointer, lines: Lines, centres: Int, adds: Int) -> None:
    share = 1 / lines.length.to(real())
    for starts in lines():
        total, along = Variable(splat(0)), Variable(splat(0))
        for _target, y, _inverse, gradient in lines.along(starts):
            total.value += gradient.load()
            along.value += gradient.load() * y.load()
        level, slope, inverse = total.value * (share * centres.to(real())), along.value * share, starts[2].load()
        for target, y, _inverse, gradient in lines.along(starts):
            put(target, (gradient.load() - level - slope * y.load()) * inverse, adds > 0)


def _standardise(tracer: Tracer, input: Tensor, last: int, eps: float, centres: bool, weight: Any, bias: Any) -> Tensor:
    x = distinct(tracer, input)
    dims = dims_of(x, range(-last, 0), "normalising")
    result = tracer.stand_in(tracer.add(Standardise(tracer.new_like(x), x, dims, float(eps), centres)))
    with tracer:
        return _affine(result, weight, bias)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is None:
        return x if bias is None else x + bias
    return x * weight if bias is None else torch.addcmul(bias, x, weight)


@matches(F.layer_norm)
def _layer_norm(
    tracer: Tracer,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    return _standardise(tracer, input, len(normalized_shape), eps, True, weight, bias)


@matches(F.rms_norm, torch.rms_norm)
def _rms_norm(
    tracer: Tracer, input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None
) -> Tensor:
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    return _standardise(tracer, input, len(normalized_shape), eps, False, weight, None)


@rewrites(F.group_norm)
def _group_norm(input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    groups = input.unflatten(1, (num_groups, -1))
    weight, bias = (None if part is None else part.reshape(-1, *[1] * (input.ndim - 2)) for part in (weight, bias))
    return _affine(F.layer_norm(groups, groups.shape[2:], eps=eps).flatten(1, 2), weight, bias)


@rewrites(F.instance_norm)
def _instance_norm(
    input: Tensor, running_mean: Any = None, weight: Any = None, bias: Any = None, **options: Any
) -> Tensor:
    if running_mean is not None:
        refuse("InstanceNorm with running statistics")
    return F.group_norm(input, input.shape[1], weight, bias, options["eps"])
