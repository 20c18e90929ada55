"""How members are averaged, and how their variance is estimated: overall, within groups, or across a crossing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..classwise import squared_norm


@dataclass(frozen=True, eq=False)
class Partition:
    """A partition puts each member in one of ``size`` sets, which ``index`` numbers from 0, on the host.

    ``numbers`` is the same in Python, where the caller gave one. Compiled code can read that.
    """

    index: Tensor
    size: int
    numbers: tuple[int, ...] = ()

    def by_size(self) -> list[tuple[list[int], list[list[int]]]]:
        """List, for each size above 1, the numbers of the sets of that size and the members of each."""
        sets: list[list[int]] = [[] for _ in range(self.size)]
        for member, number in enumerate(self.numbers):
            sets[number].append(member)
        sizes = sorted({len(members) for members in sets} - {1})
        chosen = [[number for number, members in enumerate(sets) if len(members) == size] for size in sizes]
        return [(numbers, [sets[number] for number in numbers]) for numbers in chosen]

    def index_on(self, like: Tensor) -> Tensor:
        return self.index.to(like.device, non_blocking=True)

    def sum(self, values: Tensor) -> Tensor:
        """Sum ``(members, ...)`` within each set, giving ``(sets, ...)``."""
        return values.new_zeros(self.size, *values.shape[1:]).index_add_(0, self.index_on(values), values)

    def to_members(self, values: Tensor) -> Tensor:
        """Give each member the value of its set: ``(sets, ...)`` becomes ``(members, ...)``."""
        return values.index_select(0, self.index_on(values))

    def total(self, values: Tensor) -> Tensor:
        """Give each member the sum over its own set."""
        return self.to_members(self.sum(values))


def one_set(members: int) -> Partition:
    return Partition(torch.zeros(members, dtype=torch.int64, device="cpu"), 1)


def sums_without_each(values: Tensor, dim: int = 0) -> Tensor:
    """Sum all values but each one. Nothing is subtracted, so an outlier harms no sum that lacks it."""
    values = values.movedim(dim, 0)
    none = torch.zeros_like(values[:1])
    before = torch.cat([none, values[:-1].cumsum(0)])
    after = torch.cat([values[1:].flip(0).cumsum(0).flip(0), none])
    return (before + after).movedim(0, dim)


Factors = tuple[int, ...]
# Given some factors, a sum over the ordered pairs of members that share at least those.
PairSum = Callable[[Factors], Tensor]


@dataclass(frozen=True)
class Crossing:
    """Members stand in row-major order over factors with ``levels``. A ``source`` picks one part of the variance.

    Let D(T) be the mean of ½‖h − h'‖² over pairs of members that share exactly the factors T. Then D(∅) is the
    variance, and ``Var(E[h | T]) = D(∅) − D(T)``. These equal the estimates from the mean squares of a
    random-effects analysis of variance.
    """

    levels: tuple[int, ...]
    source: Factors = ()

    @property
    def factors(self) -> Factors:
        """The factors that vary."""
        return tuple(factor for factor, count in enumerate(self.levels) if count > 1)

    def sources(self) -> list[Factors]:
        """List the main effects and the interactions, each by its factors."""
        return list(_subsets(self.factors))[1:]

    def cells(self, shared: Factors) -> Partition:
        """Return the sets of members that share these factors."""
        shape = [count if factor in shared else 1 for factor, count in enumerate(self.levels)]
        index = torch.arange(prod(shape), device="cpu").view(shape).expand(self.levels)
        return Partition(index.flatten(), prod(shape))

    def exactly(self, shared: Factors, at_least: PairSum) -> Tensor:
        """Return the sum over pairs that share these factors and no other, by inclusion and exclusion."""
        others = tuple(factor for factor in self.factors if factor not in shared)
        parts = [(-1) ** len(more) * at_least(tuple(sorted(shared + more))) for more in _subsets(others)]
        return torch.stack(parts).sum(0)

    def variance(self, distances: PairSum, pairs: PairSum) -> Tensor:
        """Estimate the variance or its source. ``distances`` sums ½‖h − h'‖², and ``pairs`` counts."""
        parts = []
        for shared in _subsets(self.source):
            sign = -((-1) ** (len(self.source) - len(shared))) if self.source else 1
            parts.append(sign * self.exactly(shared, distances) / self.exactly(shared, pairs).clamp(min=1))
        return torch.stack(parts).sum(0)


