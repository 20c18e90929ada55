"""A block of members as stacked tensors."""

from __future__ import annotations

import warnings
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._utils import torch_compat
from ..._utils.refusal import UnsupportedByEngine
from ...data.features import Inputs, map_inputs
from ..augment import MixedLabels
from ..errors import TensorHookGuard, refused_by_torch
from ..factory import tensors_of
from ..job import Job
from ..losses import Loss
from .guards import reassigned
from .protocol import Gradients


class StackedTensors:
    """``tensors`` holds every parameter and buffer as ``(members, ...)``; ``template`` is the first module.

    ``common`` names the frozen parameters that are equal in all members, as a pretrained net's are. They are
    stored once and expanded, unless ``share_frozen`` is false because a member's optimizer might write to them.
    """

    def __init__(self, modules: Sequence[nn.Module], device: torch.device, *, share_frozen: bool = True) -> None:
        self.modules = modules
        self.template = modules[0]
        self._own = [tensors_of(module) for module in modules]
        self.common = {
            name
            for name, first in self.template.named_parameters()
            if share_frozen and not first.requires_grad and all(torch.equal(first, own[name]) for own in self._own[1:])
        }
        self.tensors = {name: self._stack(name, first, device) for name, first in self._own[0].items()}

    def _stack(self, name: str, first: Tensor, device: torch.device) -> Tensor:
        if name in self.common:
            return first.detach().to(device, copy=True).expand(len(self._own), *first.shape)
        stacked = torch.stack([own[name].detach() for own in self._own]).contiguous()
        return stacked.to(device).requires_grad_(first.requires_grad)

    def changing(self) -> list[Tensor]:
        """Return the tensors that a step may write to."""
        return [tensor[0] if name in self.common else tensor for name, tensor in self.tensors.items()]

    def attach(self) -> None:
        """Make each module's tensors views of the stacked ones, so that the modules are trained with them."""
        for name, stacked in self.tensors.items():
            for own, view in zip(self._own, stacked.detach().unbind(), strict=True):
                own[name].data = view

    def release(self) -> list[nn.Module]:
        """Return the modules on the host, each with memory of its own again."""
        for own in self._own:
            for tensor in own.values():
                tensor.data = tensor.data.to("cpu", copy=True)
                tensor.grad = None
        return [module.eval() for module in self.modules]


class VmapEnsemble:
    """Runs the stack's template with its tensors replaced.

    The template is a real member and not a copy, so a lambda that captured ``self`` sees the replacements.
    """

    def __init__(self, job: Job, stack: StackedTensors) -> None:
        self._job = job
        self._template = stack.template
        self._names = list(stack.tensors)
        self._values = stack.changing()
        self._axes = (0, *(None if name in stack.common else 0 for name in stack.tensors))
        names = {id(tensor): name for name, tensor in tensors_of(stack.template).items()}
        # Each slot once, even of a layer that is used twice, which functional_call would restore wrongly.
        self._slots: list[tuple[MutableMapping[str, Any], str, Tensor | None, str | None]] = [
            (holder, key, tensor, names.get(id(tensor)))
            for layer in stack.template.modules()
            for holder in torch_compat.tensor_slots(layer)
            for key, tensor in holder.items()
        ]

    def outputs(self, x: Inputs) -> Tensor:
        # The fused attention kernels have no batching rule, and would run member by member.
        with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings(), refused_by_torch():
            warnings.filterwarnings("ignore", "There is a performance drop")
            mapped = torch.func.vmap(self._one_member, self._axes, randomness=self._job.randomness)
            outputs: Tensor = mapped(map_inputs(Tensor.contiguous, x), *self._values)
        return outputs

    def losses_and_gradients(
        self, x: Inputs, labels: Tensor | MixedLabels, loss: Loss, parameters: Sequence[Tensor]
    ) -> tuple[Tensor, Gradients]:
        losses = loss.of_block(self.outputs(x), labels)
        with refused_by_torch():
            return losses.detach(), torch.autograd.grad(losses.sum(), parameters, allow_unused=True)

    def _one_member(self, x: Inputs, *values: Tensor) -> Tensor:
        own: dict[str | None, Tensor] = dict(zip(self._names, values, strict=True))
        try:
            for holder, key, _, name in self._slots:
                holder[key] = own.get(name)
            with VmapOverrides(bfloat16=self._job.config.precision == "bfloat16", own_masks=not self._job.trial):
                outputs = self._job.forward(self._template, x)
            for holder, key, _, name in self._slots:
                if holder.get(key) is not own.get(name):
                    raise UnsupportedByEngine(reassigned(name or key))
        finally:
            for holder, key, original, _ in self._slots:
                holder[key] = original
        return outputs


