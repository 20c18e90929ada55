"""The general way to stack: one member's code, mapped over all members' tensors by ``torch.func.vmap``.

Some of torch's functions are wrong or slow under ``vmap``, and are replaced here.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ..._utils import torch_compat
from ..._utils.refusal import UnsupportedByEngine
from ...data.features import Inputs, map_inputs
from ..augment import MixedLabels
from ..factory import tensors_of
from ..job import Job
from ..losses import Loss
from .guards import check_not_reassigned, refused_by_torch
from .updates import Gradients

_HOOKS = {Tensor.register_hook, Tensor.register_post_accumulate_grad_hook, Tensor.retain_grad}
_QUESTIONS = {getattr(Tensor, name).__get__ for name in ("requires_grad", "is_leaf")}
_GRAPH = {getattr(Tensor, name).__get__ for name in ("grad_fn", "grad")}
_PRODUCTS = {F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d}
_NORMS = {F.batch_norm, F.instance_norm, F.group_norm, F.layer_norm}
_ATTENTION_ARGUMENTS = tuple(inspect.signature(F.multi_head_attention_forward).parameters)


class VmapEnsemble:
    """Runs ``template`` with its parameters and buffers replaced by the stacked ``tensors``.

    The template is a real member and not a copy, so a lambda that captured ``self`` sees the replacements.
    """

    def __init__(self, job: Job, template: nn.Module, tensors: dict[str, Tensor]) -> None:
        self._job = job
        self.template = template
        self._tensors = tensors
        own = tensors_of(template)
        self._axes = (0, *(0 if stacked.ndim > own[name].ndim else None for name, stacked in tensors.items()))
        names = {id(tensor): name for name, tensor in own.items()}
        # Each slot once, even of a layer that is used twice, which functional_call would restore wrongly.
        self._slots = [
            (holder, key, tensor, names.get(id(tensor)))
            for layer in template.modules()
            for holder in torch_compat.tensor_slots(layer)
            for key, tensor in holder.items()
        ]

    def outputs(self, x: Inputs) -> Tensor:
        # The fused attention kernels have no batching rule, and would run member by member.
        with sdpa_kernel(SDPBackend.MATH):
            arguments = map_inputs(Tensor.contiguous, x), *self._tensors.values()
            return _vmap(self._job, self._one_member, arguments, self._axes)

    def losses_and_gradients(
        self, x: Inputs, labels: Tensor | MixedLabels, loss: Loss, parameters: Sequence[Tensor]
    ) -> tuple[Tensor, Gradients]:
        losses = block_losses(self._job, loss, self.outputs(x), labels)
        with refused_by_torch():
            return losses.detach(), torch.autograd.grad(losses.sum(), parameters, allow_unused=True)

    def _one_member(self, x: Inputs, *values: Tensor) -> Tensor:
        own: dict[str | None, Tensor] = dict(zip(self._tensors, values, strict=True))
        try:
            for holder, key, _, name in self._slots:
                holder[key] = own.get(name)
            with _Overrides(self._job):
                outputs = self._job.forward(self.template, x)
            for holder, key, _, name in self._slots:
                check_not_reassigned(name or key, holder.get(key), own.get(name))
        finally:
            for holder, key, original, _ in self._slots:
                holder[key] = original
        return outputs


def block_losses(job: Job, loss: Loss, outputs: Tensor, labels: Tensor | MixedLabels) -> Tensor:
    """Return each member's loss ``(members,)``. The gradient of their sum is each one's own, undivided."""
    if isinstance(labels, MixedLabels):
        return labels.blend(partial(block_losses, job, loss, outputs))
    if loss.custom is None:
        return loss.of_block(outputs, labels)
    with _HookGuard():
        return _vmap(job, loss.of_member, (outputs, labels))


def _vmap(job: Job, function: Callable[..., Tensor], arguments: Sequence[Any], axes: Any = 0) -> Tensor:
    """Call the function for all members at once. In a trial they draw the same random numbers."""
    with refused_by_torch(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        result: Tensor = torch.func.vmap(function, axes, randomness="same" if job.trial else "different")(*arguments)
    return result


class _HookGuard(TorchFunctionMode):
    """Refuses hooks on activations, which ``vmap`` would drop without a word.

    Under ``vmap`` no tensor seems to require a gradient, so ``if h.requires_grad: h.register_hook(...)`` would be
    skipped. This gives the true answer.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _QUESTIONS:
            return func(torch_compat.outside_vmap(args[0]))
        if func in _HOOKS or (func in _GRAPH and torch_compat.outside_vmap(args[0]).requires_grad):
            raise UnsupportedByEngine(
                "forward or the loss puts a gradient hook on a tensor, or reads its grad or grad_fn"
            )
        return func(*args, **(kwargs or {}))


