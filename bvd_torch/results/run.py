"""Every member's predictions, with what produced them."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._utils.arguments import check_choice, check_int
from ..data.eval_sets import MAIN, Preprocessing
from ..data.features import Normalization
from ..data.labels import absent_classes
from ..data.origin import unpack_columns
from ..decompose import Decomposition
from ..decompose.spec import Predictions
from ..decompose.stats.groups import Crossing
from ..decompose.terms import TERMS
from ..plans import scope_of
from . import analysis, calibration, ensemble_curves, external, plots, storage, subgroups, training_rows
from .ensemble import Ensemble, encoding_of
from .plots import Size
from .record import Checkpoints, Evaluation, Pool, as_logits, check_known_outputs, join_evaluations, join_pools
from .storage import MEMBER_TENSORS
from .weights import StoredModules

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

_NEEDS_MODULES = (
    "needs the trained modules of a Net or Custom, but this run has none; give measure or sweep keep_modules=True. "
    "They are kept for the end of training, not for earlier checkpoints"
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Run:
    """Every member's predictions, as ``measure`` and ``evaluate`` return them. The tensors are on the host.

    Attributes:
        outputs: ``(members, points, outputs)``, or ``(members, points, ..., outputs)`` for dense targets.
        target: the points' class numbers ``(points,)``, or values ``(points,)`` or ``(points, outputs)``.
        rows: each member's rows of the pool, ``(members, size)``.
        labels: the labels that it trained on, with any noise, in the form of ``target``. None in older files.
        train_error: ``(members,)``, the share of its own, possibly noisy, labels that a member gets
            wrong, or the mean squared error of its predicted means on them.
        history: for a ``Net``, ``(members, epochs)``: each epoch's mean training loss, NaN after a member's end.
        stopped_at: for a ``Net``, ``(members,)``: the epochs that each member trained for.
        groups: each member's group, where the plan has groups.
        clusters: each point's cluster, where the data has ``eval_clusters``.
        mask: for ``Data.out_of_bag``, ``(members, points)``: true where the member did not train on the point.
        row_numbers: each point's row in the table, or in the array that was split, from 0.
        task, classes, expected, noise, ignore_index: as on ``Data``.
        output: what the outputs mean, as for ``Net``. It is ``"scores"`` where only their argmax has a known meaning.
        parameters: the trainable parameters of one member.
        engine: the engine that ran.
        passed_over: for each faster engine that did not run, why.
        identical_start: whether the model gives the same initial weights whatever the seed.
        seed, settings, provenance: the seed; the learner's and plan's settings; versions and device.
        modules: the trained modules, if they were asked for. They take normalised inputs; see ``ensemble``.
    """

    outputs: Tensor
    target: Tensor
    rows: Tensor
    train_error: Tensor
    labels: Tensor | None = None
    history: Tensor | None = None
    stopped_at: Tensor | None = None
    groups: Tensor | None = None
    clusters: Tensor | None = None
    mask: Tensor | None = None
    row_numbers: Tensor | None = None
    expected: Tensor | None = None
    noise: Tensor | None = None
    ignore_index: int | None = None
    task: str
    classes: tuple[Any, ...] | None
    output: str
    parameters: int
    engine: str
    passed_over: Mapping[str, str] = field(default_factory=dict)
    identical_start: bool = False
    seed: int
    settings: Mapping[str, Any]
    provenance: Mapping[str, Any]
    modules: Sequence[nn.Module] | None = None
    _checkpoints: Checkpoints | None = None
    _levels: tuple[int, ...] = ()  # of a crossed plan
    _columns: Tensor | None = None  # packed
    _evaluations: Mapping[str, Evaluation] = field(default_factory=dict)
    _predict: Callable[[Any], Tensor] | None = None
    _pool: Pool | None = None
    _seeds: tuple[int, ...] = ()  # under which the members' modules were built
    _normalization: Normalization | None = None
    _class_dim: int | None = None
    _preprocessing: Preprocessing | None = None  # never stored, as it holds a table's cells

    @property
    def members(self) -> int:
        return len(self.outputs)

    @property
    def logits(self) -> bool:
        """Whether the outputs are logits over classes."""
        return self.output == "logits"

    @property
    def scope(self) -> str | None:
        """What the terms are taken over: ``"over fresh training sets"``, or ``"given this pool"`` where members share
        rows. It is None for models trained elsewhere.
        """
        return scope_of(self.settings["plan"]["type"], self.rows)

    @property
    def epochs(self) -> tuple[float, ...]:
        """What ``at`` takes: the checkpoints and the end of training. Empty without checkpoints."""
        return () if self._checkpoints is None else self._checkpoints.epochs

    @property
    def steps(self) -> tuple[int, ...]:
        """The same in steps, where the checkpoints were given in steps. Then ``at`` takes these."""
        return () if self._checkpoints is None else self._checkpoints.steps or ()

    def at(self, epoch: float) -> Run:
        """Return the run as it stood after ``epoch`` epochs or, where the run has ``steps``, after so many steps."""
        stops: Sequence[float] = self.steps or self.epochs
        if self._checkpoints is None or epoch not in stops:
            unit = "step" if self.steps else "epoch"
            raise ValueError(f"{unit} must be one of the run's checkpoints {list(stops)}, not {epoch!r}")
        place = stops.index(epoch)
        last = epoch == stops[-1]
        evaluations = {
            name: own.at(place) for name, own in self._evaluations.items() if last or own.checkpoint_outputs is not None
        }
        run = replace(self, _checkpoints=None, _evaluations=evaluations)
        if last:
            return run
        epoch = self.epochs[place]
        return replace(
            run,
            outputs=self._checkpoints.outputs[:, place].contiguous(),
            train_error=self._checkpoints.train_error[:, place].contiguous(),
            history=None if self.history is None else self.history[:, : math.ceil(epoch)],
            stopped_at=None if self.stopped_at is None else self.stopped_at.clamp(max=epoch),
            modules=None,
            _pool=self._pool and self._pool.without_scores(),
        )

    @property
    def eval_sets(self) -> tuple[str, ...]:
        """What ``on`` takes: ``"main"``, for ``x_eval``, and the data's ``eval_sets``. Empty without those."""
        return (MAIN, *self._evaluations) if self._evaluations else ()

    def on(self, name: str) -> Run:
        """Return the run of the same members at the points of one evaluation set."""
        check_choice(name, "the evaluation set", self.eval_sets or (MAIN,))
        if name == MAIN:
            return replace(self, _evaluations={})
        own = self._evaluations[name]
        checkpoints = None
        if self._checkpoints is not None and own.checkpoint_outputs is not None:
            checkpoints = replace(self._checkpoints, outputs=own.checkpoint_outputs)
        unknown: dict[str, Any] = {"expected": None, "noise": None, "mask": None}
        return replace(self, **own.run_fields(), **unknown, _checkpoints=checkpoints, _evaluations={})

    def predict(self, x: Any) -> Tensor:
        """Return the kept modules' outputs ``(members, rows, outputs)``, computed on the device that trained them.

        ``x`` is in the form that ``Data`` was given, such as uint8 images or a data frame, and is normalised or
        encoded as the pool was.
        """
        if self.modules is None:
            raise ValueError(f"predict {_NEEDS_MODULES}")
        if self._predict is None:
            raise ValueError("a run from a file predicts through its ensemble(), or ensemble([i]) for member i")
        return self._predict(x)

    def ensemble(self, members: int | Iterable[int] | None = None) -> Ensemble:
        """Return one module that maps a batch to the members' mean probabilities, or in regression their mean values.

        It takes inputs as ``Data`` did, such as uint8 images, and normalises them itself. It is a frozen copy, on the
        CPU and in evaluation mode. ``torch.export`` turns it into a program that runs without this package. For a
        table, that program takes the encoded tensor, and the module's ``encoding`` says how to make it.

        Args:
            members: their numbers, or how many of the first to take. By default all.
        """
        if self.modules is None:
            raise ValueError(f"an ensemble {_NEEDS_MODULES}")
        if self.settings["learner"]["type"] == "Aggregated":
            raise ValueError("an Aggregated member is an ensemble already; keep the modules of its learner instead")
        check_known_outputs(self._predictions)
        if not isinstance(members, Iterable):
            members = range(self.members if members is None else check_int(members, "members"))
        chosen = [check_int(member, "a member's number", least=0) for member in members]
        if not chosen or max(chosen) >= self.members:
            raise ValueError(f"members must be some of the run's {self.members}, numbered from 0, not {chosen!r:.80}")
        modules = (copy.deepcopy(self.modules[member]) for member in chosen)
        shape = tuple(self.outputs.shape[2:])
        return Ensemble(
            modules, self.output, shape, self._class_dim, self._normalization, encoding_of(self._preprocessing)
        )

    @property
    def columns(self) -> DataFrame | None:
        """For a table, the points' columns as they were read, before any encoding."""
        return None if self._columns is None else unpack_columns(self._columns)

    @property
    def losses(self) -> tuple[str, ...]:
        """The names of the decompositions that apply to these outputs. The first is the default."""
        return analysis.applicable_losses(self._predictions)

    def decompose(self, decomposition: str | None = None, **options: Any) -> Decomposition:
        """Apply the tensor function of that name to the outputs, with what the run knows and ``options``.

        With ``calibrated=True``, here and wherever ``options`` go to a decomposition, it is that of ``calibrated()``.
        """
        return analysis.decompose(self._predictions, decomposition, **options)

    def zero_one(self, *, soft: bool = False, **options: Any) -> Decomposition:
        """Apply ``bvd.zero_one`` to the outputs, with the plan's groups and the true distribution if it is known.

        With ``soft=True`` each member draws its vote from its softmax.
        """
        return self.decompose("zero_one", soft=soft, **options)

    def squared(self, **options: Any) -> Decomposition:
        """Apply ``bvd.squared`` to the predicted means, with what the run knows.

        Those are the softmax of logits, the sigmoid of binary logits, the rates, or a Gaussian head's means.
        """
        return self.decompose("squared", **options)

    def cross_entropy(self, **options: Any) -> Decomposition:
        """Apply ``bvd.cross_entropy`` to the outputs, which must be logits or probabilities over classes."""
        return self.decompose("cross_entropy", **options)

    def binary_cross_entropy(self, **options: Any) -> Decomposition:
        """Apply ``bvd.binary_cross_entropy`` to the outputs, which must be a logit or a probability for each label."""
        return self.decompose("binary_cross_entropy", **options)

    def poisson(self, **options: Any) -> Decomposition:
        """Apply ``bvd.poisson`` to the outputs, which must be ``"log_rate"``."""
        return self.decompose("poisson", **options)

    def gaussian_nll(self, **options: Any) -> Decomposition:
        """Apply ``bvd.gaussian_nll`` to the outputs, which must be ``"gaussian"``."""
        return self.decompose("gaussian_nll", **options)

    def variance_sources(self, decomposition: str | None = None) -> DataFrame:
        """List each source's unbiased ``variance`` and ``share`` under a ``Crossed`` plan. They sum to the variance.

        Here and below, the default decomposition is the first of ``losses``.
        """
        return analysis.variance_sources(self._predictions, decomposition)

    def ensemble_curve(
        self, decomposition: str | None = None, *, sizes: Iterable[int] | None = None, combine: str | None = None
    ) -> DataFrame:
        """List the expected ``loss`` of an ensemble of ``k`` members, with its standard error.

        Where the gain over one member needs no label, it is given as ``diversity``. On a ``Crossed`` run, the columns
        that start with ``deep_`` are those of members that differ only in their seed.

        Args:
            sizes: the values of k, by default as many as the members allow. Squared loss allows any.
            combine: what the ensemble averages. Zero-one loss takes ``"votes"`` (its default), ``"probabilities"``, as
                ``ensemble()`` does, or ``"logits"``. Cross-entropy takes ``"logits"`` (its default) or
                ``"probabilities"``. The other losses have one way each. The column ``combine`` names it.
        """
        return ensemble_curves.ensemble_curve(self._predictions, decomposition, sizes, combine)

    def plot_ensemble_curve(
        self,
        decomposition: str | None = None,
        *,
        sizes: Iterable[int] | None = None,
        combine: str | None = None,
        ax: Axes | None = None,
        figsize: Size = None,
    ) -> Figure:
        """Draw ``ensemble_curve`` with 95% intervals: for ``combine``, or by default for each way that applies."""
        spec = analysis.loss_of(self._predictions, decomposition)
        ways = ["votes"] if self.output == "scores" else ensemble_curves.ways_to_combine(self._predictions, spec)
        sizes = None if sizes is None else sorted(sizes)
        curves = [self.ensemble_curve(spec.name, sizes=sizes, combine=way) for way in ([combine] if combine else ways)]
        return plots.ensemble_curves(curves, spec.label, ax, figsize)

    def calibrated(self) -> Run:
        """Return the run with each member's logits divided by a temperature, which minimises its cross-entropy.

        The points, or their clusters, form five folds, and each gets the temperature of the other four. So no point
        sets its own. Each checkpoint and evaluation set has its own temperatures. No vote changes. The result has no
        modules, since those would not give its outputs.
        """

        def outputs_of(run: Run) -> Tensor:
            return calibration.calibrated(run._predictions).outputs

        def earlier_outputs_of(run: Run) -> Tensor | None:
            stops = (run.steps or run.epochs)[:-1]
            return torch.stack([outputs_of(run.at(stop)) for stop in stops], 1) if stops else None

        main = calibration.calibrated(self._predictions)
        checkpoints = self._checkpoints
        if checkpoints is not None and (earlier := earlier_outputs_of(self)) is not None:
            checkpoints = replace(checkpoints, outputs=earlier)
        evaluations = {
            name: replace(own, outputs=outputs_of(self.on(name)), checkpoint_outputs=earlier_outputs_of(self.on(name)))
            for name, own in self._evaluations.items()
        }
        return replace(
            self,
            outputs=main.outputs,
            output=main.output,
            settings={**self.settings, "calibrated": True},
            modules=None,
            _checkpoints=checkpoints,
            _evaluations=evaluations,
        )

    def calibration(self, *, bins: int = 15) -> DataFrame:
        """Give the expected calibration error of a ``member`` on average, and of the ``ensemble`` of all of them.

        It is the mean gap between the probability of the most probable class and its accuracy, in ``bins`` of equal
        width. The ensemble averages probabilities, and its ``stderr`` is over the points alone. Chance makes the
        estimate too high, so the 95% interval from ``low`` to ``high`` reaches further down than up.
        """
        return calibration.calibration(self._predictions, bins)

    def plot_reliability(self, *, bins: int = 15, ax: Axes | None = None, figsize: Size = None) -> Figure:
        """Draw accuracy against confidence in the bins of ``calibration``, for a member and for the ensemble."""
        return plots.reliability(self._predictions, bins, ax, figsize)

    def by(self, values: Any, decomposition: str | None = None, **options: Any) -> DataFrame:
        """List the terms and their standard errors in each subgroup of the points.

        ``values`` gives each point's subgroup, or is the name of one of ``columns``.
        """
        return subgroups.by(self._predictions, self.columns, values, decomposition, **options)

    def by_point(self, decomposition: str | None = None, *, positions: bool = False, **options: Any) -> DataFrame:
        """List each point's label, the members' most frequent vote or mean prediction, and its terms.

        Its ``row`` and raw ``columns`` follow, where the run has them. Dense outputs give each item's mean terms or,
        with ``positions=True``, a row for each pixel or token.
        """
        run = self._predictions
        return subgroups.by_point(run, self._columns, analysis.decompose(run, decomposition, **options), positions)

    def by_class(self, decomposition: str | None = None, **options: Any) -> DataFrame:
        """List the terms and their standard errors for each class, or for each of several binary labels."""
        return subgroups.by_class(self._predictions, decomposition, **options)

    def worst_points(
        self,
        decomposition: str | None = None,
        *,
        by: str = "bias",
        count: int = 20,
        positions: bool = False,
        **options: Any,
    ) -> DataFrame:
        """List the ``count`` rows of ``by_point`` with the most of the term ``by``.

        Each term has its standard error over the members. ``stays`` is the share of resamples of the members in which
        the point is among the ``count`` worst. Both are NaN where the members are too few for error bars.
        """
        check_choice(by, "by", TERMS)
        run = self._predictions
        terms = analysis.decompose(run, decomposition, **options)
        return subgroups.worst_points(run, self._columns, terms, positions, by, check_int(count, "count"))

    def by_row(self) -> DataFrame:
        """List what the members say of each row of the pool. It needs ``predict_pool=True``.

        ``row`` is its number in the table or array, from 0. Among the members that did not train on it,
        ``label_probability`` is the mean probability of its ``label``, and ``suggested`` the most probable class. It is
        ``suspect`` if that is another class, and as probable as it is at its own rows. ``memorisation`` is the accuracy
        on the row of the members that trained on it, less that of the others.

        Regression has the others' mean ``prediction`` and its ``residual``, which is ``suspect`` beyond 3.5 robust
        standard deviations. Its ``memorisation`` is the fall in squared error. A value is NaN where no member can tell.
        """
        return training_rows.by_row(self._predictions, self.rows, self._pool)

    def influence(self, count: int = 20, *, score: str = "margin", false_discovery_rate: float = 0.05) -> DataFrame:
        """List the ``count`` strongest of the pairs of a training ``row`` and a ``point`` whose effect is real.

        ``influence`` is the score at the point of the members that trained on the row, less that of the others, so
        a row that helps has a positive one. ``q_value`` is Benjamini and Hochberg's, over all pairs, and
        ``attrs["found"]`` counts the pairs that pass.

        Args:
            score: ``"margin"`` is the label's logit less the largest other one; the label's share where the outputs
                are no logits; and minus the squared error in regression. ``"correct"`` is whether the vote is right,
                which is easier to read but finds fewer pairs.

        Raises:
            ValueError: if the members are too few, or their rows were not drawn one by one at random.
        """
        return training_rows.influence(self._predictions, self.rows, self._pool, count, score, false_discovery_rate)

    @property
    def _predictions(self) -> Predictions:
        outputs, output = self.outputs, self.output
        if output == "probabilities":
            outputs, output = as_logits(outputs, self.target)
        return Predictions(
            outputs=outputs,
            target=self.target,
            task=self.task,
            classes=self.classes,
            output=output,
            expected=self.expected,
            noise=self.noise,
            groups=Crossing(self._levels) if self._levels else self.groups,
            plan=self.settings["plan"]["type"],
            scope=self.scope,
            clusters=self.clusters,
            mask=self.mask,
            ignore_index=self.ignore_index,
            row_numbers=self.row_numbers,
        )

    def plot_history(self, *, ax: Axes | None = None, figsize: Size = None) -> Figure:
        """Draw each member's training loss by epoch, their mean, and where members stopped before the others."""
        if self.history is None or self.stopped_at is None or not self.history.numel():
            raise ValueError("this run has no training history; only a Net records one, after its first epoch")
        return plots.history(self.history, self.stopped_at, ax, figsize)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, replacing any at ``path``.

        It holds the weights of any kept modules, and of a table's columns only those in ``keep``.
        """
        storage.save_run(self, Path(path).expanduser())

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, model: Callable[[], nn.Module] | None = None) -> Run:
        """Read a file written by ``save`` or by a sweep.

        ``model`` returns a new module, as for ``Net``. Stored weights are loaded into one when a member is needed.
        """
        return cls(**storage.load_fields(Path(path).expanduser(), model))

    @classmethod
    def from_predictions(
        cls,
        outputs: Any,
        target: Any,
        *,
        output: str | None = None,
        class_dim: int | None = None,
        clusters: Any = None,
        ignore_index: int | None = None,
    ) -> Run:
        """Make a run from the outputs of models that were trained elsewhere. Their training sets are not known.

        Args:
            outputs: ``(members, points, outputs)``, or ``(members, points)`` for one each, or dense outputs.
            target: class numbers, labels as text (the outputs' columns are then in sorted order), or values.
            output: what the outputs mean, as for ``Net``. By default they are probabilities if each row sums to 1, and
                otherwise logits beside classes and values beside values. What is unclear or contradicted is refused.
            class_dim: the axis of one member's dense outputs that holds the classes, 1 or -1, where both would fit.
            clusters, ignore_index: as ``eval_clusters`` and ``ignore_index`` of ``Data``.

        >>> Run.from_predictions(torch.tensor([[[2.0, -1.0]], [[0.0, 3.0]]]), [0]).zero_one().as_dict()["variance"]
        0.5
        """
        options = {"output": output, "class_dim": class_dim, "clusters": clusters, "ignore_index": ignore_index}
        return cls(**external.run_fields(outputs, target, **options))

    def _repr_html_(self) -> str:
        return analysis.notebook_table(self._predictions, repr(self))

    def __repr__(self) -> str:
        how = f", engine {self.engine!r}, train_error {self.train_error.mean():.4g}" if self.scope else ""
        lines = [f"Run({self.members} members, {self.outputs.shape[1]} points, {self.task}{how})"]
        lines += [f"  not {engine!r}: {reason}" for engine, reason in self.passed_over.items()]
        if self.scope is None:
            lines.append("  its terms are those among these members, whose training sets are not known")
        else:
            lines.append(f"  its terms are those {self.scope}")
        if advice := analysis.advice(self._predictions):
            lines.append(f"  {advice}")
        if self.eval_sets:
            lines.append(f"  evaluation sets: {', '.join(map(repr, self.eval_sets))}")
        if self.mask is not None:
            lines.append("  out of bag: each point counts only the members that did not train on it")
        if self.labels is not None and (absent := absent_classes(self.labels, self.target, self.classes)):
            lines.append(f"  {absent}")
        if self.settings.get("calibrated"):
            lines.append("  its logits are divided by a held-out temperature")
        if self.identical_start:
            lines.append("  all members start from the same weights")
        return "\n".join(lines)


@dataclass(frozen=True)
class Entry:
    """A grid point with a way to get its run, or with the reason that it has none."""

    point: Mapping[str, Any]
    load: Callable[[], Run] | None
    failure: str | None = None


def join_members(parts: Sequence[tuple[Run, slice]], levels: tuple[int, ...] = ()) -> Run:
    """Join some members of each of several runs that have the same settings, but for the ``levels`` of ``Crossed``.

    The result has what all parts have: older files lack labels, and weights or evaluation sets may be in only some.
    """
    first = parts[0][0]
    levels = levels or first._levels
    if len(parts) == 1 and len(first.outputs[parts[0][1]]) == first.members and levels == first._levels:
        return first
    joined: dict[str, Any] = {}
    for name in MEMBER_TENSORS:
        tensors = [tensor[members] for run, members in parts if (tensor := getattr(run, name)) is not None]
        joined[name] = torch.cat(tensors) if len(tensors) == len(parts) else None
    for name in ("row_numbers", "_columns"):  # any part can give these
        joined[name] = next((tensor for run, _ in parts if (tensor := getattr(run, name)) is not None), None)
    if first._checkpoints is not None:
        stored = [(run._checkpoints, members) for run, members in parts if run._checkpoints]
        joined["_checkpoints"] = replace(
            first._checkpoints,
            outputs=torch.cat([checkpoints.outputs[members] for checkpoints, members in stored]),
            train_error=torch.cat([checkpoints.train_error[members] for checkpoints, members in stored]),
        )
    seeds = tuple(seed for run, members in parts for seed in run._seeds[members])
    kept = [run.modules[members] for run, members in parts if isinstance(run.modules, StoredModules)]
    readers = tuple(reader for modules in kept for reader in modules.readers)
    extent = dict(zip(("samples", "seeds", "noise_draws"), levels, strict=False)) or {"members": len(joined["outputs"])}
    return replace(
        first,
        **joined,
        modules=StoredModules(readers, seeds) if len(kept) == len(parts) else None,
        engine="+".join(dict.fromkeys(name for run, _ in parts for name in run.engine.split("+"))),
        passed_over={engine: why for run, _ in parts for engine, why in run.passed_over.items()},
        settings={**first.settings, "plan": {**first.settings["plan"], **extent}},
        _levels=levels,
        _seeds=seeds if len(seeds) == len(joined["outputs"]) else (),
        _pool=join_pools([(run._pool, members) for run, members in parts]),
        _evaluations={
            name: join_evaluations([(run._evaluations[name], members) for run, members in parts])
            for name in first._evaluations
            if all(name in run._evaluations for run, _ in parts)
        },
    )
