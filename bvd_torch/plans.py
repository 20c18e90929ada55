"""Plans: which rows, and which noisy labels, each member gets.

Everything about member i follows from ``(seed, i)``, so more members extend a run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from ._utils import seeds
from ._utils.arguments import check_choice, check_int, check_positive
from .data import Data
from .data.label_noise import noisy_labels
from .data.sampling import Sampler, read_indices
from .decompose.prepared import FRESH, GIVEN_POOL

FACTORS = ("sample", "seed", "label noise")


@dataclass(frozen=True, eq=False)
class TrainingSets:
    """What a learner is given for each member of a range.

    ``rows`` is ``(members, size)``, ``labels`` ``(members, size)`` or ``(members, size, outputs)`` and
    ``groups`` ``(members,)``. ``seeds`` are for the learner's initial state and its order of rows, and
    crossed members share them; ``private_seeds``, for dropout, are never shared. ``levels`` is a crossed plan's.
    ``numbers`` are the members' own in their plan, for messages.
    """

    rows: Tensor
    labels: Tensor
    seeds: tuple[int, ...]
    private_seeds: tuple[int, ...]
    groups: Tensor | None = None
    levels: tuple[int, ...] = ()
    numbers: tuple[int, ...] = ()


@runtime_checkable
class Plan(Protocol):
    @property
    def members(self) -> int: ...

    def _draw(self, data: Data, seed: int, members: range) -> TrainingSets: ...


@dataclass(frozen=True)
class Subsample:
    """Each member gets ``size`` rows drawn without replacement: Kohavi and Wolpert's protocol.

    Members share rows, so the terms are those given this pool: the variance is lower than over fresh training sets,
    and the bias higher. Where the data has clusters, members draw whole clusters; the last is cut short if it
    overshoots ``size``.

    Args:
        label_noise: the probability that a training label becomes one of the other classes or, in regression,
            the standard deviation of Gaussian noise that is added to it.
        noise_per: ``"member"`` draws that noise for each member, and ``"pool"`` once for all.
        stratify: give each member the pool's class proportions, before any label noise.
    """

    members: int
    size: int
    _: KW_ONLY
    label_noise: float = 0.0
    noise_per: str = "member"
    stratify: bool = False

    def __post_init__(self) -> None:
        _check(self, "members", "size")

    def _draw(self, data: Data, seed: int, members: range) -> TrainingSets:
        pool = len(data.y)
        if self.size > pool:
            raise ValueError(f"size must not exceed the pool of {pool} rows, but is {self.size}")
        if self.stratify or data.clusters is not None:
            return _gather(self, data, seed, members, _sampled(data, self.size, self.stratify, seed, replace=False))

        # A prefix of a permutation, so that a member's sets are nested across a sweep over size.
        def rows(member: int) -> np.ndarray:
            return seeds.stream(seed, "rows", member).permutation(pool)[: self.size].copy()

        return _gather(self, data, seed, members, rows)


@dataclass(frozen=True)
class Disjoint:
    """The pool is cut into parts of ``size`` rows that share none, as often as ``members`` needs. The default plan.

    The members of one cut form a group. They are independent draws from the population, so this plan estimates the
    variance over fresh training sets.

    By default a part is half the pool, or a little less where that keeps clusters apart. For ``Data.out_of_bag`` it
    is a third, so that two members of each cut have not trained on a row. The options are those of ``Subsample``.
    """

    members: int
    size: int | None = None
    _: KW_ONLY
    label_noise: float = 0.0
    noise_per: str = "member"
    stratify: bool = False

    def __post_init__(self) -> None:
        _check(self, "members", *(() if self.size is None else ("size",)))

    def _cut(self, data: Data) -> tuple[int, int, Sampler | None]:
        """Return the size of a part, the parts to a cut, and the sampler where strata or clusters need one."""
        pool = len(data.y)
        needed = 3 if data._out_of_bag else 2
        sampler = Sampler(data, self.stratify) if self.stratify or data.clusters is not None else None
        largest = pool // needed if sampler is None else sampler.largest_size(needed)
        size = self.size or max(1, largest)
        parts = pool // size if sampler is None else sampler.count_parts(size)
        if parts >= needed:
            return size, parts, sampler
        share = "a third of" if data._out_of_bag else "half"
        unit = "row" if data.clusters is None else "cluster"
        why = ", so that 2 members of each cut have not trained on a point" if data._out_of_bag else ""
        rule = f"Disjoint needs at least {needed} parts that share no {unit}{why}"
        if not largest:
            raise ValueError(f"{rule}, but the pool of {pool} rows has too few {unit}s")
        if size > pool // needed:
            rule += f". So size must not exceed {share} the pool of {pool} rows, but is {size}"
        else:
            rule += f", but the pool of {pool} rows cannot always be cut into {needed} of size={size}"
        raise ValueError(f"{rule}; use a size of at most {largest}, or Subsample for the terms {GIVEN_POOL}")

    def _draw(self, data: Data, seed: int, members: range) -> TrainingSets:
        size, parts, sampler = self._cut(data)

        def rows(member: int) -> np.ndarray:
            group, part = divmod(member, parts)
            stream = seeds.stream(seed, "cut", group)
            if sampler is not None:
                return sampler.draw(sampler.counts(size, parts)[: part + 1], stream)
            return stream.permutation(len(data.y))[part * size : (part + 1) * size].copy()

        return _gather(self, data, seed, members, rows, groups=torch.tensor(members, device="cpu") // parts)


@dataclass(frozen=True)
class Bootstrap:
    """Each member gets ``size`` rows drawn with replacement; by default as many as the pool has."""

    members: int
    size: int | None = None
    _: KW_ONLY
    label_noise: float = 0.0
    noise_per: str = "member"
    stratify: bool = False

    def __post_init__(self) -> None:
        _check(self, "members", *(() if self.size is None else ("size",)))

    def _draw(self, data: Data, seed: int, members: range) -> TrainingSets:
        pool = len(data.y)
        size = self.size or pool
        if self.stratify or data.clusters is not None:
            return _gather(self, data, seed, members, _sampled(data, size, self.stratify, seed, replace=True))

        def rows(member: int) -> np.ndarray:
            return seeds.stream(seed, "rows", member).integers(pool, size=size)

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


@dataclass(frozen=True, eq=False)
class Indices:
    """Member i gets the pool's rows ``rows[i]``, from an array of row numbers ``(members, size)``.

    Error bars take the members for independent draws, as under ``Subsample``.
    """

    rows: Any
    _: KW_ONLY
    label_noise: float = 0.0
    noise_per: str = "member"

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", read_indices(self.rows))
        _check(self)

    @property
    def members(self) -> int:
        return len(self.rows)

    @property
    def size(self) -> int:
        return int(self.rows.shape[1])

    def _draw(self, data: Data, seed: int, members: range) -> TrainingSets:
        pool = len(data.y)
        outside = (self.rows < 0) | (self.rows >= pool)
        if outside.any():
            member, place = outside.nonzero()[0].tolist()
            raise ValueError(
                f"rows must lie in the pool, from 0 to {pool - 1}, but member {member} has the row "
                f"{int(self.rows[member, place])}"
            )
        return _gather(self, data, seed, members, lambda member: self.rows[member].numpy())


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
    stratify: bool = False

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
        samples = Subsample(self.samples, self.size, stratify=self.stratify)
        rows = samples._draw(data, seed, range(self.samples)).rows[sample]
        labels = noisy_labels(data, rows, self.label_noise, seed, draw)
        # By a member's levels and not its number, which changes when a factor gains levels.
        private = tuple(seeds.derive(seed, "crossed", *own) for own in zip(sample, start, draw, strict=True))
        return TrainingSets(rows, labels, _seeds(seed, start), private, levels=levels, numbers=tuple(members))


def rows_each(plan: Plan, data: Data) -> int:
    """Return the size of a member's training set."""
    if isinstance(plan, Disjoint) and plan.size is None:
        return plan._cut(data)[0]
    return getattr(plan, "size", None) or len(data.y)


