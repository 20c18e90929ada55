"""Replacements for the torch functions that go wrong under ``vmap``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .job import Unsuited

_PRODUCTS = {F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d}
_NORMS = {F.batch_norm, F.instance_norm, F.group_norm, F.layer_norm}


class Mended(TorchFunctionMode):
    """With ``bfloat16`` it also casts as autocast would, which under vmap sees only the pieces of a layer."""

    def __init__(self, *, bfloat16: bool) -> None:
        super().__init__()
        self._bfloat16 = bfloat16

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.embedding:
            raise Unsuited("the module calls torch.embedding directly")
        if func is F.embedding:
            return _embedding(*args, **kwargs)
        if self._bfloat16 and args and isinstance(x := args[0], Tensor) and torch.is_autocast_enabled(x.device.type):
            if func in _PRODUCTS:
                return func(*map(_lower, args), **{name: _lower(value) for name, value in kwargs.items()})
            if func in _NORMS:
                return func(x.float(), *args[1:], **kwargs).to(x.dtype)
        return func(*args, **kwargs)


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
    """vmap joins the members' tables end to end, which breaks padding and the check of range."""
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise Unsuited("an embedding uses max_norm, scale_grad_by_freq or sparse gradients")
    ids, size = input.long(), len(weight)
    # An id outside this member's table is sent outside all of them, so that it fails as in the loop.
    rows = F.embedding(ids.where((ids >= 0) & (ids < size), 2**62), weight)
    return rows if padding_idx is None else torch.where((ids == padding_idx % size)[..., None], rows.detach(), rows)
