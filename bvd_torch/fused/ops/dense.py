"""The linear layers that a net begins with, computed on the rows as they are read and not in the lanes.

That wastes no lanes on a small or odd batch, and a weight's gradient needs no sum across them. Matrices have rows
of whole vectors. Sums run over the true sizes, so padding never reaches a result, and that of gradients is zero.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..chain import Layer
from ..cpu import state
from ..cpu.compiler import Address, Int
from ..cpu.elementwise import apply, product
from ..cpu.emit import Variable, loop
from ..cpu.products import GATE, NOTHING, RELU, Matrix, Sizes, multiply, transpose
from ..cpu.program import Array, Plan, row_stride
from ..cpu.values import Pointer, lanes, splat
from ..graph import Op, Shape, View
from . import activations
from .dropout import draw_mask
from .inputs import new_rows, read_rows

# A long sum is taken in parts, so that the columns under a tile stay in the cache from one tile to the next.
_DEPTH_AT_ONCE = 384
# A weight's gradient is made and applied this many rows at a time, so that it never leaves the cache.
_STRIP_ROWS = 48


@dataclass(frozen=True)
class Dense(Op):
    row_shape: Shape
    input_dropout: float
    layers: tuple[Layer, ...]
    weights: tuple[View, ...]
    biases: tuple[View | None, ...]

    @property
    def products(self) -> int:
        return sum(weight.numel for weight in self.weights)

    def laid_out(self, lanes: int) -> dict[View, Shape]:
        return {weight: (1, row_stride(weight.shape[0], lanes)) for weight in self.weights}

    def forward(self, plan: Plan) -> None:
        x = read_rows(plan, self.row_shape)
        self._finish(plan, 0, Layer(0, 0, dropout=self.input_dropout), x)
        kept = plan.saved[self.out.storage] = []
        for depth, (layer, weight, bias) in enumerate(zip(self.layers, self.weights, self.biases, strict=True), 1):
            out = new_rows(plan, layer.outputs)
            # Another layer's product applies the derivative of a ReLU that is alone.
            gated = layer.activation == "relu" and not layer.dropout and depth < len(self.layers)
            start = bias and Matrix(plan[bias].data, 0)
            sizes = Sizes(plan.rows, layer.outputs, layer.inputs)
            _multiply(plan, out, x, Matrix(plan[weight].data, out.stride), sizes, start, RELU if gated else NOTHING)
            kept.append((x, gated, [] if gated else self._finish(plan, depth, layer, out)))
            x = out
        transpose(plan, Matrix(plan[self.out].data, plan.pitch), x, plan.rows, self.out.numel, repeats=True)

    def _finish(self, plan: Plan, depth: int, layer: Layer, values: Matrix) -> list[Address]:
        """Apply a layer's activation and dropout, and give the factors of their derivative."""
        floats, factors = plan.rows * values.stride, []
        if layer.activation != "identity":
            factors.append(plan.scratch(floats))
            outputs = [_flat(values.data), _flat(factors[0]) if plan.training else None]
            apply(plan, getattr(activations, layer.activation), outputs, [_flat(values.data)], layer.settings, floats)
        if layer.dropout:
            factors.append(plan.scratch(floats))
            draw_mask(plan, factors[-1], floats, layer.dropout, -1 - depth)
            apply(plan, product, [_flat(values.data)], [_flat(values.data), _flat(factors[-1])], run=floats)
        return factors

    def backward(self, plan: Plan) -> None:
        kept = plan.saved[self.out.storage]
        gradient = new_rows(plan, self.out.numel)
        transpose(plan, gradient, Matrix(plan.gradient(self.out).data, plan.pitch), self.out.numel, plan.rows)
        trained = [
            plan.wants(weight) or plan.wants(bias) for weight, bias in zip(self.weights, self.biases, strict=True)
        ]
        for depth in reversed(range(trained.index(True), len(self.layers))):
            x, _, factors = kept[depth]
            layer, weight, bias = self.layers[depth], self.weights[depth], self.biases[depth]
            for factor in factors:
                flat = _flat(gradient.data)
                apply(plan, product, [flat], [flat, _flat(factor)], run=plan.rows * gradient.stride)
            below = gradient
            if any(trained[:depth]):
                below = _input_gradient(plan, layer, plan[weight].data, gradient, x if kept[depth - 1][1] else None)
            if plan.wants(weight):
                _weight_gradient(plan, layer, weight, x, gradient)
            if bias is not None and plan.wants(bias):
                plan.add(_add_rows, plan.gradient_to(bias).data, gradient, plan.rows, layer.outputs)
            gradient = below