def _subsets(factors: Factors) -> Iterator[Factors]:
    return (subset for size in range(len(factors) + 1) for subset in combinations(factors, size))


@dataclass(frozen=True)
class Moments:
    """The members' mean is ``origin + offset``, each ``(points, outputs)``.

    ``origin`` is one member's outputs. Subtracting it first is exact for nearby values, so a large common offset costs
    no digits. ``plug_in`` is the mean of ‖h − h̄‖², and ``variance`` its estimate for the population.
    """

    origin: Tensor
    offset: Tensor
    plug_in: Tensor
    variance: Tensor

    @property
    def mean(self) -> Tensor:
        return self.origin + self.offset


# Each member's squared distance from the mean of its own set, ``(members, points)``.
Deviations = Callable[[Partition], Tensor]


@dataclass(frozen=True, eq=False)
class Groups:
    """Members are independent, unless they have a ``partition`` into groups or a ``crossing``.

    ``mask`` is ``(members, points)``, and false where a member does not count.

    With ``leave_out``, each result gains a first axis: the value without each unit. So the formulas give their own
    jackknife, in one pass. A unit is a member, a group, or a level of the crossing's factor ``factor``.
    """

    members: int
    unbiased: bool
    partition: Partition | None = None
    crossing: Crossing | None = None
    mask: Tensor | None = None
    leave_out: bool = False
    factor: int = 0

    @property
    def plain(self) -> bool:
        """Whether every value comes from all the members."""
        return self.mask is None and not self.leave_out

    def at(self, points: slice | Tensor) -> Groups:
        return self if self.mask is None else replace(self, mask=self.mask[:, points])

    def visible(self, like: Tensor, ndim: int = 2) -> Tensor:
        """Return the mask as numbers of the type of ``like``, which broadcast over ``ndim`` axes."""
        visible = like.new_ones(self.members, 1) if self.mask is None else self.mask.to(like.dtype)
        return visible.view(*visible.shape, *[1] * (ndim - visible.ndim))

    def hide(self, values: Tensor) -> Tensor:
        """Set ``(members, points, ...)`` to 0 where a member does not count."""
        if self.mask is None:
            return values
        return values.where(self.mask.view(*self.mask.shape, *[1] * (values.ndim - self.mask.ndim)), 0)

    def sum(self, values: Tensor) -> Tensor:
        """Sum over the members."""
        values = self.hide(values)
        return sums_without_each(self.by_unit(values)) if self.leave_out else values.sum(0)

    def by_unit(self, values: Tensor) -> Tensor:
        """Sum over the members of each unit."""
        units = self.partition if self.crossing is None else self.crossing.cells((self.factor,))
        return values if units is None else units.sum(values)

    def count(self, like: Tensor, ndim: int = 2) -> Tensor:
        """Count the members behind each value."""
        return self.sum(self.visible(like, ndim))

    def mean(self, values: Tensor) -> Tensor:
        """Average over the members."""
        if self.plain:
            # The result is contiguous, and a CPU is several times faster where the values lie in the same order.
            return values.mT.mean(0).mT if values.ndim >= 3 and values.stride(-2) == 1 else values.mean(0)
        return self.sum(values) / self.count(values, values.ndim).clamp(min=1)

    def moments(self, outputs: Tensor) -> Moments:
        """Compute the mean and the variance of ``(members, points, outputs)``."""
        shifted = outputs - outputs[0]
        offset = self.mean(shifted)
        plug_in = self.mean(squared_norm(shifted)) - squared_norm(offset)

        def deviations(sets: Partition) -> Tensor:
            means = sets.sum(self.hide(shifted)) / sets.sum(self.visible(shifted, 3)).clamp(min=1)
            return squared_norm(sets.to_members(means).sub_(shifted))

        return Moments(outputs[0], offset, plug_in, self.variance(lambda: plug_in, deviations))

    def variance(self, plug_in: Callable[[], Tensor], deviations: Deviations) -> Tensor:
        """Estimate E‖h − h̄‖². ``plug_in`` gives the mean of ‖h − h̄‖² over the members."""
        if self.crossing is not None and self.unbiased:
            deviations_of = cache(lambda shared: deviations(self._cells(shared)))
            pairs = self._pairs(deviations_of(()))
            return self.crossing.variance(self._distances(deviations_of), pairs)
        if self.partition is not None:
            sum_of_squares = self.sum(deviations(self.partition))
            return sum_of_squares / self.degrees(sum_of_squares).clamp(min=1)
        values = plug_in()
        if self.plain:
            return values * (self.members / (self.members - self.unbiased))
        return values * self.count(values) / self.degrees(values).clamp(min=1)

    def plug_in(self, deviations: Deviations) -> Tensor:
        """Return the mean of ‖h − h̄‖² over the members, for outputs whose mean is too large to hold."""
        distances = self._distances(lambda shared: deviations(self._cells(shared)))(())
        return distances / self.count(distances).clamp(min=1).square()

    def degrees(self, like: Tensor) -> Tensor:
        """Return the divisor of the variance, which has no estimate where this is 0."""
        if self.crossing is not None and self.unbiased:
            return self.crossing.exactly((), self._pairs(like))
        if self.partition is None:
            return self.count(like) - int(self.unbiased)
        degrees = (self.partition.sum(self.visible(like)) - int(self.unbiased)).clamp(min=0)
        return sums_without_each(degrees) if self.leave_out else degrees.sum(0)

    def _cells(self, shared: Factors) -> Partition:
        return one_set(self.members) if self.crossing is None else self.crossing.cells(shared)

    def _distances(self, deviations_of: Callable[[Factors], Tensor]) -> PairSum:
        def to_the_others(shared: Factors) -> Tensor:
            cells = self._cells(shared)
            deviations = self.hide(deviations_of(shared))
            return (cells.total(self.visible(deviations)) * deviations + cells.total(deviations)) / 2

        return self._pair_sum(to_the_others)

    def _pairs(self, like: Tensor) -> PairSum:
        return self._pair_sum(lambda shared: self._cells(shared).total(self.visible(like)))

    def _pair_sum(self, of_each_member: PairSum) -> PairSum:
        """Build a sum over pairs from each member's sum over the members that share some factors with it."""
        rows = cache(lambda shared: self.hide(of_each_member(shared)))

        def pair_sum(shared: Factors) -> Tensor:
            total: Tensor = rows(shared).sum(0)
            if not self.leave_out:
                return total
            # A unit stands first or second in a pair. Pairs within it are then taken away twice.
            total = total - 2 * self.by_unit(rows(shared))
            if self.crossing is None:
                return total
            return total + self.by_unit(rows(tuple(sorted({*shared, self.factor}))))

        return pair_sum


