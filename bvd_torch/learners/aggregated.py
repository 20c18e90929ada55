"""A vote or an average over copies of a learner."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._utils import seeds
from .._utils.arguments import check_choice, check_int, check_positive
from ..data import Data
from ..data.eval_sets import EvalSet
from ..data.lazy import take_rows
from ..plans import TrainingSets
from ..training import FitContext, Fitted, Workload
from ..training.heads import Head
from ..training.meaning import SCORES
from . import common
from .common import Learner

# About how many copies are trained in one call of the learner.
_COPIES_AT_ONCE = 64


@dataclass(frozen=True)
class Aggregated(Learner):
    """Each member trains ``copies`` of ``learner``, each on a ``fraction`` of its rows.

    Those are drawn without replacement, as by Kohavi and Wolpert, or with ``replacement=True`` as in Breiman's bagging.
    Values are averaged. For classes, ``combine="vote"`` gives each class's share of the copies' votes, with a tie
    broken at random, and ``"average"`` the mean of their outputs, or of their softmax if those are logits.
    Other output heads are combined as the probabilities, rates or means that they predict.
    With ``keep_modules``, a member's module is a ``ModuleList`` of its copies.
    """

    learner: Learner
    copies: int
    fraction: float
    combine: str = field(default="vote", kw_only=True)
    replacement: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.learner, type) or not isinstance(self.learner, Learner):
            raise ValueError(f"learner must be something like bvd.ID3(), not {self.learner!r}")
        object.__setattr__(self, "copies", check_int(self.copies, "copies"))
        object.__setattr__(self, "fraction", check_positive(self.fraction, "fraction"))
        if self.fraction > 1:
            raise ValueError(f"fraction must not exceed 1, but is {self.fraction}")
        check_choice(self.combine, "combine", ("vote", "average"))

    def _part(self, size: int) -> int:
        return max(1, round(self.fraction * size))

    def _fit(self, data: Data, sets: TrainingSets, context: FitContext) -> Fitted:
        common.check_plain_targets(self, data)
        parts = []
        quiet = replace(context, advance=lambda _: None)
        for block in common.blocks_of(sets, _COPIES_AT_ONCE // self.copies, quiet):
            advance = partial(_advance, context, len(block.rows) / len(sets.rows))
            own_context = FitContext(device=context.device, advance=advance, keep_modules=context.keep_modules)
            parts.append(self._fit_block(data, block, own_context))
        outputs = torch.cat([part.outputs for part in parts])
        errors = torch.cat([part.errors for part in parts])
        inner = parts[0].inner
        modules = None
        predict = None
        if inner.modules is not None:
            copies = [module for part in parts for module in part.inner.modules or ()]
            modules = tuple(nn.ModuleList(copies[at : at + self.copies]) for at in range(0, len(copies), self.copies))
            predict = partial(_predict, [(part.inner.predict, part.combiner) for part in parts])
        return Fitted(
            outputs=outputs[:, -1].contiguous(),
            train_error=errors[:, -1].contiguous(),
            checkpoints=inner.checkpoints
            and replace(inner.checkpoints, outputs=outputs[:, :-1], train_error=errors[:, :-1]),
            parameters=inner.parameters * self.copies,
            built={"learner": self._settings()["learner"] | inner.built},
            engine=inner.engine,
            passed_over=inner.passed_over,
            identical_start=inner.identical_start,
            modules=modules,
            predict=predict,
        )

    def _fit_block(self, data: Data, sets: TrainingSets, context: FitContext) -> _Part:
        used, places = sets.rows.unique(return_inverse=True)
        inner = self.learner._fit(data._also_at([_pool_rows(data, used)]), self._copy_sets(sets), context)
        if inner.output == SCORES and self.combine == "average":
            raise ValueError(
                "combine='average' needs to know what the copies' outputs are, and they may not be logits; say with "
                "output='logits', 'probabilities' or 'values'"
            )
        head = Head.of(None if inner.output == SCORES else inner.output, data, inner.outputs.shape[-1])
        combiner = _Combiner(sets.seeds, self.combine, bool(data.classes), head)
        points = len(data.y_eval)
        outputs = []
        errors = []
        for stop in [*(inner.checkpoints.outputs.unbind(1) if inner.checkpoints else ()), inner.outputs]:
            joined = combiner.combine(stop)
            seen = torch.stack([own[points + at] for own, at in zip(joined, places, strict=True)])
            outputs.append(combiner.break_ties(joined[:, :points], "points"))
            errors.append(common.error_of(combiner.break_ties(seen, "rows"), sets.labels))
        none = inner.outputs.new_empty(0)
        light = replace(inner, outputs=none, checkpoints=inner.checkpoints and replace(inner.checkpoints, outputs=none))
        return _Part(torch.stack(outputs, 1), torch.stack(errors, 1), light, combiner)

    def _copy_sets(self, sets: TrainingSets) -> TrainingSets:
        size = sets.rows.shape[1]
        own, private = (
            tuple(seeds.derive(seed, "copy", copy) for seed in given for copy in range(self.copies))
            for given in (sets.seeds, sets.private_seeds)
        )
        streams = [seeds.stream(seed, "part") for seed in own]
        if self.replacement:
            chosen = np.stack([stream.integers(size, size=self._part(size)) for stream in streams])
        else:
            chosen = np.stack([stream.permutation(size)[: self._part(size)] for stream in streams])
        at = torch.arange(len(own), device="cpu")[:, None] // self.copies, torch.from_numpy(chosen)
        numbers = tuple(number for number in sets.numbers for _ in range(self.copies))
        return TrainingSets(sets.rows[at], sets.labels[at], own, private, numbers=numbers)

    def _workload(self, data: Data, size: int, cuda: bool) -> Workload:
        inner = self.learner._workload(data, self._part(size), cuda)
        block = max(1, _COPIES_AT_ONCE // self.copies)
        return Workload(block * max(1, inner.together // (4 * block)), inner.cost * self.copies)

    def _identity(self, data: Data) -> dict[str, Any]:
        inner = {"type": type(self.learner).__name__, **self.learner._identity(data)}
        return super()._identity(data) | {"learner": inner}

    def _settings(self) -> dict[str, Any]:
        inner = {"type": type(self.learner).__name__, **self.learner._settings()}
        return super()._settings() | {"learner": inner}


@dataclass(frozen=True)
class _Combiner:
    """Turns the copies' outputs into those of the members with these seeds."""

    seeds: tuple[int, ...]
    rule: str
    classifies: bool
    head: Head  # the copies'

    def combine(self, outputs: Tensor) -> Tensor:
        """Combine the copies' outputs ``(members × copies, rows, outputs)``."""
        outputs = outputs.unflatten(0, (len(self.seeds), -1))
        if self.classifies and self.head.name == "binary_logits":
            outputs = torch.cat([-outputs, outputs], -1)  # their sigmoids are the two classes' probabilities
        elif self.classifies and self.head.is_binary:
            outputs = torch.cat([1 - outputs, outputs], -1)
        if not self.classifies or self.rule == "average":
            return self.head.means(outputs).mean(1)
        top, votes = outputs.max(-1)
        counts = torch.zeros_like(outputs[:, 0]).scatter_add_(2, votes.mT, torch.ones_like(top).mT)
        return (counts / outputs.shape[1]).where(top.isfinite().all(1)[..., None], torch.nan)  # a NaN is no vote

    def break_ties(self, outputs: Tensor, purpose: str) -> Tensor:
        return common.break_ties(outputs, self.seeds, purpose) if self.classifies else outputs


@dataclass(frozen=True, eq=False)
class _Part:
    """A block of members: ``(members, stops, points, outputs)``, training errors, and the copies without outputs."""

    outputs: Tensor
    errors: Tensor
    inner: Fitted
    combiner: _Combiner


def _advance(context: FitContext, weight: float, share: float) -> None:
    context.advance(weight * share)


def _predict(parts: list[tuple[Any, _Combiner]], x: Any) -> Tensor:
    return torch.cat([combiner.break_ties(combiner.combine(predict(x)), "points") for predict, combiner in parts])


def _pool_rows(data: Data, rows: Tensor) -> EvalSet:
    """Return some rows of the pool as points, so that the copies predict at rows that they lack."""
    table_values = None if data._columns is None else data._columns.pool[rows.numpy()]
    return EvalSet(take_rows(data.x, rows), data.y[rows], table_values=table_values)
