"""Replacements for the torch functions that are wrong or slow under ``vmap``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...checks.tensor_hooks import TensorHookGuard
from ...errors import UnsupportedByEngine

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
