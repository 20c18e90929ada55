"""Where a member's tensors and a thread's working memory lie. Offsets and strides count elements.

Every matrix is row-major, with rows padded to whole vectors. Sums run over true sizes only, so what lies in padding
never reaches a result, and the padding of gradients is zero.
"""

from __future__ import annotations

from typing import NamedTuple

from ..spec import ACTIVATIONS, LOSSES, Layer, Spec
from .records import Int, Real
from .target import Target

# A larger batch is taken in chunks of this many rows, whose activations stay in the cache.
CHUNK_ROWS = 128
_CACHE_LINE = 64


class LayerLayout(NamedTuple):
    """Layer 0 stands for the inputs, and has only ``outputs``, dropout and what follows it."""

    inputs: Int
    outputs: Int
    weight_group: Int  # -1 if it is not trained
    bias_group: Int
    activation: Int
    negative_slope: Real
    plain_relu: Int  # whether the products apply the activation and its derivative themselves
    has_derivatives: Int  # whether ``derivatives`` is needed
    drop_threshold: Int
    drop_scale: Real
    stride: Int  # of all the matrices below
    weight: Int  # (inputs, outputs), in a member's parameters
    bias: Int
    values: Int  # (rows, outputs), in the working memory, as are the next two
    derivatives: Int
    gradients: Int


class NetLayout(NamedTuple):
    depth: Int
    lowest_trained: Int
    loss: Int
    adam: Int
    clips: Int
    clip_norm: Real
    parameters: Int  # a member is this many, then as many of each moment
    chunk: Int
    # The rest lies in the working memory.
    zeros: Int  # one row
    panel: Int  # some columns of a weight's transpose
    outputs: Int  # (outputs, chunk), as are the next two
    labels: Int
    output_gradients: Int
    parameter_gradients: Int  # laid out like the parameters
    working_memory: Int  # its size


class _Allocator:
    def __init__(self, line: int) -> None:
        self._line = line
        self.size = 0

    def take(self, count: int) -> int:
        offset = self.size
        self.size += _round_up(count, self._line)
        return offset


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def lay_out(spec: Spec, target: Target) -> tuple[NetLayout, list[LayerLayout]]:
    line = _CACHE_LINE // target.itemsize
    chunk = _round_up(min(spec.batch_size, CHUNK_ROWS), target.lanes)
    member = _Allocator(line)
    working = _Allocator(line)
    inputs = Layer(0, spec.layers[0].inputs, None, None, dropout=spec.input_dropout)
    layers = []
    for depth, layer in enumerate([inputs, *spec.layers]):
        stride = _round_up(layer.outputs, target.lanes)
        if stride % (8 * line) == 0:  # such rows would compete for a few sets of the cache
            stride += line
        plain_relu = layer.activation == "relu" and not layer.dropout and depth < len(spec.layers)
        has_derivatives = not plain_relu and (layer.activation != "identity" or layer.dropout > 0)
        layers.append(
            LayerLayout(
                inputs=layer.inputs,
                outputs=layer.outputs,
                weight_group=-1 if layer.weight_group is None else layer.weight_group,
                bias_group=-1 if layer.bias_group is None else layer.bias_group,
                activation=ACTIVATIONS.index(layer.activation),
                negative_slope=layer.negative_slope,
                plain_relu=plain_relu,
                has_derivatives=has_derivatives,
                drop_threshold=int(layer.dropout * 2**31),
                drop_scale=1 / (1 - layer.dropout),
                stride=stride,
                weight=member.take(_round_up(layer.inputs, target.lanes) * stride),
                bias=member.take(stride if depth else 0),
                values=working.take(chunk * stride),
                derivatives=working.take(chunk * stride if has_derivatives else 0),
                gradients=working.take(chunk * stride if depth else 0),
            )
        )
    widest = max(layer.stride for layer in layers[1:])
    trained = [depth for depth, layer in enumerate(layers) if max(layer.weight_group, layer.bias_group) >= 0]
    net = NetLayout(
        depth=len(spec.layers),
        lowest_trained=min(trained, default=len(layers)),
        loss=LOSSES.index(spec.loss),
        adam=spec.optimizer == "adam",
        clips=spec.clip_norm is not None,
        clip_norm=spec.clip_norm or 0.0,
        parameters=member.size,
        chunk=chunk,
        zeros=working.take(max(widest, target.tile_vectors * target.lanes)),
        panel=working.take(widest * target.tile_vectors * target.lanes),
        outputs=working.take(layers[-1].stride * chunk),
        labels=working.take(layers[-1].stride * chunk),
        output_gradients=working.take(layers[-1].stride * chunk),
        parameter_gradients=working.take(member.size),
        working_memory=working.size,
    )
    return net, layers