_PRODUCTS = {F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d}
_NORMS = {F.batch_norm, F.instance_norm, F.group_norm, F.layer_norm}


class VmapOverrides(TensorHookGuard):
    """With ``bfloat16`` it also casts as autocast would, which under vmap sees only the pieces of a layer.

    ``own_masks`` allows dropout masks that torch's own function would not draw from the same seed.
    """

    def __init__(self, *, bfloat16: bool, own_masks: bool) -> None:
        super().__init__()
        self._bfloat16 = bfloat16
        self._dropout = quick_dropout if own_masks else F.dropout

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.embedding:
            raise UnsupportedByEngine("the module calls torch.embedding directly")
        if func is F.embedding:
            return _embedding(*args, **kwargs)
        if func is F.dropout:
            return self._dropout(*args, **kwargs)
        if func is F.multi_head_attention_forward and _is_plain_self_attention(args, kwargs):
            return self._self_attention(args, kwargs), None
        if self._bfloat16 and args and isinstance(x := args[0], Tensor) and torch.is_autocast_enabled(x.device.type):
            if func in _PRODUCTS:
                return func(*map(_lower, args), **{name: _lower(value) for name, value in kwargs.items()})
            if func in _NORMS:
                return func(x.float(), *args[1:], **kwargs).to(x.dtype)
        return super().__torch_function__(func, types, args, kwargs)

    def _self_attention(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Compute self-attention without torch's copies, or its guard for rows that a mask empties."""
        x, heads, in_weight, in_bias, rate, out_weight, out_bias = (args[at] for at in (0, 4, 5, 6, 10, 11, 12))
        joined = self.__torch_function__(F.linear, (), (x.transpose(0, 1), in_weight, in_bias))
        query, key, value = joined.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4).contiguous().unbind()
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        if kwargs["is_causal"]:
            scores = scores + torch.full(scores.shape[-2:], -torch.inf, dtype=scores.dtype, device=x.device).triu(1)
        mixed = self._dropout(scores.softmax(-1), rate, kwargs["training"]) @ value
        result: Tensor = self.__torch_function__(F.linear, (), (mixed.transpose(1, 2).flatten(2), out_weight, out_bias))
        return result.transpose(0, 1)


def _is_plain_self_attention(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Tell whether this is plain self-attention.

    The arguments are as ``multi_head_attention_forward`` hands them to a mode: 13 by position.
    """
    if len(args) != 13 or not (args[0] is args[1] is args[2]) or args[0].ndim != 3:
        return False
    extras = [args[7], args[8], *(kwargs[name] for name in ("key_padding_mask", "static_k", "static_v"))]
    options = args[9] or kwargs["need_weights"] or kwargs["use_separate_proj_weight"]
    return not options and all(e is None for e in extras) and (kwargs["attn_mask"] is not None) == kwargs["is_causal"]


def quick_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drop out with a cheaper mask on a CPU, where drawing it is most of the cost: a 64-bit draw decides four values.

    The rate is thereby rounded to a multiple of 2⁻¹⁶, and the scale follows the rounded rate.
    """
    kept = round((1 - p) * 2**16)
    if not training or input.device.type != "cpu" or not 2**8 <= kept <= 2**16 - 2**8:
        return F.dropout(input, p, training, inplace)
    draws = torch.randint(-(2**63), 2**63 - 1, (-(-input.numel() // 4),), device="cpu").view(torch.int16)
    # The top ``kept`` values become 1. Clamping floats is faster than casting a comparison.
    values = draws[: input.numel()].view(input.shape).to(torch.promote_types(input.dtype, torch.float32))
    mask = values.sub_(2**15 - kept - 1).clamp_min_(0).clamp_max_(1).mul_(2**16 / kept).to(input.dtype)
    return input.mul_(mask) if inplace else input * mask


def _lower(value: Any) -> Any:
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
        raise UnsupportedByEngine("an embedding uses max_norm, scale_grad_by_freq or sparse gradients")
    ids = input.long()
    size = len(weight)
    # An id outside this member's table is sent outside all of them, so that it fails as in the loop.
    rows = F.embedding(ids.where((ids >= 0) & (ids < size), 2**62), weight)
    return rows if padding_idx is None else torch.where((ids == padding_idx % size)[..., None], rows.detach(), rows)
