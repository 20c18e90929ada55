"""Plans: which rows, and which noisy labels, each member gets.

Everything about member i follows from ``(seed, i)``, so more members extend a run.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._utils import seeds
from ._utils.arguments import check_choice, check_int, check_positive
from .data import Data
from .data.sampling import Sampler, noisy_labels, read_indices
from .decompose.prepared import FRESH, GIVEN_POOL

FACTORS = ("sample", "seed", "label noise")
# The fields of any plan that count something.
_COUNTS = ("members", "size", "samples", "seeds", "noise_draws")


@dataclass(frozen=True, eq=False)
class TrainingSets:
    """The training sets that a learner is given, for some of a plan's members.

    Attributes:
        rows, labels: ``(members, size)``, and for values ``(members, size, outputs)``.
        seeds: for each member's initial state and its order of rows. Crossed members share them.
        private_seeds: for dropout. No two members share one.
        groups: ``(members,)``, where the plan has groups.
        levels: the number of levels of each factor of a crossed plan.
        numbers: the members' numbers in their plan, for messages.
    """

    rows: Tensor
    labels: Tensor
    seeds: tuple[int, ...]
    private_seeds: tuple[int, ...]
    groups: Tensor | None = None
    levels: tuple[int, ...] = ()
    numbers: tuple[int, ...] = ()

    def split(self, members: int) -> Iterator[TrainingSets]:
        """Yield the sets in blocks of so many members, and of at least one."""
        step = max(1, members)
        for start in range(0, len(self.rows), step):
            at = slice(start, start + step)
            yield TrainingSets(
                self.rows[at], self.labels[at], self.seeds[at], self.private_seeds[at], numbers=self.numbers[at]
            )


class Plan:
    """A plan says which rows and labels each member gets. Each is a frozen dataclass that inherits this class."""

    members: int
    label_noise: float
    # These hold for a plan that has no such option.
    noise_per: str = "member"
    stratify: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            if field.name in _COUNTS and (value := getattr(self, field.name)) is not field.default:
                object.__setattr__(self, field.name, check_int(value, field.name))
        object.__setattr__(self, "label_noise", check_positive(self.label_noise, "label_noise", or_zero=True))
        if not isinstance(self.stratify, bool):
            raise ValueError(f"stratify must be True or False (the strata are the classes), not {self.stratify!r:.60}")
        check_choice(self.noise_per, "noise_per", ("member", "pool"))

    def _draw(self, data: Data, seed: int, members: range) -> TrainingSets:
        """Draw the training sets of these members."""
        raise NotImplementedError

    def _label(
        self, data: Data, seed: int, members: range, drawn: list[np.ndarray], groups: Tensor | None = None
    ) -> TrainingSets:
        """Complete the rows that each member has ``drawn`` with their noisy labels and the member's seeds."""
        rows = torch.from_numpy(np.stack(drawn))
        draws = members if self.noise_per == "member" else ["pool"] * len(members)
        labels = noisy_labels(data, rows, self.label_noise, seed, draws)
        member_seeds = _member_seeds(seed, members)
        return TrainingSets(rows, labels, member_seeds, member_seeds, groups, numbers=tuple(members))

    def _shared_labels(self, data: Data, seed: int) -> Tensor:
        """Return the labels of the whole pool, with the label noise if all members get the same."""
        single_draw = isinstance(self, Crossed) and self.noise_draws == 1
        noise = self.label_noise if single_draw or self.noise_per == "pool" else 0.0
        rows = torch.arange(len(data.y), device="cpu")[None]
        return noisy_labels(data, rows, noise, seed, [0 if single_draw else "pool"])[0]


@dataclass(frozen=True)
class Subsample(Plan):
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

    def _draw(self, data: Data, seed: int, members: range) -> TrainingSets:
        if self.size > len(data.y):
            raise ValueError(f"size must not exceed the pool of {len(data.y)} rows, but is {self.size}")
        return self._label(data, seed, members, _sample(data, self.size, self.stratify, seed, members, replace=False))


