"""Sums and means, within a row and over the rows of the batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..cpu.compiler import Int, Real, Reals
from ..cpu.elementwise import Loops, apply, loops_over, put, scaled
from ..cpu.emit import Variable, loop
from ..cpu.program import Array, Plan
from ..cpu.values import Pointer, lanes, lanes_below, splat, sum_of_lanes, where
from ..graph import Op, View
from ..tracing import Tracer, matches, refuse, rewrites
from .operands import in_lanes
from .views import reshaped


@dataclass(frozen=True)
class Sum(Op):
    """Sums along the dimensions in which ``out`` has one element."""

    x: View
    scale: float

    def forward(self, plan: Plan) -> None:
        out = plan[self.out.expand(self.x.shape)]
        plan.fill(out.data, self.out.storage.size * plan.pitch)
        apply(plan, scaled, [out._replace(adds=True)], [plan[self.x]], [self.scale])

    def backward(self, plan: Plan) -> None:
        apply(plan, scaled, [plan.gradient_to(self.x)], [plan.gradient(self.out.expand(self.x.shape))], [self.scale])


@dataclass(frozen=True)
class BatchSum(Op):
    """Gives every lane the sum over the rows."""

    x: View
    scale: float

    @property
    def mixes_rows(self) -> bool:
        return True

    def forward(self, plan: Plan) -> None:
        self._sum(plan, plan[self.out], plan.pitch, plan[self.x])

    def backward(self, plan: Plan) -> None:
        self._sum(plan, plan.gradient_to(self.x), plan.rows, plan.gradient(self.out))

    def _sum(self, plan: Plan, out: Array, filled: int, source: Array) -> None:
        loops = loops_over(out.shape, (source.strides, out.strides), plan.pitch, joins_run=False)
        plan.add(_sum_rows, loops, source.data, plan.rows, out.data, filled, int(out.adds), self.scale)


def _sum_rows(
    _: Pointer, loops: Loops, source: Reals, rows: Int, out: Reals, filled: Int, adds: Int, scale: Real
) -> None:
    for values, results in loops(source, out):
        total = Variable(splat(0))
        for at in loop(loops.run, lanes()):
            total.value += where(lanes_below(rows - at), values.load(at), 0)
        result = splat(sum_of_lanes(total.value) * scale)
        for at in loop(loops.run, lanes()):
            put(results + at, where(lanes_below(filled - at), result, 0), adds > 0)


def _dims(rank: int, dim: int | Sequence[int] | None) -> list[int]:
    given = [dim] if isinstance(dim, int) else dim or range(rank)
    return [place % rank for place in given] if rank else []


def _reduce(
    is_mean: bool, tracer: Tracer, input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any
) -> View:
    dims = _dims(input.ndim, options.pop("axis", dim))
    keepdim = options.pop("keepdims", keepdim)
    if options.get("dtype") not in (None, tracer.weights.dtype):
        refuse("a sum or mean in another dtype than the model's")
    x = in_lanes(tracer, input)
    whole = x.dtype is not None and not is_mean and options.get("dtype") is None
    shape = [1 if place in dims else size for place, size in enumerate(x.shape)]
    if (count := x.numel // prod(shape)) > 1:
        x = tracer.add(Sum(tracer.new(shape, x, x.order), x, 1 / count if is_mean else 1.0))
    if x.axis in dims:
        x = tracer.add(BatchSum(tracer.new(shape, None, x.order), x, 1 / tracer.batch if is_mean else 1.0))
    kept = [1 if place in dims else size for place, size in enumerate(input.shape) if keepdim or place not in dims]
    return reshaped(tracer, x, kept)._replace(dtype=torch.int64 if whole else None)


matches("sum")(partial(_reduce, False))
matches("mean")(partial(_reduce, True))


@rewrites("var")
def _variance(
    input: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Tensor:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    count = prod(input.shape[place] for place in _dims(input.ndim, dim))
    squares = (input - input.mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    return squares / (count - (unbiased if correction is None else correction))


def _length(squares: Tensor) -> Tensor:
    """Take a root whose gradient at 0 is 0, as that of torch's norms is."""
    return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())


@rewrites("norm", torch.linalg.vector_norm)
def _norm(input: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor:
    if options.get("ord", p) not in (2, "fro") or options.get("dtype") is not None:
        refuse("norms other than the 2-norm in the model's dtype")
    return _length(input.square().sum(dim, keepdim=keepdim))


rewrites(F.normalize)(lambda input, p=2, dim=1, eps=1e-12: input / _norm(input, p, dim, True).clamp(min=eps))


rewrites("std")(lambda input, *args, **kwargs: _length(_variance(input, *args, **kwargs)))
rewrites("any")(lambda input, dim=None, keepdim=False: (input != 0).sum(dim, keepdim=keepdim) > 0)
