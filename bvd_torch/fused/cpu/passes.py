"""The forward pass, the loss and the backward pass for one chunk of a batch."""

from __future__ import annotations

from ..spec import ACTIVATIONS, LOSSES
from .activations import activation, child_key, dropout_mask
from .emit import Variable, cases, loop, routine, when
from .layout import LayerLayout
from .losses import loss_of_rows
from .matrices import Finish, Matrix, add_rows, multiply, padded, transpose
from .member import Member
from .optimizer import update
from .values import TARGET, Pointer, Value, at_most, constant, lanes, real, splat, sum_of_lanes, vector_of, where

# A weight's gradient is made and applied this many rows at a time, so that it never leaves the cache.
_STRIP_ROWS = 48


@routine
def forward(words: Pointer, rows: Value, step_key: Value, first_row: Value) -> None:
    """From the inputs' values to every layer's. ``first_row`` is the chunk's place in its batch."""
    member = Member(words)
    for depth in loop(member.net.depth + 1):
        layer = member.layer(depth)
        values = member.values(layer)
        derivatives = member.derivatives(layer)
        with when(depth > 0):
            inputs = member.values(member.layer(depth - 1))
            bias = Matrix(member.parameters + layer.bias, 0)
            finish = where(layer.plain_relu > 0, Finish.RELU.value, Finish.NOTHING.value)
            multiply(values, bias, inputs, member.weight(layer), rows, layer.outputs, layer.inputs, finish, values.data)
        with when(layer.has_derivatives > 0):
            for name in cases(layer.activation, ACTIVATIONS):
                for at in loop(rows * layer.stride, lanes()):
                    value, derivative = activation(name, values.data.load(at), layer.negative_slope)
                    values.data.store(at, value)
                    derivatives.data.store(at, derivative)
        with when((layer.drop_threshold > 0) & (member.call.training > 0)):
            for row in loop(rows):
                row_key = child_key(child_key(step_key, depth), first_row + row)
                for column in loop(layer.outputs, lanes()):
                    mask = dropout_mask(row_key, column, layer.drop_threshold, layer.drop_scale)
                    for matrix in (values, derivatives):
                        matrix.store(row, column, matrix.load(row, column) * mask)


def total_loss(member: Member, rows: Value, weight: Value) -> Value:
    """The sum of the rows' losses. The last layer's gradients become those of ``weight`` times that."""
    net = member.net
    last = member.layer(net.depth)
    outputs = Matrix(member.working + net.outputs, net.chunk)
    labels = Matrix(member.working + net.labels, net.chunk)
    gradients = Matrix(member.working + net.output_gradients, net.chunk)
    transpose(outputs, member.values(last), rows, last.outputs)
    total = Variable(splat(0))
    lane_numbers = constant(list(range(lanes())), vector_of(real()))
    for name in cases(net.loss, LOSSES):
        for row in loop(rows, lanes()):
            losses = loss_of_rows(
                name, outputs.at(0, row), labels.at(0, row), gradients.at(0, row), last.outputs, weight
            )
            total.value += where(lane_numbers < (rows - row).to(real()), losses, 0)
    transpose(member.gradients(last), gradients, last.outputs, rows)
    return sum_of_lanes(total.value)


def backward(member: Member, rows: Value, step: Value, accumulate: Value, update_now: Value) -> None:
    """Set or add to ``parameter_gradients``. With ``update_now``, each part is applied and not kept."""
    net = member.net
    for above in loop(net.depth + 1 - net.lowest_trained):
        depth = net.depth - above
        layer = member.layer(depth)
        below = member.layer(depth - 1)
        gradients = member.gradients(layer)
        with when(layer.has_derivatives > 0):
            for at in loop(rows * layer.stride, lanes()):
                gradients.data.store(at, gradients.data.load(at) * member.derivatives(layer).data.load(at))
        with when(depth > net.lowest_trained):
            _input_gradients(member, layer, below, rows)
        with when(layer.weight_group >= 0):
            for first in loop(layer.inputs, _STRIP_ROWS):
                height = at_most(layer.inputs - first, _STRIP_ROWS)
                strip = layer.weight + first * layer.stride
                place = net.parameter_gradients + where(update_now, layer.weight, strip)
                out = Matrix(member.working + place, layer.stride)
                start = Matrix(member.working + where(accumulate, place, net.zeros), where(accumulate, layer.stride, 0))
                inputs = member.values(below).transposed().at(first)
                multiply(out, start, inputs, gradients, height, layer.outputs, rows, Finish.NOTHING.value, out.data)
                with when(update_now):
                    update(member, step, layer.weight_group, strip, height * layer.stride, out.data)
        with when(layer.bias_group >= 0):
            place = net.parameter_gradients + layer.bias
            sums = member.working + place
            add_rows(sums, member.working + where(accumulate, place, net.zeros), gradients, rows, layer.outputs)
            with when(update_now):
                update(member, step, layer.bias_group, layer.bias, layer.stride, sums)


def _input_gradients(member: Member, layer: LayerLayout, below: LayerLayout, rows: Value) -> None:
    """The weight is transposed one panel at a time, as wide as a tile."""
    width = TARGET.get().tile_vectors * lanes()
    zeros = Matrix(member.working + member.net.zeros, 0)
    finish = where(below.plain_relu > 0, Finish.RELU_BACKWARD.value, Finish.NOTHING.value)
    for column in loop(layer.inputs, width):
        columns = at_most(padded(layer.inputs) - column, width)
        panel = Matrix(member.working + member.net.panel, columns)
        transpose(panel, member.weight(layer).at(column), columns, layer.outputs)
        out = member.gradients(below).at(0, column)
        gate = member.values(below).data + column
        multiply(out, zeros, member.gradients(layer), panel, rows, columns, layer.outputs, finish, gate)
