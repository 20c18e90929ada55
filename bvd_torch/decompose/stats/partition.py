"""Members split into sets, and sums over those sets."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Partition:
    """``index``, on the host, gives each member's set, from 0 to ``size - 1``.

    ``numbers`` is the same in Python, where the caller gave one. Compiled code can read that.
    """

    index: Tensor
    size: int
    numbers: tuple[int, ...] = ()

    def by_size(self) -> list[tuple[list[int], list[list[int]]]]:
        """For each size above 1, list the numbers of the sets of that size, and the members of each."""
        sets: list[list[int]] = [[] for _ in range(self.size)]
        for member, number in enumerate(self.numbers):
            sets[number].append(member)
        sizes = sorted({len(members) for members in sets} - {1})
        chosen = [[number for number, members in enumerate(sets) if len(members) == size] for size in sizes]
        return [(numbers, [sets[number] for number in numbers]) for numbers in chosen]

    def index_on(self, like: Tensor) -> Tensor:
        return self.index.to(like.device, non_blocking=True)

    def sum(self, values: Tensor) -> Tensor:
        """``(members, ...)`` to ``(sets, ...)``."""
        return values.new_zeros(self.size, *values.shape[1:]).index_add_(0, self.index_on(values), values)

    def to_members(self, values: Tensor) -> Tensor:
        """``(sets, ...)`` to ``(members, ...)``."""
        return values.index_select(0, self.index_on(values))

    def total(self, values: Tensor) -> Tensor:
        """For each member, the sum over its own set."""
        return self.to_members(self.sum(values))


def one_set(members: int) -> Partition:
    return Partition(torch.zeros(members, dtype=torch.int64, device="cpu"), 1)


def sums_without_each(values: Tensor, dim: int = 0) -> Tensor:
    """By adding and never subtracting, so that an outlier or an infinity harms no sum that lacks it."""
    values = values.movedim(dim, 0)
    none = torch.zeros_like(values[:1])
    before = torch.cat([none, values[:-1].cumsum(0)])
    after = torch.cat([values[1:].flip(0).cumsum(0).flip(0), none])
    return (before + after).movedim(0, dim)
