"""The unbiased variance of crossed members, and its sources, from sums of squares.

Let D(T) be the mean of ½‖h − h'‖² over pairs of members that share exactly the factors T. Then D(∅) is the
variance, and ``Var(E[h | T]) = D(∅) − D(T)``. These equal the estimates from the mean squares of a
random-effects analysis of variance.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from math import prod

import torch

Factors = tuple[int, ...]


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

    def weighted_cells(self) -> list[tuple[float, list[int]]]:
        """Sets of members whose sums of squares, so weighted, sum to the estimate."""
        members, weights = prod(self.levels), defaultdict[Factors, float](float)
        for shared in _subsets(self.source):
            sign = -((-1) ** (len(self.source) - len(shared))) if self.source else 1
            others = tuple(factor for factor in self.factors if factor not in shared)
            pairs = members * prod(self.levels[factor] - 1 for factor in others)
            # Pairs that share exactly these factors, from pairs that share at least some: inclusion and exclusion.
            for more in _subsets(others):
                weights[tuple(sorted(shared + more))] += sign * (-1) ** len(more) / pairs
        cells = [(weight, cell) for fixed, weight in weights.items() for cell in self._cells(fixed)]
        return [(weight * len(cell), cell) for weight, cell in cells if len(cell) > 1]

    def without_each_level(self, factor: int) -> Iterator[tuple[list[int], Crossing]]:
        """The members that are left, and how they are crossed."""
        fewer = replace(self, levels=tuple(count - (at == factor) for at, count in enumerate(self.levels)))
        for cell in self._cells((factor,)):
            yield sorted(set(range(prod(self.levels))) - set(cell)), fewer

    def _cells(self, fixed: Factors) -> list[list[int]]:
        grid = torch.arange(prod(self.levels), device="cpu").view(self.levels).movedim(fixed, tuple(range(len(fixed))))
        return grid.reshape(prod(self.levels[factor] for factor in fixed), -1).tolist()


def _subsets(factors: Factors) -> Iterator[Factors]:
    return (subset for size in range(len(factors) + 1) for subset in combinations(factors, size))
