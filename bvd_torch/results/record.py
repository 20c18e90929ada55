"""What a run holds, how it is cut to a checkpoint or an evaluation set, and how its shards are joined."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
from torch import Tensor, nn

from .._utils.arguments import check_choice
from ..data import Data
from ..data.eval_sets import MAIN, EvalSet, Preprocessing
from ..data.features import Normalization
from ..data.origin import unpack_columns
from ..decompose.spec import Predictions
from ..decompose.stats.groups import Crossing
from ..plans import scope_of
from .weights import StoredModules

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fitted:
    """The fields of a run that a learner returns, on the host. Its outputs are at all of the data's sets in turn.

    Its ``settings`` are only those that show in what the user's functions built.
    """

    outputs: Tensor
    train_error: Tensor
    history: Tensor | None = None
    stopped_at: Tensor | None = None
    output: str = "values"
    epochs: tuple[float, ...] = ()
    steps: tuple[int, ...] = ()
    parameters: int
    engine: str
    passed_over: Mapping[str, str] = field(default_factory=dict)
    identical_start: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    modules: Sequence[nn.Module] | None = None
    # These have the checkpoints as their second axis: all of ``epochs`` but the last, which is the end of training.
    _checkpoint_outputs: Tensor | None = None
    _checkpoint_train_error: Tensor | None = None
    _predict: Callable[[Any], Tensor] | None = None  # what the modules output for new inputs
    _class_dim: int | None = None  # the axis of the modules' dense outputs that holds the classes


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Record(Fitted):
    """A record is the data of a run. ``Run`` describes its public fields, and adds the analyses."""

    target: Tensor
    rows: Tensor
    labels: Tensor | None = None
    groups: Tensor | None = None
    clusters: Tensor | None = None
    mask: Tensor | None = None
    row_numbers: Tensor | None = None
    expected: Tensor | None = None
    noise: Tensor | None = None
    ignore_index: int | None = None
    task: str
    classes: tuple[Any, ...] | None = None
    seed: int
    provenance: Mapping[str, Any]
    _levels: tuple[int, ...] = ()  # of a crossed plan
    _columns: Tensor | None = None  # packed
    _evaluations: Mapping[str, Evaluation] = field(default_factory=dict)
    _pool: Pool | None = None
    _seeds: tuple[int, ...] = ()  # under which the members' modules were built
    _normalization: Normalization | None = None
    _preprocessing: Preprocessing | None = None  # never stored, as it holds a table's cells

    @property
    def members(self) -> int:
        """The number of members."""
        return len(self.outputs)

    @property
    def logits(self) -> bool:
        """Whether the outputs are logits over classes."""
        return self.output == "logits"

    @property
    def scope(self) -> str | None:
        """The terms' scope: ``"over fresh training sets"`` or, where members share rows, ``"given this pool"``.

        The scope is None for models that were trained elsewhere.
        """
        return scope_of(self._plan, self.rows)

    @property
    def columns(self) -> DataFrame | None:
        """For a table, the points' columns as they were read, before any encoding."""
        return None if self._columns is None else unpack_columns(self._columns)

    @property
    def eval_sets(self) -> tuple[str, ...]:
        """The names that ``on`` takes: ``"main"``, for ``x_eval``, and the data's ``eval_sets``. There may be none."""
        return (MAIN, *self._evaluations) if self._evaluations else ()

    def at(self, epoch: float) -> Self:
        """Return the run as it stood after ``epoch`` epochs or, where the run has ``steps``, after so many steps."""
        stops: Sequence[float] = self.steps or self.epochs
        if not stops:
            raise ValueError(f"this run has no checkpoints, so none at epoch {epoch!r}; give Net checkpoints=[...]")
        if epoch not in stops:
            unit = "step" if self.steps else "epoch"
            raise ValueError(f"{unit} must be one of the run's checkpoints {list(stops)}, not {epoch!r}")
        if epoch == stops[-1]:
            final = {name: replace(own, checkpoint_outputs=None) for name, own in self._evaluations.items()}
            return replace(self, **_NO_CHECKPOINTS, _evaluations=final)
        assert self._checkpoint_outputs is not None and self._checkpoint_train_error is not None
        index = stops.index(epoch)
        epoch = self.epochs[index]
        return replace(
            self,
            **_NO_CHECKPOINTS,
            outputs=self._checkpoint_outputs[:, index].contiguous(),
            train_error=self._checkpoint_train_error[:, index].contiguous(),
            history=None if self.history is None else self.history[:, : math.ceil(epoch)],
            stopped_at=None if self.stopped_at is None else self.stopped_at.clamp(max=epoch),
            modules=None,
            _pool=self._pool and self._pool.without_scores(),
            _evaluations={
                name: replace(own, outputs=own.checkpoint_outputs[:, index].contiguous(), checkpoint_outputs=None)
                for name, own in self._evaluations.items()
                if own.checkpoint_outputs is not None
            },
        )

    def on(self, name: str) -> Self:
        """Return the run of the same members at the points of one evaluation set."""
        check_choice(name, "the evaluation set", self.eval_sets or (MAIN,))
        if name == MAIN:
            return replace(self, _evaluations={})
        own = self._evaluations[name]
        run = replace(self, **own.run_fields(), expected=None, noise=None, mask=None, _evaluations={})
        return replace(run, **_NO_CHECKPOINTS) if own.checkpoint_outputs is None else run

    @property
    def _plan(self) -> str | None:
        """The name of the plan's class, or None for models that were trained elsewhere."""
        return self.settings["plan"]["type"]

    @property
    def _predictions(self) -> Predictions:
        """The run as the losses take it, with any probabilities turned into logits."""
        own: dict[str, Any] = {"plan": self._plan, "groups": Crossing(self._levels) if self._levels else self.groups}
        shared = {one.name: getattr(self, one.name) for one in fields(Predictions) if one.name not in own}
        predictions = Predictions(**shared, **own)
        return as_logits(predictions) if self.output == "probabilities" else predictions


