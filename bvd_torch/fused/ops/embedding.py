"""Looking up rows of a table. The ids are held as floats, and each is checked before it is used."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..cpu.compiler import Int, Reals, Table
from ..cpu.emit import loop, when
from ..cpu.products import Matrix
from ..cpu.program import FAULT, Array, Call, Plan
from ..cpu.values import INT64, Pointer, constant, real
from ..graph import Op, View
from ..tracing import Tracer, matches, refuse, rewrites
from .operands import in_lanes


@dataclass(frozen=True)
class Embedding(Op):
    ids: View
    table: View
    padding: int  # the row that gets no gradient, or -1

    def forward(self, plan: Plan) -> None:
        self._add(plan, "forward", plan[self.out], plan[self.table], plan.pitch, -1)

    def backward(self, plan: Plan) -> None:
        self._add(plan, "backward", plan.gradient(self.out), plan.gradient_to(self.table), plan.rows, self.padding)

    def _add(self, plan: Plan, direction: str, values: Array, table: Array, rows: int, skipped: int) -> None:
        ids = plan[self.ids]
        places = np.stack([ids.offsets(), values.offsets(slice(-1))], 1)
        matrices = Matrix(values.data, 1, values.strides[-1]), Matrix(table.data, *table.strides)
        plan.add(_look_up, direction, ids.data, *matrices, places, (len(places), rows, *table.shape), skipped)


def _look_up(
    words: Pointer,
    direction: str,
    ids: Reals,
    values: Matrix,
    table: Matrix,
    places: Table,
    sizes: tuple[Int, ...],
    skipped: Int,
) -> None:
    tokens, rows, vocabulary, features = sizes
    for place in loop(2 * tokens, 2):
        for row in loop(rows):
            number = ids[places[place] + row]
            is_valid = (number >= 0) & (number < vocabulary.to(real()))
            with when(~is_valid):
                Call.at(words).cursor[FAULT] = constant(1, INT64)
            with when(is_valid & ~number.equals(skipped.to(real()))):
                own, entry = values.at(row, offset=places[place + 1]), table.at(number.to(INT64))
                for feature in loop(features):
                    if direction == "forward":
                        own.data[feature * own.step] = entry.data[feature * entry.step]
                    else:
                        entry.data[feature * entry.step] += own.data[feature * own.step]


@matches(F.embedding)
def _embedding(tracer: Tracer, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> View:
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq") or options.get("sparse"):
        refuse("an embedding with max_norm, scale_grad_by_freq or sparse")
    if len(weight) > 1 / torch.finfo(tracer.weights.dtype).eps:
        refuse("an embedding with more rows than the model's dtype can count exactly")
    whole = in_lanes(tracer, input)
    ids = whole.without_repeats()
    out = tracer.new((*ids.shape, weight.shape[1]), ids, range(input.ndim + 1))
    padding = -1 if padding_idx is None else padding_idx % len(weight)
    op = Embedding(out, ids, tracer.weight(weight, "an embedding"), padding)
    return tracer.add(op).expand((*whole.shape, weight.shape[1]))


@rewrites("scatter")
def _scatter(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    dim %= input.ndim
    if isinstance(value, Tensor) or index.shape != (*input.shape[:dim], 1, *input.shape[dim + 1 :]):
        refuse("scatter, except of one number at one index along its dimension")
    places = torch.arange(input.shape[dim], device=input.device).view(-1, *[1] * (input.ndim - dim - 1))
    return torch.where(index == places, value, input)


@rewrites(F.one_hot)
def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        refuse("one_hot without num_classes")
    return (input[..., None] == torch.arange(num_classes, device=input.device)).long()
