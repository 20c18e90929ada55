"""The quick way to stack a *dense* net, a chain of linear layers and activations: as batched matrix products.

Activations are laid out ``(members, features, batch)``. The batch is the long axis of a narrow net, so
this keeps every elementwise kernel and the softmax on whole vectors.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._utils import torch_compat
from ..._utils.refusal import UnsupportedByEngine
from ...data.features import Inputs, tensors_in
from ..augment import MixedLabels
from ..device_dataset import DeviceDataset
from ..job import Job
from ..losses import Loss
from .fused.describe import chain_of
from .guards import is_torchs_own, refused_by_torch
from .updates import Gradients
from .vmap import block_losses, quick_dropout

# These act on each value alone, so the layout means nothing to them.
_ELEMENTWISE = {
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh),
    *(nn.Sigmoid, nn.LogSigmoid, nn.Softplus, nn.Softsign, nn.Softshrink, nn.Hardshrink, nn.Tanhshrink),
    *(nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.Threshold, nn.Identity, nn.Dropout, nn.AlphaDropout),
}
_OVER_FEATURES = {nn.Softmax: F.softmax, nn.LogSoftmax: F.log_softmax, nn.Softmin: F.softmin, nn.GLU: F.glu}
_NEGLIGIBLE = 1e-20


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers in the order they run. A subclass of Sequential is opened if it runs the same way."""
    methods = ("forward", "__call__", "__iter__", "train")
    if _untouched(module) and all(getattr(type(module), m, None) is getattr(nn.Sequential, m) for m in methods):
        for child in module:  # type: ignore[attr-defined]
            yield from _layers(child)
    else:
        yield module


def _untouched(module: nn.Module) -> bool:
    replaced = any(callable(value) for value in vars(module).values())
    return not (torch_compat.has_forward_hooks(module) or replaced)


def _supported(layer: nn.Module) -> bool:
    if type(layer) is nn.Flatten:
        return (layer.start_dim, layer.end_dim) == (1, -1)
    if type(layer) in _OVER_FEATURES:
        return layer.dim in (1, -1)
    if type(layer) in (nn.Linear, nn.PReLU):
        return "weight" in torch_compat.tensor_slots(layer)[0] and "bias" not in vars(layer)
    return type(layer) in _ELEMENTWISE


def is_dense(module: nn.Module, pool: DeviceDataset) -> bool:
    """Tell whether ``DenseEnsemble`` computes exactly what this module does on this pool."""
    layers = list(_layers(module))
    plain = all(map(is_torchs_own, {nn.Sequential, *map(type, layers)}))
    flat = isinstance(pool.x, Tensor) and not pool.has_ids and (pool.x.ndim == 2 or type(layers[0]) is nn.Flatten)
    used = [id(p) for layer in layers for p in layer.parameters()]
    untied = sorted(used) == sorted(map(id, module.parameters()))
    return flat and untied and plain and all(_untouched(layer) and _supported(layer) for layer in layers)


def as_dense(job: Job, module: nn.Module) -> nn.Module | None:
    """Return the module if it is dense, or a dense one on its parameters if its ``forward`` is a chain of them all."""
    if job.forward.head.positions:
        return None
    if is_dense(module, job.pool):
        return module
    linear = all(type(layer) is nn.Linear for layer in module.modules() if list(layer.parameters(recurse=False)))
    if not linear or list(module.buffers()) or not isinstance(job.pool.x, Tensor) or job.pool.has_ids:
        return None
    try:
        chain = chain_of(job, job.make_member(0))  # one of its own, as a forward that keeps state would change it
    except UnsupportedByEngine:
        return None
    if chain.parameters != dict(module.named_parameters()).keys():
        return None
    return nn.Sequential(*chain.as_modules(module))


