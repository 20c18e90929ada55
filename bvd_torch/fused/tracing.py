"""Recognising a chain of linear layers in what a module does, however it is written.

The module runs once while every call into torch is noted. Each call must take the result of the one before it and be
one of a known few, or ask only for a shape. So a branch on values, a skip connection or a hook on a tensor is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .._utils.refusal import UnsupportedByEngine
from .chain import Activation, Call, Chain, Dropout, Linear, chain_of

_ACTIVATIONS: dict[Callable[..., Any], str] = {
    **dict.fromkeys([F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_], "relu"),
    **dict.fromkeys([torch.tanh, torch.tanh_, Tensor.tanh, Tensor.tanh_], "tanh"),
    **dict.fromkeys([torch.sigmoid, torch.sigmoid_, Tensor.sigmoid, Tensor.sigmoid_], "sigmoid"),
    **dict.fromkeys([F.leaky_relu, F.leaky_relu_], "leaky_relu"),
    F.gelu: "gelu",
    F.silu: "silu",
}
# These keep the values in their order, provided that the type and the device stay the same.
_RESHAPES = {
    *(torch.flatten, torch.reshape, torch.squeeze, torch.unsqueeze),
    *(Tensor.flatten, Tensor.reshape, Tensor.squeeze, Tensor.unsqueeze, Tensor.view, Tensor.contiguous),
    *(Tensor.clone, Tensor.float, Tensor.double, Tensor.to),
}
_QUERIES = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
}


def recognise(module: nn.Module, row_shape: Sequence[int], batch_sizes: Iterable[int] = (3,)) -> Chain:
    """The chain that the module runs at each of these batch sizes, and without its dropout in evaluation mode.

    It leaves the module in training mode. It does not look for hooks, or for state that ``forward`` keeps.
    """
    parameters = dict(module.named_parameters())
    names = {id(parameter): name for name, parameter in parameters.items()}
    first = next(iter(parameters.values()))
    batches = [first.new_zeros(size, *row_shape) for size in batch_sizes]
    module.eval()
    try:
        with torch.no_grad():
            evaluated = {_trace(module, names, batch) for batch in batches}
    finally:
        module.train()
    chain, *others = {_trace(module, names, batch) for batch in batches}
    if others:
        raise UnsupportedByEngine("forward depends on the size of the batch")
    if evaluated != {chain.without_dropout}:
        raise UnsupportedByEngine("in evaluation mode, forward is not the same layers without dropout")
    used = [parameters[name] for names in chain.names for name in names if name is not None]
    if len({parameter.untyped_storage().data_ptr() for parameter in used}) < len(used):
        raise UnsupportedByEngine("layers share their weights' memory")
    return chain


def confirm(module: nn.Module, chain: Chain, row_shape: Sequence[int]) -> None:
    """Compare outputs and gradients with the chain's, in case code that torch does not see has a part in them."""
    twin = nn.Sequential(*chain.as_modules(module))
    trained = [parameter for parameter in twin.parameters() if parameter.requires_grad]
    if not trained:
        raise UnsupportedByEngine("forward uses no trainable parameter")
    x = torch.randn(3, *row_shape).to(trained[0])

    def results(net: nn.Module) -> list[Tensor]:
        with torch.random.fork_rng([x.device] if x.is_cuda else []):
            evaluated = net.eval()(x.clone())
            outputs = net.train()(x.clone())
        gradients = torch.autograd.grad(outputs.square().sum(), trained, materialize_grads=True)
        return [tensor.flatten() for tensor in (evaluated, outputs, *gradients)]

    for found, expected in zip(results(module), results(twin), strict=True):
        if (found - expected).norm() > 100 * torch.finfo(x.dtype).eps * expected.norm():
            raise UnsupportedByEngine("the module's outputs or gradients are not those of the layers that it calls")


def _trace(module: nn.Module, names: dict[int, str], batch: Tensor) -> Chain:
    tracer = _Tracer(names, batch)
    try:
        with tracer:
            output = module(batch)
    except Exception as error:  # training may never meet this batch size; if it does, the loop raises the error
        failure = f"forward raises {type(error).__name__} for a batch of {len(batch)}"
        raise UnsupportedByEngine(tracer.refusal or failure) from error
    if tracer.refusal is not None:
        raise UnsupportedByEngine(tracer.refusal)
    chain = chain_of(tuple(tracer.calls))
    if not chain.layers or not tracer.is_latest(output):
        raise UnsupportedByEngine("forward does not return the result of a chain of linear layers")
    return chain


class _Tracer(TorchFunctionMode):
    def __init__(self, names: dict[int, str], batch: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.refusal: str | None = None  # kept, as forward might catch the exception
        self._names = names
        self._batch_size = len(batch)
        self._grad_enabled = torch.is_grad_enabled()
        self._latest = batch
        self._latest_grad_fn = batch.grad_fn

    def is_latest(self, value: object) -> bool:
        return value is self._latest and self._latest.grad_fn is self._latest_grad_fn

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.refusal is not None or func in _QUERIES:
            return func(*args, **kwargs)
        try:
            return self._follow(func, args, kwargs)
        except UnsupportedByEngine as refusal:
            self.refusal = str(refusal)
            raise

    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        self._note(func, args, kwargs)
        if not args or not self.is_latest(args[0]) or "out" in kwargs:
            raise UnsupportedByEngine("forward is not one chain, in which each result goes to the next call alone")
        if torch.is_grad_enabled() != self._grad_enabled:
            raise UnsupportedByEngine("forward switches gradients on or off, or has an autograd function")
        result: Tensor = func(*args, **kwargs)
        if result.dtype != self._latest.dtype or result.device != self._latest.device:
            raise UnsupportedByEngine("forward changes the type or the device")
        self._latest = result
        self._latest_grad_fn = result.grad_fn
        return result

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if func is F.linear:
            self.calls.append(self._linear(*args, **kwargs))
        elif func is F.dropout:
            self.calls.append(_dropout(*args, **kwargs))
        elif func in _ACTIVATIONS:
            self.calls.append(_activation(_ACTIVATIONS[func], *args, **kwargs))
        elif func not in _RESHAPES:
            name = getattr(func.__self__ if func.__name__ in ("__get__", "__set__") else func, "__name__", func)
            raise UnsupportedByEngine(
                f"forward calls {name}, which is not a linear layer, dropout or a known activation"
            )

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, **_: Any) -> Linear:
        if id(weight) not in self._names or (bias is not None and id(bias) not in self._names):
            raise UnsupportedByEngine("a linear layer's weight or bias is not a parameter of the module")
        shape = weight.shape
        whole_rows = len(shape) == 2 and 0 not in shape and input.numel() == self._batch_size * shape[1]
        if not whole_rows or (bias is not None and bias.shape != shape[:1]):
            raise UnsupportedByEngine("a linear layer does not map each whole row to a vector")
        return Linear(shape[1], shape[0], self._names[id(weight)], None if bias is None else self._names[id(bias)])


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Dropout:
    return Dropout(float(p) if training else 0.0)


def _activation(name: str, input: Tensor, negative_slope: float = 0.01, **options: Any) -> Activation:
    if name == "leaky_relu":
        return Activation(name, float(negative_slope))
    return Activation("gelu_tanh" if options.get("approximate") == "tanh" else name)
