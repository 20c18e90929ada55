"""A chain of linear layers, and the parameters of a module that are its weights."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from torch import nn

from .._utils.refusal import UnsupportedByEngine
from .spec import Layer


class Linear(NamedTuple):
    inputs: int
    outputs: int
    weight: str
    bias: str | None


class Activation(NamedTuple):
    name: str
    negative_slope: float = 0.0


class Dropout(NamedTuple):
    p: float


Call = Linear | Activation | Dropout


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


@lru_cache(maxsize=16)
def chain_of(calls: tuple[Call, ...]) -> Chain:
    """Each activation and dropout joins the linear layer before it."""
    layers = [Layer(0, 0)]  # it stands for the inputs
    for call in calls:
        last = layers[-1]
        if isinstance(call, Linear):
            layers.append(Layer(call.inputs, call.outputs))
        elif isinstance(call, Activation):
            if len(layers) == 1 or last.activation != "identity":
                raise UnsupportedByEngine(f"{call.name} does not follow a linear layer")
            if last.dropout and call.name not in ("relu", "leaky_relu"):  # those two commute with it
                raise UnsupportedByEngine(f"dropout comes before {call.name}")
            layers[-1] = replace(last, activation=call.name, negative_slope=call.negative_slope)
        elif call.p:
            if last.dropout or call.p == 1:
                raise UnsupportedByEngine("dropout follows dropout, or drops everything")
            layers[-1] = replace(last, dropout=call.p)
    names = tuple((call.weight, call.bias) for call in calls if isinstance(call, Linear))
    return Chain(tuple(layers[1:]), names, layers[0].dropout)


def _activation_module(layer: Layer) -> nn.Module:
    if layer.activation == "leaky_relu":
        return nn.LeakyReLU(layer.negative_slope)
    if layer.activation == "gelu_tanh":
        return nn.GELU("tanh")
    plain = {"identity": nn.Identity, "relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}
    return {**plain, "gelu": nn.GELU, "silu": nn.SiLU}[layer.activation]()