@dataclass(frozen=True)
class Disjoint(Plan):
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
        why = ", so that each row is new to at least 2 members of a cut" if data._out_of_bag else ""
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
        drawn = []
        for member in members:
            group, part = divmod(member, parts)
            stream = seeds.stream(seed, "cut", group)
            if sampler is None:
                drawn.append(stream.permutation(len(data.y))[part * size : (part + 1) * size].copy())
            else:
                drawn.append(sampler.draw(sampler.counts(size, parts)[: part + 1], stream))
        return self._label(data, seed, members, drawn, groups=torch.tensor(members, device="cpu") // parts)


@dataclass(frozen=True)
class Bootstrap(Plan):
    """Each member gets ``size`` rows drawn with replacement; by default as many as the pool has."""

    members: int
    size: int | None = None
    _: KW_ONLY
    label_noise: float = 0.0
    noise_per: str = "member"
    stratify: bool = False

    def _draw(self, data: Data, seed: int, members: range) -> TrainingSets:
        size = self.size or len(data.y)
        return self._label(data, seed, members, _sample(data, size, self.stratify, seed, members, replace=True))


@dataclass(frozen=True)
class Fixed(Plan):
    """Each member gets the whole pool, so only its seed (and its label noise) varies."""

    members: int
    _: KW_ONLY
    label_noise: float = 0.0
    noise_per: str = "member"

    def _draw(self, data: Data, seed: int, members: range) -> TrainingSets:
        return self._label(data, seed, members, [np.arange(len(data.y))] * len(members))


@dataclass(frozen=True, eq=False)
class Indices(Plan):
    """Member i gets the pool's rows ``rows[i]``, from an array of row numbers ``(members, size)``.

    Error bars take the members for independent draws, as under ``Subsample``.
    """

    rows: Any
    _: KW_ONLY
    label_noise: float = 0.0
    noise_per: str = "member"

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", read_indices(self.rows))
        super().__post_init__()

    @property
    def members(self) -> int:  # type: ignore[override]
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
        return self._label(data, seed, members, [self.rows[member].numpy() for member in members])


@dataclass(frozen=True)
class Crossed(Plan):
    """There is a member for every combination of a sample of ``size`` rows, a seed and a draw of label noise.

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
        super().__post_init__()
        if self.members < 2:
            raise ValueError("Crossed needs a factor with at least 2 levels, but samples, seeds and noise_draws are 1")
        if self.noise_draws > 1 and not self.label_noise:
            raise ValueError(f"noise_draws={self.noise_draws} needs label_noise above 0, or the draws are all alike")

    @property
    def members(self) -> int:  # type: ignore[override]
        return self.samples * self.seeds * self.noise_draws

    def _draw(self, data: Data, seed: int, members: range) -> TrainingSets:
        levels = self.samples, self.seeds, self.noise_draws
        sample, start, draw = (index.tolist() for index in np.unravel_index(members, levels))
        samples = Subsample(self.samples, self.size, stratify=self.stratify)
        rows = samples._draw(data, seed, range(self.samples)).rows[sample]
        labels = noisy_labels(data, rows, self.label_noise, seed, draw)
        # By a member's levels and not its number, which changes when a factor gains levels.
        private = tuple(seeds.derive(seed, "crossed", *own) for own in zip(sample, start, draw, strict=True))
        return TrainingSets(rows, labels, _member_seeds(seed, start), private, levels=levels, numbers=tuple(members))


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
    """List what a member's draw depends on."""
    return {name: value for name, value in _options(plan).items() if name != "members"}


def plan_settings(plan: Plan) -> dict[str, Any]:
    """Describe a plan for people to read, as JSON values."""
    settings = {"type": type(plan).__name__, **_options(plan)}
    if isinstance(plan, Indices):
        del settings["rows"]
        settings |= {"members": plan.members, "size": plan.size}
    return settings


def _options(plan: Plan) -> dict[str, Any]:
    """Return the plan's fields. ``stratify`` is listed only where it is set, as stored sweeps predate it."""
    return {name: value for name, value in vars(plan).items() if name != "stratify" or value}


def _sample(data: Data, size: int, stratify: bool, seed: int, members: range, *, replace: bool) -> list[np.ndarray]:
    """Draw ``size`` rows for each member, independently of the others."""
    streams = (seeds.stream(seed, "rows", member) for member in members)
    if stratify or data.clusters is not None:
        sampler = Sampler(data, stratify)
        counts = sampler.counts(size)
        return [sampler.draw(counts, stream, replace=replace) for stream in streams]
    if replace:
        return [stream.integers(len(data.y), size=size) for stream in streams]
    # A prefix of a permutation, so that a member's sets are nested across a sweep over size.
    return [stream.permutation(len(data.y))[:size].copy() for stream in streams]


def _member_seeds(seed: int, numbers: Iterable[int]) -> tuple[int, ...]:
    return tuple(seeds.derive(seed, "member", number) for number in numbers)


DEFAULT_PLAN = Disjoint(20)
