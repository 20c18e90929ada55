"""The unbiased variance of crossed members, and its sources, from distances between pairs of members.

Let D(T) be the mean of ½‖h − h'‖² over pairs of members that share exactly the factors T. Then D(∅) is the
variance, and ``Var(E[h | T]) = D(∅) − D(T)``. These equal the estimates from the mean squares of a
random-effects analysis of variance.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations
from math import prod

import torch
from torch import Tensor

from .partition import Partition

Factors = tuple[int, ...]
# Given some factors, a sum over the ordered pairs of members that share at least those.
PairSum = Callable[[Factors], Tensor]


@dataclass(frozen=True)
class Crossing:
    """Members in row-major order over factors with ``levels``. With ``source``, only that part of the variance."""

    levels: tuple[int, ...]
    source: Factors = ()

    @property
    def factors(self) -> Factors:
        """Those that vary."""
        return tuple(factor for factor, count in enumerate(self.levels) if count > 1)

    def sources(self) -> list[Factors]:
        return list(_subsets(self.factors))[1:]

    def cells(self, shared: Factors) -> Partition:
        """The sets of members that share these factors."""
        shape = [count if factor in shared else 1 for factor, count in enumerate(self.levels)]
        index = torch.arange(prod(shape), device="cpu").view(shape).expand(self.levels)
        return Partition(index.flatten(), prod(shape))

    def exactly(self, shared: Factors, at_least: PairSum) -> Tensor:
        """The sum over pairs that share these factors and no other, by inclusion and exclusion."""
        others = tuple(factor for factor in self.factors if factor not in shared)
        parts = [(-1) ** len(more) * at_least(tuple(sorted(shared + more))) for more in _subsets(others)]
        return torch.stack(parts).sum(0)

    def variance(self, distances: PairSum, pairs: PairSum) -> Tensor:
        """``distances`` sums ½‖h − h'‖², and ``pairs`` counts."""
        parts = []
        for shared in _subsets(self.source):
            sign = -((-1) ** (len(self.source) - len(shared))) if self.source else 1
            parts.append(sign * self.exactly(shared, distances) / self.exactly(shared, pairs).clamp(min=1))
        return torch.stack(parts).sum(0)


def _subsets(factors: Factors) -> Iterator[Factors]:
    return (subset for size in range(len(factors) + 1) for subset in combinations(factors, size))
