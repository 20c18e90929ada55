"""Plans: which rows, and which noisy labels, each member gets.

Everything about member i follows from ``(seed, i)``, so more members extend a run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from ._utils import seeds
from ._utils.arguments import check_choice, check_int
from .data import Data

FACTORS = ("sample", "seed", "label noise")


@dataclass(frozen=True, eq=False)
class TrainingSets:
    """What a learner is given for each member of a range.

    ``rows`` is ``(members, size)``, ``labels`` ``(members, size)`` or ``(members, size, outputs)`` and
    ``groups`` ``(members,)``. ``seeds`` are for the learner's initial state and its order of rows, and
    crossed members share them; ``private_seeds``, for dropout, are never shared. ``levels`` is a crossed plan's.
    """

    rows: Tensor
    labels: Tensor
    seeds: tuple[int, ...]
    private_seeds: tuple[int, ...]
    groups: Tensor | None = None
    levels: tuple[int, ...] = ()


@runtime_checkable
class Plan(Protocol):
    @property
    def members(self) -> int: ...

    def _draw(self, data: Data, seed: int, members: range) -> TrainingSets: ...


@dataclass(frozen=True)
class Subsample:
    """Each member gets ``size`` rows drawn without replacement: Kohavi and Wolpert's protocol.

    ``label_noise`` is the chance that a training label becomes one of the other classes. It is drawn
    for each member, or with ``noise_per="pool"`` once for all. The other plans take both too.
    """

    members: int
    size: int
    _: KW_ONLY
    label_noise: float = 0.0
    noise_per: str = "member"

    def __post_init__(self) -> None:
        _check(self, "members", "size")

    def _draw(self, data: Data, seed: int, members: range) -> TrainingSets:
        pool = len(data.y)
        if self.size > pool:
            raise ValueError(f"size must not exceed the pool of {pool} rows, but is {self.size}")

        # A prefix of a permutation, so that a member's sets are nested across a sweep over size.
        def rows(member: int) -> np.ndarray:
            return seeds.stream(seed, "rows", member).permutation(pool)[: self.size].copy()

        return _gather(self, data, seed, members, rows)


@dataclass(frozen=True)
class Disjoint:
    """The pool is cut into parts of ``size`` rows that share none, as often as ``members`` needs.

    The members of one cut form a group. They are independent draws from the population, so this plan
    estimates the variance over fresh data.
    """

    members: int
    size: int
    _: KW_ONLY
    label_noise: float = 0.0
    noise_per: str = "member"

    def __post_init__(self) -> None:
        _check(self, "members", "size")

    def _draw(self, data: Data, seed: int, members: range) -> TrainingSets:
        pool = len(data.y)
        parts = pool // self.size
        if parts < 2:
            raise ValueError(
                f"Disjoint needs at least 2 parts, so size must not exceed half the pool of {pool} rows, "
                f"but is {self.size}"
            )

        def rows(member: int) -> np.ndarray:
            group, part = divmod(member, parts)
            cut = seeds.stream(seed, "cut", group).permutation(pool)
            return cut[part * self.size : (part + 1) * self.size].copy()

        return _gather(self, data, seed, members, rows, groups=torch.tensor(members) // parts)


@dataclass(frozen=True)
class Bootstrap:
    """Each member gets ``size`` rows drawn with replacement; by default as many as the pool has."""

    members: int
    size: int | None = None
    _: KW_ONLY
    label_noise: float = 0.0
    noise_per: str = "member"

    def __post_init__(self) -> None:
        _check(self, "members", *(() if self.size is None else ("size",)))

    def _draw(self, data: Data, seed: int, members: range) -> TrainingSets:
        pool = len(data.y)

        def rows(member: int) -> np.ndarray:
            return seeds.stream(seed, "rows", member).integers(pool, size=self.size or pool)

        return _gather(self, data, seed, members, rows)


@dataclass(frozen=True)
class Fixed:
    """Each member gets the whole pool, so only its seed (and its label noise) varies."""

    members: int
    _: KW_ONLY
    label_noise: float = 0.0
    noise_per: str = "member"

    def __post_init__(self) -> None:
        _check(self, "members")

    def _draw(self, data: Data, seed: int, members: range) -> TrainingSets:
        return _gather(self, data, seed, members, lambda _: np.arange(len(data.y)))


@dataclass(frozen=True)
class Crossed:
    """A member for every combination of a sample of ``size`` rows, a seed and a draw of label noise.

    ``Run.variance_sources`` then tells their shares of the variance apart. A factor with one level is held
    fixed. Members are in row-major order: sample, seed, noise draw.
    """

    size: int
    _: KW_ONLY
    samples: int
    seeds: int
    noise_draws: int = 1
    label_noise: float = 0.0

    def __post_init__(self) -> None:
        _check(self, "size", "samples", "seeds", "noise_draws")
        if self.members < 2:
            raise ValueError("Crossed needs a factor with at least 2 levels, but samples, seeds and noise_draws are 1")
        if self.noise_draws > 1 and not self.label_noise:
            raise ValueError(f"noise_draws={self.noise_draws} needs label_noise above 0, or the draws are all alike")

    @property
    def members(self) -> int:
        return self.samples * self.seeds * self.noise_draws

    def _draw(self, data: Data, seed: int, members: range) -> TrainingSets:
        levels = self.samples, self.seeds, self.noise_draws
        sample, start, draw = (index.tolist() for index in np.unravel_index(members, levels))
        rows = Subsample(self.samples, self.size)._draw(data, seed, range(self.samples)).rows[sample]
        labels = _labels(data, rows, self.label_noise, seed, draw)
        return TrainingSets(rows, labels, _seeds(seed, start), _seeds(seed, members), levels=levels)


def rows_each(plan: Plan, data: Data) -> int:
    """The size of a member's training set."""
    return getattr(plan, "size", None) or len(data.y)


