"""Chains of linear layers: how one is described, and finding the one that a graph begins with, or is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import nn

from .._utils.refusal import UnsupportedByEngine
from .graph import Graph, Op
from .ops.activations import Activation
from .ops.convolution import Convolution
from .ops.dropout import Dropout
from .ops.inputs import Input

ACTIVATIONS: dict[str, Callable[..., nn.Module]] = {
    "identity": nn.Identity,
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, "tanh"),
    "silu": nn.SiLU,
}


@dataclass(frozen=True)
class Layer:
    """A layer computes ``dropout(activation(x @ weight.T + bias))``, with the module's tensors of those names."""

    inputs: int
    outputs: int
    weight: str = ""
    bias: str | None = None
    activation: str = "identity"
    settings: tuple[float, ...] = ()  # of the activation: a leaky ReLU's slope
    dropout: float = 0.0  # in [0, 1)

    def activation_module(self) -> nn.Module:
        return ACTIVATIONS[self.activation](*self.settings)


@dataclass(frozen=True)
class Chain:
    layers: tuple[Layer, ...]
    input_dropout: float = 0.0

    @property
    def parameters(self) -> set[str]:
        return {name for layer in self.layers for name in (layer.weight, layer.bias) if name is not None}

    def as_modules(self, module: nn.Module) -> list[nn.Module]:
        """Build torch's own layers for the chain, on the module's parameters."""
        modules: list[nn.Module] = [nn.Flatten(), nn.Dropout(self.input_dropout)]
        for layer in self.layers:
            linear = nn.Linear(1, 1, bias=False, device="meta")
            linear.weight = module.get_parameter(layer.weight)
            if layer.bias is not None:
                linear.bias = module.get_parameter(layer.bias)
            modules += [linear, layer.activation_module(), nn.Dropout(layer.dropout)]
        return [part for part in modules if not isinstance(part, nn.Dropout) or part.p]


def leading_chain(graph: Graph) -> tuple[Chain, list[Op]]:
    """Follow the input for as long as it goes through whole layers and nothing else. Also gives their operations."""
    readers = graph.readers()
    ops: list[Op] = [op for op in graph.ops if isinstance(op, Input) and op.source == "x"]
    layers = [Layer(0, 0)]  # it stands for the inputs
    while ops and len(found := readers[ops[-1].out.storage]) == 1 and found[0] is not None:
        op, last = found[0], layers[-1]
        if not isinstance(op, Convolution | Activation | Dropout) or not op.x.is_contiguous or op.x.dtype:
            break
        if isinstance(op, Convolution):
            weights = [view for view in (op.weight, op.bias) if view is not None]
            if not op.is_dense or any(len(readers[view.storage]) > 1 or not view.is_contiguous for view in weights):
                break
            names = str(op.weight.storage.name), op.bias and str(op.bias.storage.name)
            layers.append(Layer(op.weight.shape[1], op.weight.shape[0], *names))
        elif isinstance(op, Activation):
            name = op.formula.__name__
            commutes = not last.dropout or name in ("relu", "leaky_relu")
            if len(layers) == 1 or last.activation != "identity" or name not in ACTIVATIONS or not commutes:
                break
            layers[-1] = replace(last, activation=name, settings=op.numbers)
        elif last.dropout or op.shared_dims or op.p == 1:
            break
        else:
            layers[-1] = replace(last, dropout=op.p)
        ops.append(op)
    return Chain(tuple(layers[1:]), layers[0].dropout), ops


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
    if Chain(tuple(replace(layer, dropout=0.0) for layer in chains[0].layers)) != chains[1]:
        raise UnsupportedByEngine("on a GPU, forward must differ in evaluation mode only by leaving out dropout")
    return chains[0]
