"""What a module computes for one row of a batch: a list of operations on views of storages.

The rows of a batch are never an axis of a view. On a CPU they lie side by side in the vector lanes, so that every
element of a view stands for one value of each row, and any transpose or slice of a row is free.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch

if TYPE_CHECKING:
    from .cpu.program import Plan

Shape = tuple[int, ...]


class Storage(NamedTuple):
    """A computed tensor has a number. A weight has a name: it is a parameter, a buffer or a constant."""

    name: int | str
    size: int
    elements: int  # the size without padding

    @property
    def is_weight(self) -> bool:
        return isinstance(self.name, str)


class View(NamedTuple):
    """One row's part of a tensor, with strides as in torch. A dimension of length 1 has the stride 0.

    torch's tensor has the batch in dimension ``axis``, which is that many times as long as it is here. After a reshape
    the batch may share that dimension, and ``inner`` of its elements then lie between one row and the next.
    """

    storage: Storage
    shape: Shape
    strides: Shape
    offset: int = 0
    axis: int | None = None  # None for a tensor that is the same for all rows
    inner: int = 1
    dtype: torch.dtype | None = None  # of integers and masks, which are held as floats

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def repeats(self) -> bool:
        """Whether it shows an element several times, as ``expand`` makes it do."""
        return any(size > 1 and not stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def is_whole(self) -> bool:
        """Whether it shows each element of its storage once."""
        return self.numel == self.storage.elements and not self.repeats

    @property
    def is_contiguous(self) -> bool:
        """Whether it is its whole storage, in order."""
        pairs = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return self.numel == self.storage.elements and all(size == 1 or own == wanted for size, own, wanted in pairs)

    @property
    def order(self) -> Shape:
        """The dimensions, from the outermost in memory to the innermost."""
        return tuple(sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim]))

    def lies_like(self, other: View) -> bool:
        """Tell whether both are whole, and have each element in the same place of storages of one size."""
        return self[1:4] == other[1:4] and self.storage[1:] == other.storage[1:] and self.is_whole

    def permute(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(values[dim] for dim in order) for values in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides, axis=None if self.axis is None else order.index(self.axis))

    def movedim(self, source: int, destination: int) -> View:
        order = list(range(len(self.shape)))
        order.insert(destination % len(self.shape), order.pop(source))
        return self.permute(order)

    def narrow(self, dim: int, start: int, length: int) -> View:
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        strides = (*self.strides[:dim], self.strides[dim] * (length > 1), *self.strides[dim + 1 :])
        return self._replace(shape=shape, strides=strides, offset=self.offset + start * self.strides[dim])

    def expand(self, shape: Sequence[int]) -> View:
        """Broadcast to a shape, which may have more dimensions in front."""
        new = len(shape) - len(self.shape)
        strides = [0] * new
        for size, stride, wanted in zip(self.shape, self.strides, shape[new:], strict=True):
            if size not in (1, wanted):
                raise ValueError(f"a view of shape {self.shape} cannot be broadcast to {tuple(shape)}")
            strides.append(stride if size > 1 else 0)
        axis = None if self.axis is None else self.axis + new
        return self._replace(shape=tuple(shape), strides=tuple(strides), axis=axis)

    def without_repeats(self, keep: int | None = None) -> View:
        """Cut each dimension that repeats one element, but for ``keep``, to length 1."""
        sizes = enumerate(zip(self.shape, self.strides, strict=True))
        return self._replace(shape=tuple(size if stride or dim == keep else 1 for dim, (size, stride) in sizes))


def contiguous_strides(shape: Sequence[int]) -> Shape:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


def new_view(name: int | str, shape: Sequence[int], order: Sequence[int] | None = None, *, padded: bool = True) -> View:
    """Make a view of a new storage. With an ``order`` in memory, it is ``padded`` so as not to collide in the cache."""
    strides = [0] * len(shape)
    size = 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = size if shape[dim] > 1 else 0
        innermost = size == 1
        size *= shape[dim]
        size += padded and order is not None and innermost and size % 8 == 0 and size < prod(shape)
    return View(Storage(name, size, prod(shape)), tuple(shape), tuple(strides))


@dataclass(frozen=True)
class Op:
    """An operation that fills ``out``. Its other fields that are views, or tuples of views, are what it reads.

    ``forward`` and ``backward`` run once, and add instructions to a plan.
    """

    out: View
    passes_gradient: ClassVar[bool] = True

    @property
    def inputs(self) -> Iterator[View]:
        for name, field in vars(self).items():
            if name != "out" and isinstance(field, tuple):
                yield from (view for view in (field, *field) if isinstance(view, View))

    @property
    def mixes_rows(self) -> bool:
        """Whether a row's result depends on the other rows of its batch."""
        return False

    @property
    def products(self) -> int:
        """The multiplications of matrix products in the forward pass of one row."""
        return 0

    def laid_out(self, lanes: int) -> dict[View, Shape]:
        """Return the strides that the operation would like its weights to have."""
        return {}

    def forward(self, plan: Plan) -> None:
        raise NotImplementedError

    def backward(self, plan: Plan) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Graph:
    """The operations in the order in which they run, and the loss or the prediction that they lead to."""

    ops: tuple[Op, ...]
    result: View

    def readers(self) -> defaultdict[Storage, list[Op | None]]:
        """List the operations that read each storage, once for each time. None stands for the caller."""
        found: defaultdict[Storage, list[Op | None]] = defaultdict(list, {self.result.storage: [None]})
        for op in self.ops:
            for view in op.inputs:
                found[view.storage].append(op)
        return found