_AnyPlan = Subsample | Disjoint | Bootstrap | Fixed


def _check(plan: _AnyPlan | Crossed, *counts: str) -> None:
    for name in counts:
        object.__setattr__(plan, name, check_int(getattr(plan, name), name))
    if not isinstance(plan.label_noise, Real) or not 0 <= float(plan.label_noise) <= 1:
        raise ValueError(f"label_noise must be a chance from 0 to 1, not {plan.label_noise!r}")
    object.__setattr__(plan, "label_noise", float(plan.label_noise))
    if not isinstance(plan, Crossed):
        check_choice(plan.noise_per, "noise_per", ("member", "pool"))


def _gather(
    plan: _AnyPlan,
    data: Data,
    seed: int,
    members: range,
    rows_of: Callable[[int], np.ndarray],
    groups: Tensor | None = None,
) -> TrainingSets:
    rows = torch.from_numpy(np.stack([rows_of(member) for member in members]))
    draws = members if plan.noise_per == "member" else ["pool"] * len(members)
    own = _seeds(seed, members)
    return TrainingSets(rows, _labels(data, rows, plan.label_noise, seed, draws), own, own, groups)


def _seeds(seed: int, numbers: Iterable[int]) -> tuple[int, ...]:
    return tuple(seeds.derive(seed, "member", number) for number in numbers)


def _labels(data: Data, rows: Tensor, noise: float, seed: int, draws: Sequence[int | str]) -> Tensor:
    """The labels of ``rows``; ``draws`` names each member's draw of the noise."""
    labels = data.y[rows]
    if not noise:
        return labels
    if data.task != "classification":
        raise ValueError(f"label_noise={noise} changes classes, but the task is regression")
    # A class that only the points have must not reach a member through its noise.
    present, positions = np.unique(data.y.numpy(), return_inverse=True)
    if len(present) < 2:
        raise ValueError(f"label_noise={noise} needs at least 2 classes in the pool, which has 1")
    for place, draw in enumerate(draws):
        stream = seeds.stream(seed, "noise", draw)
        # Drawn by pool row, so that a bootstrap's copies of a row agree.
        wrong = stream.random(len(positions)) < noise
        shifted = positions + wrong * stream.integers(1, len(present), len(positions))
        labels[place] = torch.from_numpy(present[shifted[rows[place].numpy()] % len(present)])
    return labels
