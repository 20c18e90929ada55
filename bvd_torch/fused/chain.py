"""Chains of linear layers: how one is described, and finding the one that a graph begins with, or is."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from .._utils.refusal import UnsupportedByEngine
from .graph import Graph, Op
from .ops.activations import Activation
from .ops.convolution import Convolution
from .ops.dropout import Dropout
from .ops.inputs import Input

# "gelu" is the exact one, with erf.
ACTIVATIONS = ("identity", "relu", "leaky_relu", "tanh", "sigmoid", "gelu", "gelu_tanh", "silu")

# For outputs z and labels y, each is summed over the outputs and averaged over the batch:
#   cross_entropy         logsumexp(z) - z[y]
#   squared               (z - y) ** 2
#   binary_cross_entropy  softplus(z) - y * z
#   poisson               exp(z) - y * z
#   gaussian_nll          (s + (m - y) ** 2 * exp(-s)) / 2, where z is k means m and then k log variances s
LOSSES = ("cross_entropy", "squared", "binary_cross_entropy", "poisson", "gaussian_nll")


@dataclass(frozen=True)
class Layer:
    """``dropout(activation(x @ weight.T + bias))``.

    A group is a place in the optimizer's ``param_groups``. A tensor whose group is None is not trained, and does not
    count in the norm that is clipped. A layer without a bias has one of zeros that is not trained.
    """

    inputs: int
    outputs: int
    weight_group: int | None = 0
    bias_group: int | None = 0
    activation: str = "identity"
    negative_slope: float = 0.0  # of "leaky_relu"
    dropout: float = 0.0  # in [0, 1)


@dataclass(frozen=True)
class Spec:
    """A net that is a chain of layers with a built-in loss, as the Triton kernel takes it."""

    layers: tuple[Layer, ...]
    loss: str
    optimizer: str  # "sgd" or "adam"; see Coefficients
    batch_size: int  # no step has more rows
    dtype: torch.dtype = torch.float32  # or float64
    clip_norm: float | None = None  # gradients are scaled by min(1, clip_norm / (norm + 1e-6)), and NaN spreads
    input_dropout: float = 0.0


@dataclass(frozen=True)
class Chain:
    """``names`` are those of each layer's weight and bias. The layers' groups are not known here."""

    layers: tuple[Layer, ...]
    names: tuple[tuple[str, str | None], ...]
    input_dropout: float = 0.0

    @cached_property
    def without_dropout(self) -> Chain:
        return Chain(tuple(replace(layer, dropout=0.0) for layer in self.layers), self.names)

    def kernel_names(self) -> dict[str, str]:
        """For each parameter in use, its name in ``Kernel.tensors``."""
        return {
            name: f"{place}.{role}"
            for place, names in enumerate(self.names)
            for name, role in zip(names, ("weight", "bias"), strict=True)
            if name is not None
        }

    def as_modules(self, module: nn.Module) -> list[nn.Module]:
        """torch's own layers for the chain, on the module's parameters."""
        layers: list[nn.Module] = [nn.Flatten(), nn.Dropout(self.input_dropout)]
        for layer, (weight, bias) in zip(self.layers, self.names, strict=True):
            linear = nn.Linear(1, 1, bias=False, device="meta")
            linear.weight = module.get_parameter(weight)
            if bias is not None:
                linear.bias = module.get_parameter(bias)
            layers += [linear, _activation_module(layer), nn.Dropout(layer.dropout)]
        return [layer for layer in layers if not isinstance(layer, nn.Dropout) or layer.p]


def leading_chain(graph: Graph) -> tuple[Chain, list[Op]]:
    """Follow the input for as long as it goes through whole layers and nothing else. Also gives their operations."""
    readers = graph.readers()
    ops: list[Op] = [op for op in graph.ops if isinstance(op, Input) and op.source == "x"]
    layers = [Layer(0, 0)]  # it stands for the inputs
    names: list[tuple[str, str | None]] = []
    while ops and len(found := readers[ops[-1].out.storage]) == 1 and found[0] is not None:
        op, last = found[0], layers[-1]
        if not isinstance(op, Convolution | Activation | Dropout) or not op.x.is_contiguous or op.x.dtype:
            break
        if isinstance(op, Convolution):
            weights = [view for view in (op.weight, op.bias) if view is not None]
            if not op.is_dense or any(len(readers[view.storage]) > 1 or not view.is_contiguous for view in weights):
                break
            layers.append(Layer(op.weight.shape[1], op.weight.shape[0]))
            names.append((str(op.weight.storage.name), op.bias and str(op.bias.storage.name)))
        elif isinstance(op, Activation):
            name = op.formula.__name__
            commutes = not last.dropout or name in ("relu", "leaky_relu")
            if not names or last.activation != "identity" or name not in ACTIVATIONS or not commutes:
                break
            layers[-1] = replace(last, activation=name, negative_slope=sum(op.numbers))
        elif last.dropout or op.shared_dims or op.p == 1:
            break
        else:
            layers[-1] = replace(last, dropout=op.p)
        ops.append(op)
    return Chain(tuple(layers[1:]), tuple(names), layers[0].dropout), ops


def whole_chain(training: Graph, evaluation: Graph) -> Chain:
    """Give the chain that a module is in both modes, or refuse it."""
    chains = []
    for graph in (training, evaluation):
        chain, ops = leading_chain(graph)
        if not chain.layers or len(ops) < len(graph.ops) or not graph.result.is_contiguous:
            rest = sorted({type(op).__name__ for op in graph.ops if op not in ops})
            beyond = f", but after that this net has: {', '.join(rest)}" if rest else ""
            raise UnsupportedByEngine(f"on a GPU, the fused engine needs a chain of linear layers{beyond}")
        chains.append(chain)
    if chains[0].without_dropout != chains[1]:
        raise UnsupportedByEngine("in evaluation mode, forward is not the same layers without dropout")
    return chains[0]


def _activation_module(layer: Layer) -> nn.Module:
    if layer.activation == "leaky_relu":
        return nn.LeakyReLU(layer.negative_slope)
    if layer.activation == "gelu_tanh":
        return nn.GELU("tanh")
    plain = {"identity": nn.Identity, "relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}
    return {**plain, "gelu": nn.GELU, "silu": nn.SiLU}[layer.activation]()