AnyRun = TypeVar("AnyRun", bound=Record)

_NO_CHECKPOINTS: dict[str, Any] = {
    "epochs": (),
    "steps": (),
    "_checkpoint_outputs": None,
    "_checkpoint_train_error": None,
}


def as_logits(run: Predictions) -> Predictions:
    """Turn outputs that are probabilities into logits: over classes, or one for each binary label.

    A sigmoid rounds to 1 already at a logit of 17, so a binary 0 or 1 is taken as the nearest number that is neither.
    """
    if run.outputs[0].numel() != run.target.numel():
        return replace(run, outputs=run.outputs.log(), output="logits")
    limits = torch.finfo(run.outputs.dtype)
    return replace(run, outputs=run.outputs.clamp(limits.tiny, 1 - limits.eps / 2).logit(), output="binary_logits")


def has_logits(run: Predictions) -> bool:
    return run.output in ("logits", "binary_logits")


def has_votes(run: Predictions) -> bool:
    return run.task == "classification" or run.output == "binary_logits"


def check_known_outputs(run: Predictions | Record) -> None:
    """Refuse outputs of which only the argmax has a known meaning."""
    if run.output == "scores":
        raise ValueError(
            "the outputs may not be logits, as the model returns probabilities or its loss changes when a constant is "
            'added to them; say what they are with output="logits", "probabilities" or "values" on Net or Custom'
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation:
    """An evaluation holds the fields of a run that depend on the points, for one set of them.

    A set that was added after training has no ``checkpoint_outputs``.
    """

    outputs: Tensor
    target: Tensor
    checkpoint_outputs: Tensor | None = None
    clusters: Tensor | None = None
    row_numbers: Tensor | None = None
    columns: Tensor | None = None

    @classmethod
    def of(cls, points: EvalSet, outputs: Tensor, checkpoint_outputs: Tensor | None = None) -> Evaluation:
        """Join outputs with what the data knows of their points."""
        return cls(
            outputs=outputs.contiguous(),
            target=points.y.clone(),
            checkpoint_outputs=None if checkpoint_outputs is None else checkpoint_outputs.contiguous(),
            clusters=points.clusters,
            row_numbers=points.origin.row_numbers,
            columns=points.origin.packed,
        )

    def run_fields(self) -> dict[str, Any]:
        """Return the fields under the names that they have on a run."""
        private = ("checkpoint_outputs", "columns")
        return {f"_{name}" if name in private else name: value for name, value in vars(self).items()}


def fields_at(data: Data, outputs: Tensor, checkpoint_outputs: Tensor | None = None) -> dict[str, Any]:
    """Return a run's fields for its points, from the outputs at all of the data's sets in turn."""
    evaluations = {}
    start = 0
    for name, points in {MAIN: data._points, **data.eval_sets}.items():
        at = slice(start, start + len(points.y))
        earlier = None if checkpoint_outputs is None else checkpoint_outputs[:, :, at]
        evaluations[name] = Evaluation.of(points, outputs[:, at], earlier)
        start = at.stop
    main = evaluations.pop(MAIN).run_fields()
    return main | {"expected": data.expected, "noise": data.noise, "_evaluations": evaluations}


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool:
    """What a run knows of its pool. The fields from ``target`` on are there only with ``predict_pool``.

    A classifier takes 13 bytes for each member and row, however many classes there are.

    Attributes:
        row_numbers: each row's number in the table, or in the array that was split.
        clusters: each row's cluster.
        target: each row's label, with any noise that all members share.
        columns: a table's raw columns, packed.
        label_probability: ``(members, rows)``, the probability that a member gives to the row's label.
        correct: ``(members, rows)``, whether the member votes for that label.
        rivals, rival_probability: ``(members, rows, 2)``, the member's most probable other classes.
        means: ``(members, rows, outputs)``, in regression what the member predicts.
    """

    row_numbers: Tensor | None = None
    clusters: Tensor | None = None
    target: Tensor | None = None
    columns: Tensor | None = None
    label_probability: Tensor | None = None
    correct: Tensor | None = None
    rivals: Tensor | None = None
    rival_probability: Tensor | None = None
    means: Tensor | None = None

    @property
    def scored(self) -> bool:
        return self.target is not None

    def without_scores(self) -> Pool:
        """Return the part that holds at every checkpoint."""
        return Pool(row_numbers=self.row_numbers, clusters=self.clusters)


# The fields of a Record, an Evaluation or a Pool whose first axis is the members.
_PER_MEMBER = {
    *("outputs", "rows", "labels", "train_error", "groups", "mask", "history", "stopped_at"),
    *("_checkpoint_outputs", "_checkpoint_train_error", "checkpoint_outputs"),
    *("label_probability", "correct", "rivals", "rival_probability", "means"),
}
_Part = TypeVar("_Part", bound=Fitted | Evaluation | Pool)


def join_members(parts: Sequence[tuple[AnyRun, slice]], levels: tuple[int, ...] = ()) -> AnyRun:
    """Join some members of each of several runs that have the same settings, but for the ``levels`` of ``Crossed``.

    The result has what all parts have: older files lack labels, and weights or evaluation sets may be in only some.
    """
    runs, slices = zip(*parts, strict=True)
    first: AnyRun = runs[0]
    levels = levels or first._levels
    if len(runs) == 1 and len(first.outputs[slices[0]]) == first.members and levels == first._levels:
        return first
    joined = concatenate(runs, slices)
    seeds = tuple(seed for run, members in parts for seed in run._seeds[members])
    kept = [run.modules[members] for run, members in parts if isinstance(run.modules, StoredModules)]
    readers = tuple(reader for modules in kept for reader in modules.readers)
    pools = [run._pool for run in runs if run._pool is not None]
    pool = pools[0].without_scores() if pools else None
    if sum(own.scored for own in pools) == len(runs):
        pool = concatenate(pools, slices)
    extent = dict(zip(("samples", "seeds", "noise_draws"), levels, strict=False)) or {"members": joined.members}
    return replace(
        joined,
        row_numbers=next((run.row_numbers for run in runs if run.row_numbers is not None), None),
        modules=StoredModules(readers, seeds) if len(kept) == len(runs) else None,
        engine="+".join(dict.fromkeys(name for run in runs for name in run.engine.split("+"))),
        passed_over={engine: why for run in runs for engine, why in run.passed_over.items()},
        settings={**first.settings, "plan": {**first.settings["plan"], **extent}},
        _levels=levels,
        _columns=next((run._columns for run in runs if run._columns is not None), None),
        _seeds=seeds if len(seeds) == joined.members else (),
        _pool=pool,
        _evaluations={
            name: concatenate([run._evaluations[name] for run in runs], slices)
            for name in first._evaluations
            if all(name in run._evaluations for run in runs)
        },
    )


def concatenate(parts: Sequence[_Part], slices: Sequence[slice]) -> _Part:
    """Return the first part, with a slice of every part's members in each tensor that all of them have."""
    joined: dict[str, Any] = {}
    for name in _PER_MEMBER & vars(parts[0]).keys():
        tensors = [getattr(part, name) for part in parts]
        complete = all(tensor is not None for tensor in tensors)
        joined[name] = torch.cat([own[at] for own, at in zip(tensors, slices, strict=True)]) if complete else None
    return replace(parts[0], **joined)
