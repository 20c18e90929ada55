"""Softmax and its logarithm. A row's elements are in different vectors, so nothing is summed across lanes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ..cpu import functions
from ..cpu.compiler import Int
from ..cpu.elementwise import Lines, put
from ..cpu.emit import Variable
from ..cpu.program import Plan
from ..cpu.values import Pointer, Value, at_least, splat, where
from ..graph import Op, View
from ..tracing import Tracer, matches, refuse
from .operands import dims_of, distinct


@dataclass(frozen=True)
class Softmax(Op):
    """Under the kind ``"attention"``, a line that is all minus infinity gives zeros, as in torch's attention."""

    x: View
    dim: int
    kind: str  # or "softmax", or "log"

    def forward(self, plan: Plan) -> None:
        plan.add(_forward, self.kind, Lines.of(plan, (self.dim,), plan[self.x], plan[self.out]))

    def backward(self, plan: Plan) -> None:
        arrays = plan.gradient_to(self.x), plan[self.out], plan.gradient(self.out)
        kind = "log" if self.kind == "log" else "softmax"
        plan.add(_backward, kind, Lines.of(plan, (self.dim,), *arrays), int(arrays[0].adds))


def largest(lines: Lines, starts: list[Pointer]) -> Value:
    """Emit the search for the maximum along a line of the first array."""
    found = Variable(splat(-math.inf))
    for x, *_ in lines.along(starts):
        found.value = at_least(x.load(), found.value)
    return found.value


def _forward(_: Pointer, kind: str, lines: Lines) -> None:
    for starts in lines():
        top = largest(lines, starts)
        total = Variable(splat(0))
        for x, out in lines.along(starts):
            power = functions.exp(x.load() - top)
            total.value += power
            out.store(0, x.load() - top if kind == "log" else power)
        scale = functions.log(total.value) if kind == "log" else 1 / total.value
        for _x, out in lines.along(starts):
            result = out.load() - scale if kind == "log" else out.load() * scale
            out.store(0, where(top.equals(-math.inf), 0, result) if kind == "attention" else result)


def _backward(_: Pointer, kind: str, lines: Lines, adds: Int) -> None:
    for starts in lines():
        total = Variable(splat(0))
        for _target, y, gradient in lines.along(starts):
            total.value += gradient.load() if kind == "log" else gradient.load() * y.load()
        for target, y, gradient in lines.along(starts):
            if kind == "log":
                put(target, gradient.load() - functions.exp(y.load()) * total.value, adds > 0)
            else:
                put(target, (gradient.load() - total.value) * y.load(), adds > 0)


def softmax(kind: str, tracer: Tracer, input: Tensor, dim: int | None = None, dtype: Any = None, **_: Any) -> View:
    if dtype not in (None, tracer.weights.dtype):
        refuse("softmax in another dtype than the model's")
    x = distinct(tracer, input)
    implicit = 0 if input.ndim in (0, 1, 3) else 1
    (dim,) = dims_of(x, implicit if dim is None else dim, "softmax")
    return tracer.add(Softmax(tracer.new_like(x), x, dim, kind))


matches("softmax")(partial(softmax, "softmax"))
matches("log_softmax")(partial(softmax, "log"))
