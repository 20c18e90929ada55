"""``Run``: every member's predictions, with all that can be asked of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..data.labels import absent_classes
from ..decompose import Decomposition
from . import analysis, external, plots, storage, subgroups, training_rows
from .calibration import calibrated, calibration, plot_reliability
from .ensembles import NEEDS_MODULES, ensemble, ensemble_curve, plot_ensemble_curve
from .record import Record


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Run(Record):
    """A run holds every member's predictions, on the host. ``measure`` and ``evaluate`` return one.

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
        epochs: what ``at`` takes: the checkpoints and the end of training. It is empty without checkpoints.
        steps: the same in steps, where the checkpoints were given in steps. Then ``at`` takes these.
        parameters: the trainable parameters of one member.
        engine: the engine that ran.
        passed_over: for each faster engine that did not run, why.
        identical_start: whether the model gives the same initial weights whatever the seed.
        seed, settings, provenance: the seed; the learner's and plan's settings; versions and device.
        modules: the trained modules, if they were asked for. They take normalised inputs; see ``ensemble``.
    """

    # These methods are defined, and documented, in the module of their analysis.
    variance_sources = analysis.variance_sources
    by = subgroups.by
    by_class = subgroups.by_class
    by_point = subgroups.by_point
    worst_points = subgroups.worst_points
    by_row = training_rows.by_row
    influence = training_rows.influence
    calibrated = calibrated
    calibration = calibration
    plot_reliability = plot_reliability
    ensemble = ensemble
    ensemble_curve = ensemble_curve
    plot_ensemble_curve = plot_ensemble_curve
    plot_history = plots.plot_history

    @property
    def losses(self) -> tuple[str, ...]:
        """The names of the decompositions that apply to the outputs. The first is the default."""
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

    def predict(self, x: Any) -> Tensor:
        """Return the kept modules' outputs ``(members, rows, outputs)``, computed on the device that trained them.

        ``x`` is in the form that ``Data`` was given, such as uint8 images or a data frame, and is normalised or
        encoded as the pool was.
        """
        if self.modules is None:
            raise ValueError(f"predict {NEEDS_MODULES}")
        if self._predict is None:
            raise ValueError(
                "predict needs the run's Data, which a file does not hold; call ensemble()(x) instead, or "
                "ensemble([i])(x) for member i"
            )
        return self._predict(x)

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
        return cls(**external.run_fields(outputs, target, output, class_dim, clusters, ignore_index))

    def _repr_html_(self) -> str:
        return analysis.notebook_table(self._predictions, repr(self))

    def __repr__(self) -> str:
        how = f", engine {self.engine!r}, train_error {self.train_error.mean():.4g}" if self.scope else ""
        members = "1 member" if self.members == 1 else f"{self.members} members"
        lines = [f"Run({members}, {self.outputs.shape[1]} points, {self.task}{how})"]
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


@dataclass(frozen=True, eq=False)
class Entry:
    """An entry is a grid point with a function that loads its run, or with the reason that it has none."""

    point: Mapping[str, Any]
    load: Callable[[], Run] | None
    failure: str | None = None
