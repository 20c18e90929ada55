"""Matrix products. One with a matrix that all rows share is a linear layer. Otherwise each lane has its own."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..cpu.products import Matrix, Sizes, Sums, multiply_lanes
from ..cpu.program import Array, Plan
from ..graph import Op, View
from ..tracing import Tracer, matches, refuse, rewrites
from .operands import aligned, by_row, copied, dims_of


@dataclass(frozen=True)
class MatrixProduct(Op):
    """The factors have the result's leading dimensions."""

    a: View
    b: View

    @property
    def products(self) -> int:
        return self.out.numel * self.a.shape[-1]

    def forward(self, plan: Plan) -> None:
        _multiply(plan, plan[self.out], plan[self.a], plan[self.b])

    def backward(self, plan: Plan) -> None:
        gradient = plan.gradient(self.out)
        if plan.wants(self.a):
            _multiply(plan, plan.gradient_to(self.a), gradient, plan[self.b.movedim(-1, -2)])
        if plan.wants(self.b):
            _multiply(plan, plan.gradient_to(self.b), plan[self.a.movedim(-1, -2)], gradient)


def _multiply(plan: Plan, *arrays: Array) -> None:
    out, a, _ = arrays
    places, first, second = (array.offsets(slice(-2)) for array in arrays)
    result, left, right = (Matrix(array.data, array.strides[-2], array.strides[-1], plan.lanes) for array in arrays)
    sizes = Sizes(out.shape[-2], out.shape[-1], a.shape[-1], plan.pitch // plan.lanes)
    multiply_lanes(
        plan, result, left, right, sizes, Sums.of(places, np.arange(len(places)), first, second), adds=out.adds
    )


@matches("matmul", "bmm", "mm")
def _matmul(tracer: Tracer, input: Tensor, other: Tensor) -> Any:
    is_weight = [x.ndim == 2 and tracer.view(x).axis is None for x in (input, other)]
    with tracer:
        if other.ndim == 1:
            return (input @ other[:, None])[..., 0]
        if input.ndim == 1:
            return (input[None] @ other)[..., 0, :]
        if is_weight[1]:
            return F.linear(input, other.mT)
        if is_weight[0]:
            return F.linear(other.mT, input).mT
    factors = aligned(tracer, [by_row(tracer, input), by_row(tracer, other)])
    dims_of(factors[0], (-2, -1), "a matrix product")
    if factors[0].shape[-1] != factors[1].shape[-2]:
        refuse("a product of matrices that do not fit")
    leading = tuple(map(max, *(factor.shape[:-2] for factor in factors)))
    a, b = (
        (copied(tracer, x) if x.without_repeats().shape[-2:] != x.shape[-2:] else x).expand(leading + x.shape[-2:])
        for x in factors
    )
    shape = *leading, a.shape[-2], b.shape[-1]
    return tracer.add(MatrixProduct(tracer.new(shape, a, range(len(shape))), a, b))


rewrites("rmatmul")(lambda input, other: torch.matmul(other, input))
rewrites("addmm", "baddbmm")(lambda input, a, b, *, beta=1, alpha=1: torch.add(input * beta, a @ b, alpha=alpha))


@rewrites(torch.einsum)
def _einsum(equation: str, *operands: Any) -> Tensor:
    """Rewrite an einsum of two operands as one batched product."""
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    given, arrow, result = equation.replace(" ", "").partition("->")
    left, _, right = given.partition(",")
    repeated = any(len(set(letters)) < len(letters) for letters in (left, right))
    if len(operands) != 2 or not arrow or repeated or not set(left) ^ set(right) <= set(result):
        refuse(f"einsum of the form {equation!r}")
    sizes = dict(zip(left + right, (*operands[0].shape, *operands[1].shape), strict=True))
    shared = [letter for letter in result if letter in left and letter in right]
    rows, columns = ([letter for letter in own if letter not in other] for own, other in ((left, right), (right, left)))
    summed = [letter for letter in left if letter not in result]

    def arranged(x: Tensor, letters: str, *matrix: list[str]) -> Tensor:
        x = x.permute([letters.index(letter) for letter in shared + matrix[0] + matrix[1]])
        return x.reshape(*x.shape[: len(shared)], *(prod(sizes[letter] for letter in part) for part in matrix))

    order = shared + rows + columns
    product = arranged(operands[0], left, rows, summed) @ arranged(operands[1], right, summed, columns)
    return product.reshape([sizes[letter] for letter in order]).permute([order.index(letter) for letter in result])
