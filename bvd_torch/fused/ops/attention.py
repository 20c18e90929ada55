"""``scaled_dot_product_attention`` and ``nn.MultiheadAttention``, written out in products and a softmax."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..tracing import operation, refuse, rewrites
from .softmax import softmax

_softmax_of_masked_scores = operation(partial(softmax, "attention"))


def _as_scores(mask: Tensor, like: Tensor) -> Tensor:
    """Turn a mask of what is hidden into numbers to add."""
    return torch.where(mask, like.new_full((), -torch.inf), like.new_zeros(())) if mask.dtype == torch.bool else mask


def _attention_weights(query: Tensor, key: Tensor, masks: list[Tensor], scale: float | None, safe: bool) -> Tensor:
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    for mask in masks:
        scores = scores + _as_scores(mask, query)
    return _softmax_of_masked_scores(scores, -1) if safe and masks else scores.softmax(-1)


def _future(query: Tensor, key: Tensor) -> Tensor:
    return torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).triu(1)


@rewrites(F.scaled_dot_product_attention)
def _scaled_dot_product(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        count = query.shape[-3] // key.shape[-3]
        key, value = (torch.stack([x] * count, -3).flatten(-4, -3) for x in (key, value))
    masks = [_future(query, key)] if is_causal else []
    if attn_mask is not None:
        masks.append(~attn_mask if attn_mask.dtype == torch.bool else attn_mask)
    return F.dropout(_attention_weights(query, key, masks, scale, safe=True), dropout_p) @ value


@rewrites(F.multi_head_attention_forward)
def _multi_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Attend over inputs of shape ``(tokens, batch, features)``."""
    if bias_k is not None or add_zero_attn or query.ndim != 3 or options["static_k"] is not None:
        refuse("attention with add_bias_kv or add_zero_attn, or without a batch")
    if query is key is value:
        projected = F.linear(query, in_weight, in_bias).chunk(3, -1)
    else:
        weights = [options[f"{name}_proj_weight"] for name in "qkv"] if in_weight is None else in_weight.chunk(3)
        biases = [None] * 3 if in_bias is None else in_bias.chunk(3)
        projected = tuple(map(F.linear, (query, key, value), weights, biases))
    query, key, value = (x.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for x in projected)

    mask, padding, need_weights = options["attn_mask"], options["key_padding_mask"], options["need_weights"]
    if options["is_causal"] and padding is None and not need_weights:
        mask = _future(query, key)
    masks = [] if mask is None else [mask if mask.ndim == 2 else mask.unflatten(0, (-1, heads))]
    masks += [] if padding is None else [padding[:, None, None]]
    shares = F.dropout(
        _attention_weights(query, key, masks, None, safe=not need_weights), dropout_p, options["training"]
    )
    out = F.linear((shares @ value).permute(2, 0, 1, 3).flatten(2), out_weight, out_bias)
    return out, (shares.mean(1) if options["average_attn_weights"] else shares) if need_weights else None