def _flat(data: Address) -> Array:
    return Array(data, (), ())


def _multiply(
    plan: Plan,
    out: Matrix,
    a: Matrix,
    b: Matrix,
    sizes: Sizes,
    start: Matrix | None,
    finish: int = NOTHING,
    gate: Matrix | None = None,
) -> None:
    for first in range(0, sizes.depth, _DEPTH_AT_ONCE):
        depth = min(sizes.depth - first, _DEPTH_AT_ONCE)
        how = finish if first + depth == sizes.depth else NOTHING
        part = a.at(0, first), b.at(first), sizes._replace(depth=depth)
        multiply(plan, out, *part, start=out if first else start, finish=how, gate=gate)


def _input_gradient(plan: Plan, layer: Layer, weight: Address, gradient: Matrix, gate: Matrix | None) -> Matrix:
    """Plan the gradient of a layer's input. The weight is transposed one panel at a time, as wide as a tile."""
    out = new_rows(plan, layer.inputs)
    width = plan.target.tile_vectors * plan.lanes
    panel = Matrix(plan.scratch(layer.outputs * width), width)
    for column in range(0, layer.inputs, width):
        columns = min(layer.inputs - column, width)
        transpose(plan, panel, Matrix(weight, gradient.stride).at(column), columns, layer.outputs)
        sizes = Sizes(plan.rows, columns, layer.outputs)
        finish = GATE if gate else NOTHING
        _multiply(plan, out.at(0, column), gradient, panel, sizes, None, finish, gate and gate.at(0, column))
    return out


def _weight_gradient(plan: Plan, layer: Layer, weight: View, x: Matrix, gradient: Matrix) -> None:
    """Plan a weight's gradient. Nothing else reads the weight, so a whole, unclipped gradient is applied at once."""
    name, stride = str(weight.storage.name), gradient.stride
    out = Matrix(plan.gradient_to(weight).data, stride)
    if plan.rows < plan.batch or plan.layout.recipe.clip_norm is not None or layer.inputs <= _STRIP_ROWS:
        _multiply(plan, out, x.transposed(), gradient, Sizes(layer.inputs, layer.outputs, plan.rows), out)
        return
    plan.updated.add(name)
    strip = Matrix(plan.scratch(_STRIP_ROWS * stride), stride)
    if stride >= layer.outputs + plan.lanes:  # no product writes the last vector of a row
        plan.fill(strip.data, _STRIP_ROWS * stride)
    for first in range(0, layer.inputs, _STRIP_ROWS):
        height = min(layer.inputs - first, _STRIP_ROWS)
        _multiply(plan, strip, x.transposed().at(first), gradient, Sizes(height, layer.outputs, plan.rows), None)
        start = plan.layout.ranges[name].start + first * stride
        state.update(plan, plan.layout.recipe.group_of[name], start, height * stride, strip.data)


def _add_rows(_: Pointer, out: Pointer, source: Matrix, rows: Int, columns: Int) -> None:
    """Add ``source.sum(0)`` in four sums, which need not wait for each other."""
    for column in loop(columns, lanes()):
        sums = [Variable(out.load(column)), *(Variable(splat(0)) for _ in range(3))]
        for row in loop(rows - 3, 4):
            for i, total in enumerate(sums):
                total.value += source.vector(row + i, column).load()
        for row in loop(rows, start=rows & -4):
            sums[0].value += source.vector(row, column).load()
        out.store(column, (sums[0].value + sums[1].value) + (sums[2].value + sums[3].value))
