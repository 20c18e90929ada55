"""Sums, products, comparisons and choices, element by element and with broadcasting.

A formula gives its value and then its derivative by each operand. A derivative that is a comparison passes the gradient
or blocks it, so that nothing infinite comes through a branch that was not chosen.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..cpu.elementwise import Formula, apply, pass_gradient, same
from ..cpu.program import Plan
from ..cpu.values import Value, splat, where
from ..graph import Op, View
from ..tracing import Tracer, matches, refuse, rewrites
from .operands import broadcast


@dataclass(frozen=True)
class Arithmetic(Op):
    formula: Formula
    operands: tuple[View, ...]

    def forward(self, plan: Plan) -> None:
        apply(plan, self.formula, [plan[self.out]], [plan[view] for view in self.operands])

    def backward(self, plan: Plan) -> None:
        gradient = plan.gradient(self.out)
        if self.formula is add:
            *copying, last = sorted(filter(plan.wants, self.operands), key=lambda view: not plan.has_gradient(view))
            for view in copying:
                apply(plan, same, [plan.gradient_to(view)], [gradient])
            pass_gradient(plan, self.out, last)
            return
        overlap = len({view.storage for view in self.operands}) < len(set(self.operands))
        outputs = [plan.gradient_to(view, adds=overlap) if plan.wants(view) else None for view in self.operands]
        apply(plan, (_gradients, self.formula), outputs, [gradient, *(plan[view] for view in self.operands)])


def _gradients(formula: Formula, gradient: Value, *operands: Value) -> list[Value]:
    _, *derivatives = formula(*operands)
    is_choice = [isinstance(d, Value) and str(d.type).endswith(" i1>") for d in derivatives]
    return [where(d, gradient, 0) if choice else gradient * d for d, choice in zip(derivatives, is_choice, strict=True)]


def arithmetic(formula: Formula, tracer: Tracer, *operands: Any, dtype: torch.dtype | None = None) -> View:
    """Add a formula's operation. What all the operands repeat is computed once."""
    views = broadcast(tracer, operands)
    shape = views[0].shape
    once = tuple(map(max, zip(*(view.without_repeats().shape for view in views), strict=True)))
    views = [view._replace(shape=once) for view in views]
    out = tracer.new_like(min(views, key=lambda view: (view.repeats, not view.is_whole)))
    return tracer.add(Arithmetic(out._replace(dtype=dtype), formula, tuple(views))).expand(shape)


def add(a: Value, b: Value) -> tuple[Any, ...]:
    return a + b, 1, 1


def subtract(a: Value, b: Value) -> tuple[Any, ...]:
    return a - b, 1, -1


def multiply(a: Value, b: Value) -> tuple[Any, ...]:
    return a * b, b, a


def divide(a: Value, b: Value) -> tuple[Any, ...]:
    return a / b, 1 / b, -(a / b) / b


def multiply_and_add(c: Value, a: Value, b: Value) -> tuple[Any, ...]:
    return a * b + c, 1, b, a


def _maximum(a: Value, b: Value) -> tuple[Any, ...]:
    """Take the larger operand. Equal ones share the gradient, and NaN spreads."""
    share = where(a.equals(b), 0.5, where(a > b, splat(1), 0))
    return where((a > b) | ~a.equals(a), a, b), share, 1 - share


def _choose(condition: Value, a: Value, b: Value) -> tuple[Any, ...]:
    return where(condition > 0, a, b), 0, condition > 0, condition <= 0


def _equal(a: Value, b: Value) -> tuple[Value]:
    return (where(a.equals(b), splat(1), 0),)


def _less(a: Value, b: Value) -> tuple[Value]:
    return (where(a < b, splat(1), 0),)


def _whole_type(*operands: Any) -> torch.dtype | None:
    """Give the type of a sum or product of integers or masks, and None if a float takes part."""
    kind = torch.result_type(*operands)
    return None if kind.is_floating_point else kind


def _sum(formula: Formula, tracer: Tracer, input: Any, other: Any, *, alpha: float = 1) -> View:
    dtype = _whole_type(input, other)
    if dtype == torch.bool:
        refuse("adding or subtracting boolean tensors")
    return arithmetic(
        formula, tracer, input, other if alpha == 1 else arithmetic(multiply, tracer, other, alpha), dtype=dtype
    )


matches("add", "radd")(partial(_sum, add))
matches("sub", "subtract")(partial(_sum, subtract))
matches("rsub")(lambda tracer, input, other: _sum(subtract, tracer, other, input))
matches("rdiv", "rtruediv")(lambda tracer, input, other: arithmetic(divide, tracer, other, input))
matches("maximum")(
    lambda tracer, input, other: arithmetic(_maximum, tracer, input, other, dtype=_whole_type(input, other))
)
matches("eq")(partial(arithmetic, _equal, dtype=torch.bool))
matches("lt")(partial(arithmetic, _less, dtype=torch.bool))
matches("gt")(lambda tracer, input, other: arithmetic(_less, tracer, other, input, dtype=torch.bool))


@matches("mul", "multiply", "rmul")
def _mul(tracer: Tracer, input: Any, other: Any) -> View:
    return arithmetic(multiply, tracer, input, other, dtype=_whole_type(input, other))


@matches("div", "divide", "true_divide", "truediv")
def _div(tracer: Tracer, input: Any, other: Any, *, rounding_mode: str | None = None) -> View:
    if rounding_mode is not None:
        refuse("division with a rounding_mode")
    return arithmetic(divide, tracer, input, other)


@matches("addcmul")
def _addcmul(tracer: Tracer, input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> View:
    factor = tensor1 if value == 1 else arithmetic(multiply, tracer, tensor1, value)
    return arithmetic(multiply_and_add, tracer, input, factor, tensor2)


@matches(torch.where)
def _where(tracer: Tracer, condition: Tensor, input: Any, other: Any) -> View:
    return arithmetic(_choose, tracer, condition, input, other, dtype=_whole_type(input, other))


def _masks(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def checked(*operands: Tensor) -> Tensor:
        if any(operand.dtype != torch.bool for operand in operands):
            refuse("logical operations on tensors that are not boolean")
        return function(*operands)

    return checked


rewrites(Tensor.where)(lambda input, condition, other: torch.where(condition, input, other))
rewrites("masked_fill")(lambda input, mask, value: torch.where(mask, value, input))
rewrites("neg", "negative")(lambda input: input * -1)
rewrites("minimum")(lambda input, other: -torch.maximum(-input, -other))
rewrites("ne")(lambda input, other: ~(input == other))
rewrites("le")(lambda input, other: (input < other) | (input == other))
rewrites("ge")(lambda input, other: (input > other) | (input == other))
rewrites("invert")(_masks(lambda input: input == 0))
rewrites("logical_not")(lambda input: input == 0)
rewrites("and", "logical_and")(_masks(lambda input, other: input * other))
rewrites("or", "logical_or")(_masks(lambda input, other: torch.where(input, input, other)))
