"""Reshapes, transposes, slices and casts, which change only how a storage is looked at.

torch works out each new view itself, on a tensor without memory that has the view's strides.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..graph import View
from ..tracing import Tracer, matches, refuse, rewrites
from .activations import activation, trunc
from .concatenation import take
from .operands import Detach, broadcast, copied

# It is added to the stride of the batch's dimension, which is then known by it.
_MARK = 2**40
_NO_MEMORY = torch.empty(2**62, dtype=torch.uint8, device="meta")


def _like(view: View, tensor: Tensor) -> View:
    strides = tuple(stride % _MARK * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return view._replace(shape=tuple(tensor.shape), strides=strides, offset=int(tensor.storage_offset()))


def reshaped(tracer: Tracer, view: View, shape: Sequence[int]) -> View:
    """Give a view the ``shape`` that torch's tensor has, by a copy if the strides do not allow it."""
    shape, axis, inner = list(shape), None, 1
    if view.axis is not None:
        between = prod(view.shape[view.axis + 1 :]) * view.inner  # the elements from one row to the next
        for dim in range(len(shape)):
            if between % prod(shape[dim + 1 :]) == prod(shape[dim:]) % (between * tracer.batch) == 0:
                axis, inner = dim, between // prod(shape[dim + 1 :])
        if axis is None:
            refuse("a reshape that splits the batch")
        shape[axis] //= tracer.batch
    try:
        tensor = _NO_MEMORY.as_strided(view.shape, view.strides, view.offset).view(shape)
    except RuntimeError:
        view = copied(tracer, view)
        tensor = _NO_MEMORY.as_strided(view.shape, view.strides).view(shape)
    return _like(view, tensor)._replace(axis=axis, inner=inner)


def _reshape(name: str, tracer: Tracer, input: Tensor, *args: Any, **kwargs: Any) -> View:
    view = tracer.view(input)
    result = getattr(tracer.blank(input.shape, input.dtype), name)(*args, **kwargs)
    if result.dtype != input.dtype:
        refuse("viewing a tensor as another dtype")
    return reshaped(tracer, view, result.shape)


def _restride(name: str, tracer: Tracer, input: Tensor, *args: Any, **kwargs: Any) -> View | list[View]:
    view = tracer.view(input)
    strides = [stride + _MARK * (dim == view.axis) for dim, stride in enumerate(view.strides)]
    member = getattr(_NO_MEMORY.as_strided(input.shape, strides, view.offset), name)
    result = member(*args, **kwargs) if callable(member) else member

    def read(tensor: Tensor) -> View:
        found = _like(view, tensor)
        if not found.numel:
            refuse("empty tensors")
        if view.axis is None:
            return found
        marked = [dim for dim, size in enumerate(tensor.shape) if size > 1 and tensor.stride(dim) >= _MARK]
        if [tensor.shape[dim] for dim in marked] != [input.shape[view.axis]]:
            refuse("picking some rows of the batch")
        return found.narrow(marked[0], 0, view.shape[view.axis])._replace(axis=marked[0])

    return read(result) if isinstance(result, Tensor) else list(map(read, result))


for _name in ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"):
    matches(*(getattr(owner, _name) for owner in (torch, Tensor) if hasattr(owner, _name)), aliases=True)(
        partial(_reshape, _name)
    )
for _name in ("transpose", "permute", "movedim", "moveaxis", "swapaxes", "t", "T", "mT", "expand", "narrow", "select"):
    matches(_name, aliases=True)(partial(_restride, _name))
for _name in ("split", "split_with_sizes", "chunk", "tensor_split", "unbind"):
    matches(_name, aliases=True)(partial(_restride, _name))


@matches(Tensor.__getitem__, aliases=True)
def _index(tracer: Tracer, input: Tensor, index: Any) -> Any:
    parts = index if isinstance(index, tuple) else (index,)
    picks = [dim for dim, part in enumerate(parts) if not isinstance(part, int | slice | type(...) | None)]
    if not picks:
        return _restride("__getitem__", tracer, input, index)
    dim, chosen = picks[0], parts[picks[0]]
    with tracer:
        is_table = isinstance(chosen, Tensor) and (tracer.is_traced(chosen) or chosen.ndim > 1)
        if len(parts) == 1 and is_table and chosen.dtype == torch.int64:
            return F.embedding(chosen, input.reshape(len(input), -1)).reshape(chosen.shape + input.shape[1:])
        if picks == [0, 1] and len(parts) == 2 and _counts_rows(tracer, chosen, len(input)) and parts[1].ndim == 1:
            each = parts[1].reshape(-1, *[1] * (input.ndim - 1)).expand(-1, 1, *input.shape[2:])
            return input.gather(1, torch.where(each < 0, each + input.shape[1], each))[:, 0]
        if tracer.is_traced(chosen) or sum(isinstance(part, slice) for part in parts) < len(parts) - 1:
            refuse("indexing by several tensors, or by one that is computed")
        chosen = torch.as_tensor(chosen, device="cpu")
        if chosen.dtype != torch.int64 or chosen.ndim > 1:
            refuse("indexing by a boolean mask, or by a matrix along a later dimension")
        kept = input[(*parts[:dim], slice(None), *parts[dim + 1 :])]
        return take(kept, dim, chosen.tolist()) if chosen.ndim else kept.select(dim, int(chosen))


def _counts_rows(tracer: Tracer, index: Any, rows: int) -> bool:
    return not tracer.is_traced(index) and torch.as_tensor(index, device="cpu").tolist() == list(range(rows))


@matches("expand_as", aliases=True)
def _expand_as(tracer: Tracer, input: Tensor, other: Tensor) -> View:
    return broadcast(tracer, [input, other])[0]


@rewrites("repeat")
def _repeat(input: Tensor, *counts: Any) -> Tensor:
    counts = tuple(counts[0]) if isinstance(counts[0], Sequence) else counts
    x = input.reshape((1,) * (len(counts) - input.ndim) + input.shape)
    for dim, count in enumerate(counts):
        if count > 1 and x.shape[dim] == 1:
            x = x.expand(*x.shape[:dim], count, *x.shape[dim + 1 :])
        elif count > 1:
            x = torch.cat([x] * count, dim)
    return x.clone()


@matches("contiguous", aliases=True)
@matches("clone")
def _unchanged(tracer: Tracer, input: Tensor, memory_format: Any = None) -> View:
    return tracer.view(input)


matches(Tensor.detach, torch.detach, aliases=True)(lambda tracer, input: tracer.add(Detach.of(tracer, input)))


def _cast(name: str, tracer: Tracer, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Follow a cast. Masks and integers are held as floats, so one that keeps every value does nothing."""
    kwargs.pop("memory_format", None)
    result = getattr(tracer.blank((), input.dtype), name)(*args, **kwargs)
    if result.device != input.device:
        refuse("moving a tensor to another device")
    if result.dtype == torch.bool != input.dtype:
        with tracer:
            return input != 0
    if result.dtype in (torch.int64, torch.int32) and input.is_floating_point():
        return tracer.add(Detach.of(tracer, activation(trunc, tracer, input)))._replace(dtype=result.dtype)
    whole = result.dtype in (input.dtype, torch.int64, torch.int32) and not input.is_floating_point()
    if result.dtype != tracer.weights.dtype and not whole:
        refuse(f"a cast from {input.dtype} to {result.dtype}")
    return tracer.view(input)._replace(dtype=result.dtype if whole else None)


for _name in ("to", "type", "type_as", "float", "double", "long", "int", "bool", "cpu", "cuda"):
    matches(getattr(Tensor, _name), aliases=True)(partial(_cast, _name))
