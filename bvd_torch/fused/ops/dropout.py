"""Dropout of elements and of channels.

A mask follows from the member's seed, the step, the operation and the element. So it needs no state, and depends on
neither the threads nor how the steps are split between calls.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from math import prod

import torch
from torch import Tensor
from torch.nn import functional as F

from ..cpu.compiler import Address, Int, Real, Reals
from ..cpu.elementwise import apply, product, scale_gradient
from ..cpu.emit import loop
from ..cpu.program import FIRST_ROW, STEP, Call, Plan
from ..cpu.values import INT32, Pointer, Value, constant, lane_numbers, lanes, splat, where
from ..graph import Op, View
from ..tracing import Tracer, matches, refuse
from .operands import distinct


@dataclass(frozen=True)
class Dropout(Op):
    x: View
    p: float
    shared_dims: int = 0  # the last dimensions, along which a channel has one draw

    def forward(self, plan: Plan) -> None:
        shape = self.x.shape
        own = len(shape) - self.shared_dims
        mask = plan.new((*shape[:own], *[1] * self.shared_dims), self.x.order, padded=False)
        draw_mask(plan, mask.data, prod(mask.shape) * plan.pitch, self.p, int(self.out.storage.name))
        mask = plan.saved[self.out.storage] = mask._replace(shape=shape)
        apply(plan, product, [plan[self.out]], [plan[self.x], mask])

    def backward(self, plan: Plan) -> None:
        scale_gradient(plan, self.out, self.x, plan.saved[self.out.storage])


def draw_mask(plan: Plan, mask: Address, count: int, p: float, number: int) -> None:
    """Fill ``count`` floats with 0 and 1 / (1 - p). Each mask of a step has its own ``number``."""
    plan.add(_draw_mask, mask, count, number, int(p * 2**31) - 1, 1 / (1 - p) if p < 1 else 0.0)


def _draw_mask(words: Pointer, mask: Reals, count: Int, number: Int, greatest_dropped: Int, scale: Real) -> None:
    call = Call.at(words)
    key = call.dropout_seed
    for index in (call.first_step + call.cursor[STEP], number, call.cursor[FIRST_ROW]):
        key = _child_key(key, index)
    for at in loop(count, lanes()):
        bits = _random_bits(key, lane_numbers() + at.to(INT32)) >> 1
        mask.store(at, where(bits <= greatest_dropped.to(INT32), splat(0), scale))


def _child_key(key: Value, index: Value) -> Value:
    """Give output number ``index`` of SplitMix64 seeded with ``key``."""
    z = key + (index + 1) * constant(0x9E3779B97F4A7C15, key.type)
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def _random_bits(key: Value, units: Value) -> Value:
    """Give 32 bits for each unit: MurmurHash3's finaliser, with half of the key added before it and half within."""
    z = (units + key.to(INT32)) * 0x9E3779B1
    z = ((z ^ (z >> 16)) + (key >> 32).to(INT32)) * 0x85EBCA6B
    z = (z ^ (z >> 13)) * 0xC2B2AE35
    return z ^ (z >> 16)


def _dropout(shared_dims: int, tracer: Tracer, input: Tensor, p: float = 0.5, training: bool = True) -> View:
    if not training or not p:
        return tracer.view(input)
    x = distinct(tracer, input)
    shared_dims = min(shared_dims, max(0, len(x.shape) - 2)) if shared_dims == 2 else shared_dims
    if tracer.batch > 1 and (x.axis is None or x.axis >= len(x.shape) - shared_dims):
        refuse("dropout that is the same for all rows of the batch")
    return tracer.add(Dropout(tracer.new_like(x), x, min(float(p), tracer.most_dropout), shared_dims))


matches(F.dropout, torch.dropout, torch.dropout_, aliases=True)(partial(_dropout, 0))
matches(F.dropout1d, aliases=True)(partial(_dropout, 1))
matches(F.dropout2d, aliases=True)(partial(_dropout, 2))
matches(F.dropout3d, aliases=True)(partial(_dropout, 3))