class DenseEnsemble:
    """Runs the dense ``template``, whose parameters are the first of ``modules``'s, on the stacked ``tensors``.

    The backward pass is written out, into buffers that are kept between steps. That saves autograd's bookkeeping,
    which is a quarter of a narrow net's step, and the page faults of fresh memory. Activations other than ReLU still
    get their derivative from autograd.
    """

    def __init__(self, job: Job, template: nn.Module, modules: Sequence[nn.Module], tensors: dict[str, Tensor]) -> None:
        self._job = job
        self.template = template
        self._dtype = torch.bfloat16 if job.config.precision == "bfloat16" else job.pool.dtype
        self._model_dtype = job.pool.dtype
        self._dropout = F.dropout if job.trial else quick_dropout
        stacked = {
            id(p): tensors[name] if p.requires_grad else tensors[name].expand(len(modules), *p.shape)
            for name, p in modules[0].named_parameters()
        }
        self._layers = [
            (layer, {key: stacked[id(p)] for key, p in layer.named_parameters()})
            for layer in _layers(template)
            if type(layer) not in (nn.Flatten, nn.Identity)
        ]
        self._buffers: dict[tuple[str, int, int], Tensor] = {}

    @torch.no_grad()
    def outputs(self, x: Inputs) -> Tensor:
        h = self._columns(x)
        for depth, (layer, own) in enumerate(self._layers):
            h = _linear(own, h) if type(layer) is nn.Linear else self._activate(depth, h)
        return h.mT.to(self._model_dtype)

    @torch.no_grad()
    def losses_and_gradients(
        self, x: Inputs, labels: Tensor | MixedLabels, loss: Loss, parameters: Sequence[Tensor]
    ) -> tuple[Tensor, Gradients]:
        """Return each member's loss, and gradients that the next call overwrites."""
        h = self._columns(x)
        tape = []
        for depth, (layer, own) in enumerate(self._layers):
            before = h
            if type(layer) is nn.Linear:
                h = _linear(own, h, self._buffer("output", depth, h, own["weight"].shape[1]))
            elif type(layer) is nn.ReLU:
                h = self._activate(depth, h)
            else:
                with torch.enable_grad():
                    before = h.detach().requires_grad_()
                    h = self._activate(depth, before)
            tape.append((before, h))

        wanted = {id(p) for p in parameters}
        found = {}
        losses, grad_output = self._differentiate(loss, h.to(self._model_dtype).mT, labels)
        g = grad_output.mT.to(self._dtype)
        for depth in reversed(range(len(tape))):
            layer, own = self._layers[depth]
            before, after = tape[depth]
            if type(layer) is nn.Linear:
                weight = own["weight"]
                bias = own.get("bias")
                if id(weight) in wanted:
                    found[id(weight)] = torch.bmm(g, before.mT, out=self._buffer("weight", depth, weight))
                if id(bias) in wanted:
                    found[id(bias)] = g.sum(2, dtype=self._model_dtype)
                if len(found) < len(wanted):
                    g = torch.bmm(weight.to(g.dtype).mT, g, out=self._buffer("input", depth, before))
            elif type(layer) is nn.ReLU:
                torch.ops.aten.threshold_backward.grad_input(g, after, 0, grad_input=g)
            else:
                trained = [p for p in own.values() if id(p) in wanted]
                g, *more = torch.autograd.grad(after, [before, *trained], g)
                found |= dict(zip(map(id, trained), more, strict=True))
            if len(found) == len(wanted):
                break
        return losses, [found[id(p)].to(p.dtype) for p in parameters]

    def _differentiate(self, loss: Loss, outputs: Tensor, labels: Tensor | MixedLabels) -> tuple[Tensor, Tensor]:
        """Return each member's loss, and its gradient by the outputs in memory of its own."""
        batch = outputs.shape[1]
        if loss.name == "cross_entropy" and isinstance(labels, Tensor):
            losses, errors = softmax_errors(outputs.mT, labels[:, None])
            return losses, errors.mT.mul_(1 / batch)
        if loss.name == "squared" and isinstance(labels, Tensor):
            if labels.is_floating_point():
                errors = outputs - labels
            else:
                errors = outputs.mT.clone().scatter_(1, labels[:, None], -1.0, reduce="add").mT
            return errors.square().sum((1, 2)) / batch, errors.mul_(2 / batch)
        with torch.enable_grad(), nullcontext() if loss.custom is None else refused_by_torch():
            outputs = outputs.detach().requires_grad_()
            losses = block_losses(self._job, loss, outputs, labels)
            return losses.detach(), torch.autograd.grad(losses.sum(), outputs)[0].clone()

    def _columns(self, x: Inputs) -> Tensor:
        return tensors_in(x)[0].flatten(2).to(self._dtype).mT

    def _activate(self, depth: int, h: Tensor) -> Tensor:
        layer, own = self._layers[depth]
        if type(layer) is nn.ReLU:  # in place on a product, which nothing else reads
            return h.relu_() if depth and type(self._layers[depth - 1][0]) is nn.Linear else h.relu()
        if type(layer) is nn.Dropout:
            return self._dropout(h, layer.p, layer.training)
        if type(layer) is nn.PReLU:
            return torch.where(h > 0, h, own["weight"][:, :, None].to(h.dtype) * h)
        if type(layer) in _OVER_FEATURES:
            return _OVER_FEATURES[type(layer)](h, 1)  # type: ignore[operator]
        result: Tensor = layer(h.clone() if getattr(layer, "inplace", False) else h)
        return result

    def _buffer(self, role: str, depth: int, like: Tensor, rows: int | None = None) -> Tensor:
        key = role, depth, like.shape[2]
        if key not in self._buffers:
            self._buffers[key] = like.new_empty(len(like), rows or like.shape[1], like.shape[2], dtype=self._dtype)
        return self._buffers[key]


def _linear(own: dict[str, Tensor], h: Tensor, out: Tensor | None = None) -> Tensor:
    if "bias" in own:
        return torch.baddbmm(own["bias"].unsqueeze(2).to(h.dtype), own["weight"].to(h.dtype), h, out=out)
    return torch.bmm(own["weight"].to(h.dtype), h, out=out)


def softmax_errors(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cross-entropies, and the softmax less the one-hot labels, of logits ``(members, classes, batch)``."""
    probabilities = logits.softmax(1)
    # The log of the softmax's denominator, from the one class whose probability cannot underflow.
    log_partition = logits.amax(1, keepdim=True) - probabilities.amax(1, keepdim=True).log_()
    losses = log_partition.sub_(logits.gather(1, labels)).mean((1, 2))
    if logits.is_cpu and logits.dtype == torch.float32:
        # A confident net's least probabilities are subnormal, which slows every later product on Intel CPUs.
        F.threshold(probabilities, _NEGLIGIBLE, 0.0, inplace=True)
    return losses, probabilities.scatter_(1, labels, -1.0, reduce="add")
