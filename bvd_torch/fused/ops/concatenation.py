"""``cat``, and what is built from it: stacking, padding, flipping, rolling and picking by a list."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional as F

from ..cpu.elementwise import apply, same
from ..cpu.program import Plan
from ..graph import Op, View
from ..tracing import Tracer, matches, rewrites
from .operands import aligned, dims_of


@dataclass(frozen=True)
class Concatenation(Op):
    parts: tuple[View, ...]
    dim: int

    def _places(self) -> Iterator[tuple[View, View]]:
        start = 0
        for part in self.parts:
            yield part, self.out.narrow(self.dim, start, part.shape[self.dim])
            start += part.shape[self.dim]

    def forward(self, plan: Plan) -> None:
        for part, place in self._places():
            apply(plan, same, [plan[place]], [plan[part]])

    def backward(self, plan: Plan) -> None:
        for part, place in self._places():
            if plan.wants(part):
                apply(plan, same, [plan.gradient_to(part)], [plan.gradient(place)])


@matches("cat", "concat", "concatenate")
def _cat(tracer: Tracer, tensors: Sequence[Tensor], dim: int = 0, axis: int | None = None) -> View:
    parts = aligned(tracer, [tensor for tensor in tensors if tensor.numel()])
    (dim,) = dims_of(parts[0], dim if axis is None else axis, "cat")
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    longest = max(parts, key=lambda part: part.without_repeats().numel)
    order = longest.order if longest.strides[dim] and not longest.repeats else range(len(shape))
    out = tracer.add(Concatenation(tracer.new(shape, parts[0], order), tuple(parts), dim))
    return out._replace(dtype=parts[0].dtype if all(part.dtype for part in parts) else None)


@rewrites("stack")
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def take(x: Tensor, dim: int, indices: Sequence[int]) -> Tensor:
    """Pick along a dimension, with one slice for each run of consecutive indices."""
    size = x.shape[dim]
    runs = (list(run) for _, run in groupby(enumerate(index % size for index in indices), lambda at: at[1] - at[0]))
    return torch.cat([x.narrow(dim, run[0][1], len(run)) for run in runs], dim)


@rewrites("flip")
def _flip(input: Tensor, dims: int | Sequence[int], *more: int) -> Tensor:
    for dim in (dims, *more) if isinstance(dims, int) else dims:
        input = take(input, dim, range(input.shape[dim])[::-1])
    return input


@rewrites("roll")
def _roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int]) -> Tensor:
    for shift, dim in [(shifts, dims)] if isinstance(dims, int) else zip(shifts, dims, strict=True):  # type: ignore[arg-type]
        input = take(input, dim, range(-shift, input.shape[dim] - shift))  # type: ignore[operator]
    return input


@rewrites(Tensor.unfold)
def _unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    dim = dimension % input.ndim
    windows = [input.narrow(dim, start, size) for start in range(0, input.shape[dim] - size + 1, step)]
    return torch.stack(windows, dim).movedim(dim + 1, -1)


@rewrites(F.pad)
def _pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim, size = input.ndim - 1 - axis, input.shape[-1 - axis]
        if mode != "constant":  # torch pads the indices, as it would the values
            indices = torch.arange(size, dtype=torch.float64, device="cpu")[None]
            input = take(input, dim, F.pad(indices, (before, after), mode)[0].long().tolist())
        elif before or after:
            filler = input.new_full((), value or 0)
            sides = [filler.expand(*input.shape[:dim], max(0, n), *input.shape[dim + 1 :]) for n in (before, after)]
            kept = input.narrow(dim, max(0, -before), size + min(0, before) + min(0, after))
            input = torch.cat([sides[0], kept, sides[1]], dim)
    return input.clone()
