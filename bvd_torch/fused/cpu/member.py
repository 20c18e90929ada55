"""What one call of the kernel is given, and the matrices that it finds there."""

from __future__ import annotations

from typing import NamedTuple

from .layout import LayerLayout, NetLayout
from .matrices import Matrix
from .records import Int, Int32s, Int64s, Reals, unpack
from .values import Pointer, Value


class Call(NamedTuple):
    net: Int64s
    layers: Int64s
    state: Reals  # the member's parameters, then their moments
    working: Reals
    x: Reals
    rows: Int64s
    count: Int  # of steps, or of rows to predict
    out: Reals  # a loss for each step, or the outputs for each row
    training: Int = 0
    labels: Reals = 0  # classes too
    label_size: Int = 0
    positions: Int32s = 0
    bounds: Int64s = 0
    coefficients: Reals = 0
    groups: Int = 0
    first_step: Int = 0
    dropout_seed: Int = 0


class Member:
    def __init__(self, words: Pointer) -> None:
        self.call = unpack(Call, words)
        self.net = unpack(NetLayout, self.call.net)
        self.parameters = self.call.state
        self.working = self.call.working
        self.parameter_gradients = self.working + self.net.parameter_gradients

    def layer(self, depth: Value | int) -> LayerLayout:
        return unpack(LayerLayout, self.call.layers, depth)

    def weight(self, layer: LayerLayout) -> Matrix:
        return Matrix(self.parameters + layer.weight, layer.stride)

    def values(self, layer: LayerLayout) -> Matrix:
        return Matrix(self.working + layer.values, layer.stride)

    def derivatives(self, layer: LayerLayout) -> Matrix:
        return Matrix(self.working + layer.derivatives, layer.stride)

    def gradients(self, layer: LayerLayout) -> Matrix:
        return Matrix(self.working + layer.gradients, layer.stride)