class _Overrides(_HookGuard):
    """Replaces embeddings, dropout and self-attention.

    In bfloat16 it also casts as autocast would, which under ``vmap`` sees only the pieces of a layer.
    """

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._bfloat16 = job.config.precision == "bfloat16"
        self._dropout = F.dropout if job.trial else quick_dropout

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.embedding:
            raise UnsupportedByEngine("the module calls torch.embedding; use nn.Embedding or F.embedding")
        if func is F.embedding:
            return _embedding(*args, **kwargs)
        if func is F.dropout:
            return self._dropout(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            call = SimpleNamespace(**dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)), **kwargs)
            if _is_plain_self_attention(call):
                return self._self_attention(call), None
        if self._bfloat16 and args and isinstance(x := args[0], Tensor) and torch.is_autocast_enabled(x.device.type):
            if func in _PRODUCTS:
                return func(*map(_to_bfloat16, args), **{name: _to_bfloat16(value) for name, value in kwargs.items()})
            if func in _NORMS:
                return func(x.float(), *args[1:], **kwargs).to(x.dtype)
        return super().__torch_function__(func, types, args, kwargs)

    def _self_attention(self, call: SimpleNamespace) -> Tensor:
        """Compute self-attention without torch's copies, or its guard for rows that a mask empties."""
        linear = partial(self.__torch_function__, F.linear, ())
        joined = linear((call.query.transpose(0, 1), call.in_proj_weight, call.in_proj_bias))
        query, key, value = joined.unflatten(2, (3, call.num_heads, -1)).permute(2, 0, 3, 1, 4).contiguous().unbind()
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        if call.is_causal:
            scores = scores + torch.full(scores.shape[-2:], -torch.inf, dtype=scores.dtype, device=key.device).triu(1)
        mixed = self._dropout(scores.softmax(-1), call.dropout_p, call.training) @ value
        result: Tensor = linear((mixed.transpose(1, 2).flatten(2), call.out_proj_weight, call.out_proj_bias))
        return result.transpose(0, 1)


def _is_plain_self_attention(call: SimpleNamespace) -> bool:
    """Tell whether a call of ``multi_head_attention_forward`` is batched self-attention, at most causal."""
    extras = (call.bias_k, call.bias_v, call.key_padding_mask, call.static_k, call.static_v)
    options = call.add_zero_attn or call.need_weights or call.use_separate_proj_weight
    plain = not options and all(extra is None for extra in extras) and (call.attn_mask is not None) == call.is_causal
    return bool(plain and call.query is call.key is call.value and call.query.ndim == 3)


def quick_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drop out with a cheaper mask on a CPU, where drawing it is most of the cost: a 64-bit draw decides four values.

    The rate is thereby rounded to a multiple of 2⁻¹⁶, and the scale follows the rounded rate.
    """
    kept = round((1 - p) * 2**16)
    if not training or input.device.type != "cpu" or not 2**8 <= kept <= 2**16 - 2**8:
        return F.dropout(input, p, training, inplace)
    draws = torch.randint(-(2**63), 2**63 - 1, (ceil(input.numel() / 4),), device="cpu").view(torch.int16)
    # The top ``kept`` values become 1. Clamping floats is faster than casting a comparison.
    values = draws[: input.numel()].view(input.shape).to(torch.promote_types(input.dtype, torch.float32))
    mask = values.sub_(2**15 - kept - 1).clamp_min_(0).clamp_max_(1).mul_(2**16 / kept).to(input.dtype)
    return input.mul_(mask) if inplace else input * mask


def _to_bfloat16(value: Any) -> Any:
    return value.bfloat16() if isinstance(value, Tensor) and value.dtype == torch.float32 else value


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Embed ids, as vmap's own rule joins the members' tables, which breaks padding and the check of range."""
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise UnsupportedByEngine("an embedding uses max_norm, scale_grad_by_freq or sparse, which cannot be stacked")
    ids = input.long()
    size = len(weight)
    # An id outside this member's table is sent outside all of them, so that it fails as in the loop.
    rows = F.embedding(ids.where((ids >= 0) & (ids < size), 2**62), weight)
    return rows if padding_idx is None else torch.where((ids == padding_idx % size)[..., None], rows.detach(), rows)
