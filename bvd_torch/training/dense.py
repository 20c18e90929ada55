"""The tuned stack: a Sequential of linear layers and activations as batched matrix products.

Activations are laid out ``(members, features, batch)``. The batch is the long axis of a narrow net, so
this keeps every elementwise kernel and the softmax on whole vectors.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .feed import Feed
from .losses import Randomness

# These act on each value alone, so the layout means nothing to them.
_ELEMENTWISE = {
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh),
    *(nn.Sigmoid, nn.LogSigmoid, nn.Softplus, nn.Softsign, nn.Softshrink, nn.Hardshrink, nn.Tanhshrink),
    *(nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.Threshold, nn.Identity, nn.Dropout, nn.AlphaDropout),
}
_OVER_FEATURES = {nn.Softmax: F.softmax, nn.LogSoftmax: F.log_softmax, nn.Softmin: F.softmin, nn.GLU: F.glu}


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The layers in the order they run. A subclass of Sequential is opened if it runs the same way."""
    methods = ("forward", "__call__", "__iter__", "train")
    if _untouched(module) and all(getattr(type(module), m, None) is getattr(nn.Sequential, m) for m in methods):
        for child in module:  # type: ignore[attr-defined]
            yield from _layers(child)
    else:
        yield module


def _untouched(module: nn.Module) -> bool:
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _supported(layer: nn.Module) -> bool:
    if type(layer) is nn.Flatten:
        return (layer.start_dim, layer.end_dim) == (1, -1)
    if type(layer) in _OVER_FEATURES:
        return layer.dim in (1, -1)
    if type(layer) in (nn.Linear, nn.PReLU):
        return "weight" in layer._parameters and "bias" not in vars(layer)
    return type(layer) in _ELEMENTWISE


def is_dense(module: nn.Module, pool: Feed) -> bool:
    """Whether ``DenseStack`` computes exactly what this module does on this pool."""
    layers = list(_layers(module))
    hooked = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    flat = not pool.is_ids and (pool.x.ndim == 2 or type(layers[0]) is nn.Flatten)
    return flat and not hooked and all(_untouched(layer) and _supported(layer) for layer in layers)


class DenseStack:
    def __init__(self, template: nn.Module, tensors: dict[str, Tensor]) -> None:
        names = {id(p): name for name, p in template.named_parameters()}
        self._layers = [
            (layer, {key: tensors[names[id(p)]] for key, p in layer.named_parameters()})
            for layer in _layers(template)
            if type(layer) not in (nn.Flatten, nn.Identity)
        ]

    def __call__(self, x: Tensor, randomness: Randomness = "different") -> Tensor:
        h = x.flatten(2).mT
        fresh = False  # whether h is a product that nothing else reads
        for layer, own in self._layers:
            kind = type(layer)
            if kind is nn.Linear:
                h = torch.baddbmm(own["bias"][:, :, None], own["weight"], h) if "bias" in own else own["weight"].bmm(h)
            elif kind is nn.ReLU:
                h = h.relu_() if fresh else h.relu()
            elif kind is nn.PReLU:
                h = torch.where(h > 0, h, own["weight"][:, :, None] * h)
            elif kind in _OVER_FEATURES:
                h = _OVER_FEATURES[kind](h, 1)  # type: ignore[operator]
            else:
                h = layer(h if fresh or not getattr(layer, "inplace", False) else h.clone())
            fresh = kind is nn.Linear
        return h.mT