def scope_of(plan_type: str | None, rows: Tensor | None) -> str | None:
    """Say what the terms of a run are taken over, from the name of its plan and its members' ``rows``.

    Members that share rows give the terms given this pool. The result is None where the plan is not known.
    """
    if plan_type == "Disjoint":
        return FRESH
    if plan_type == "Indices" and rows is not None and len(rows.unique()) == rows.numel():
        return FRESH
    return GIVEN_POOL if plan_type in ("Subsample", "Bootstrap", "Fixed", "Indices", "Crossed") else None


def plan_identity(plan: Plan) -> dict[str, Any]:
    """List what a member's draw depends on. ``stratify`` counts only where it is set, as stored sweeps predate it."""
    unset = () if getattr(plan, "stratify", False) else ("stratify",)
    return {name: value for name, value in vars(plan).items() if name not in ("members", *unset)}


def plan_settings(plan: Plan) -> dict[str, Any]:
    """Describe a plan for people to read, as JSON values."""
    settings = {"type": type(plan).__name__, **vars(plan)}
    if isinstance(plan, Indices):
        del settings["rows"]
        settings |= {"members": plan.members, "size": plan.size}
    if not settings.get("stratify"):
        settings.pop("stratify", None)
    return settings


_AnyPlan = Subsample | Disjoint | Bootstrap | Fixed | Indices


def _check(plan: _AnyPlan | Crossed, *counts: str) -> None:
    for name in counts:
        object.__setattr__(plan, name, check_int(getattr(plan, name), name))
    object.__setattr__(plan, "label_noise", check_positive(plan.label_noise, "label_noise", or_zero=True))
    if not isinstance(stratify := getattr(plan, "stratify", False), bool):
        raise ValueError(f"stratify must be True or False, as the strata are the classes, not {stratify!r:.60}")
    if not isinstance(plan, Crossed):
        check_choice(plan.noise_per, "noise_per", ("member", "pool"))


def _sampled(data: Data, size: int, stratify: bool, seed: int, *, replace: bool) -> Callable[[int], np.ndarray]:
    """Build a function from a member to its rows, drawn by class or by cluster."""
    sampler = Sampler(data, stratify)
    counts = sampler.counts(size)
    return lambda member: sampler.draw(counts, seeds.stream(seed, "rows", member), replace=replace)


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
    labels = noisy_labels(data, rows, plan.label_noise, seed, draws)
    return TrainingSets(rows, labels, own, own, groups, numbers=tuple(members))


def _seeds(seed: int, numbers: Iterable[int]) -> tuple[int, ...]:
    return tuple(seeds.derive(seed, "member", number) for number in numbers)


DEFAULT_PLAN = Disjoint(20)
