"""A vote or an average over copies of a learner."""

from __future__ import annotations

from collections.abc import Callable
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
from ..decompose.spec import predicted_means
from ..plans import TrainingSets
from ..results.record import Fitted, concatenate
from ..training import SCORES, FitContext, Head, Workload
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
        if not isinstance(self.learner, Learner):
            raise ValueError(f"learner must be something like bvd.ID3(), not {self.learner!r}")
        object.__setattr__(self, "copies", check_int(self.copies, "copies"))
        object.__setattr__(self, "fraction", check_positive(self.fraction, "fraction"))
        if self.fraction > 1:
            raise ValueError(f"fraction must not exceed 1, but is {self.fraction}")
        check_choice(self.combine, "combine", ("vote", "average"))

    def _part(self, size: int) -> int:
        """Count the rows that a copy gets of a member's ``size``."""
        return max(1, round(self.fraction * size))

    def _fit(self, data: Data, sets: TrainingSets, context: FitContext) -> Fitted:
        common.check_plain_targets(self, data)
        blocks = [
            self._fit_block(data, block, _context_for(len(block.rows) / len(sets.rows), context))
            for block in sets.split(_COPIES_AT_ONCE // self.copies)
        ]
        fitted = concatenate(blocks, [slice(None)] * len(blocks))
        if fitted.modules is None:
            return fitted
        copies = [module for block in blocks for module in block.modules or ()]
        modules = tuple(nn.ModuleList(copies[at : at + self.copies]) for at in range(0, len(copies), self.copies))
        return replace(fitted, modules=modules, _predict=partial(_predict, [block._predict for block in blocks]))

    def _fit_block(self, data: Data, sets: TrainingSets, context: FitContext) -> Fitted:
        """Train the copies of some members, and combine them at each checkpoint and at the end."""
        # For its member's training error, a copy also predicts at the rows that it lacks.
        used, places = sets.rows.unique(return_inverse=True)
        table_values = None if data._columns is None else data._columns.pool[used.numpy()]
        used_rows = EvalSet(take_rows(data.x, used), data.y[used], table_values=table_values)
        copies = self.learner._fit(data._also_at([used_rows]), self._copy_sets(sets), context)
        if copies.output == SCORES and self.combine == "average":
            raise ValueError(
                "combine='average' needs to know what the copies' outputs are, and they may not be logits; say with "
                "output='logits', 'probabilities' or 'values'"
            )
        head = Head.of(None if copies.output == SCORES else copies.output, data, copies.outputs.shape[-1])
        combiner = _Combiner(sets.seeds, self.combine, bool(data.classes), head)

        def combine(outputs: Tensor) -> tuple[Tensor, Tensor]:
            at_points, at_used = combiner.combine(outputs).split([len(data.y_eval), len(used)], 1)
            at_rows = combiner.break_ties(at_used.take_along_dim(places[..., None], 1), "rows")
            return combiner.break_ties(at_points, "points"), common.train_error(at_rows, sets.labels)

        earlier = copies._checkpoint_outputs
        stops = [*(() if earlier is None else earlier.unbind(1)), copies.outputs]
        outputs, errors = (torch.stack(by_stop, 1) for by_stop in zip(*map(combine, stops), strict=True))
        return replace(
            copies,
            outputs=outputs[:, -1],
            train_error=errors[:, -1],
            history=None,
            stopped_at=None,
            output="values",
            parameters=copies.parameters * self.copies,
            settings={"learner": {**self._settings()["learner"], **copies.settings}},
            _checkpoint_outputs=None if earlier is None else outputs[:, :-1],
            _checkpoint_train_error=None if earlier is None else errors[:, :-1],
            _predict=copies._predict and partial(combiner.predict, copies._predict),
        )

    def _copy_sets(self, sets: TrainingSets) -> TrainingSets:
        """Draw the training set of each copy from that of its member."""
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
            return predicted_means(outputs, self.head.name).mean(1)
        top, votes = outputs.max(-1)
        counts = torch.zeros_like(outputs[:, 0]).scatter_add_(2, votes.mT, torch.ones_like(top).mT)
        return (counts / outputs.shape[1]).where(top.isfinite().all(1)[..., None], torch.nan)  # a NaN is no vote

    def break_ties(self, outputs: Tensor, purpose: str) -> Tensor:
        return common.break_ties(outputs, self.seeds, purpose) if self.classifies else outputs

    def predict(self, predict_copies: Callable[[Any], Tensor], x: Any) -> Tensor:
        return self.break_ties(self.combine(predict_copies(x)), "points")


def _context_for(share: float, context: FitContext) -> FitContext:
    """Return the context for a block that is this ``share`` of the work. Copies are not saved in mid-training."""
    return FitContext(
        device=context.device, advance=lambda done: context.advance(share * done), keep_modules=context.keep_modules
    )


def _predict(blocks: list[Any], x: Any) -> Tensor:
    return torch.cat([predict(x) for predict in blocks])