def group_members(groups: Any, members: int, unbiased: bool) -> Groups:
    """Read the ``groups`` of a call: None, a ``Crossing``, or a name for each member."""
    if unbiased and members < 2:
        raise ValueError("unbiased=True needs at least 2 members, but there is 1; pass unbiased=False")
    if groups is None or isinstance(groups, Crossing):
        return Groups(members, bool(unbiased), crossing=groups)
    names = groups.tolist() if hasattr(groups, "tolist") else groups
    if not isinstance(names, list | tuple | range) or len(names) != members or isinstance(names[0], list):
        raise ValueError(f"groups must have one entry for each of {members} members, not {groups!r:.80}")
    numbers: dict[Any, int] = {}
    index = []
    for member, name in enumerate(names):
        if name != name:
            raise ValueError(f"every member needs a group, but that of member {member} is NaN")
        index.append(numbers.setdefault(name.item() if isinstance(name, Tensor) else name, len(numbers)))
    if unbiased and len(numbers) == members:
        raise ValueError(
            f"unbiased=True needs a group of at least 2 members, but each of the {members} members "
            "has a group of its own"
        )
    partition = Partition(torch.tensor(index, device="cpu"), len(numbers), tuple(index)) if len(numbers) > 1 else None
    return Groups(members, bool(unbiased), partition)
