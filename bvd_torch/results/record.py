"""The parts of a run besides its outputs: checkpoints, further evaluation sets, and the pool."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..data import Data
from ..data.eval_sets import EvalSet
from ..decompose.spec import Predictions


@dataclass(frozen=True, eq=False)
class Checkpoints:
    """For each of ``epochs`` but the last, which is the end of training: ``outputs``
    ``(members, checkpoints, points, outputs)`` and ``train_error`` ``(members, checkpoints)``.

    ``steps`` goes with ``epochs``, where the checkpoints were given in steps.
    """

    epochs: tuple[float, ...]
    outputs: Tensor
    train_error: Tensor
    steps: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation:
    """The fields of ``Run`` that depend on the points.

    ``checkpoint_outputs`` are those of its ``Checkpoints``. A set that was added after training has none.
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
        """Return the fields of a ``Run`` at these points, but for its checkpoints."""
        names = ("outputs", "target", "clusters", "row_numbers")
        return {name: getattr(self, name) for name in names} | {"_columns": self.columns}

    def at(self, checkpoint: int) -> Evaluation:
        """Return the set at a checkpoint, given by its position. The one after the last is the end of training."""
        earlier = self.checkpoint_outputs
        if earlier is None or checkpoint == earlier.shape[1]:
            return replace(self, checkpoint_outputs=None)
        return replace(self, outputs=earlier[:, checkpoint].contiguous(), checkpoint_outputs=None)


def fields_at(data: Data, outputs: Tensor, checkpoints: Checkpoints | None = None) -> dict[str, Any]:
    """Return the fields of a ``Run`` that depend on the points, from the outputs at all of the data's sets in turn."""
    evaluations = []
    start = 0
    for own in (data._points, *data.eval_sets.values()):
        at = slice(start, start + len(own.y))
        earlier = None if checkpoints is None else checkpoints.outputs[:, :, at]
        evaluations.append(Evaluation.of(own, outputs[:, at], earlier))
        start = at.stop
    main, *others = evaluations
    if checkpoints is not None and main.checkpoint_outputs is not None:
        checkpoints = replace(checkpoints, outputs=main.checkpoint_outputs)
    further = dict(zip(data.eval_sets, others, strict=True))
    truth = {"expected": data.expected, "noise": data.noise}
    return main.run_fields() | truth | {"_evaluations": further, "_checkpoints": checkpoints}


def join_evaluations(parts: Sequence[tuple[Evaluation, slice]]) -> Evaluation:
    """Join some members of each part."""
    outputs = torch.cat([own.outputs[members] for own, members in parts])
    earlier = [own.checkpoint_outputs[members] for own, members in parts if own.checkpoint_outputs is not None]
    complete = len(earlier) == len(parts)
    return replace(parts[0][0], outputs=outputs, checkpoint_outputs=torch.cat(earlier) if complete else None)


_MEMBER_FIELDS = ("label_probability", "correct", "rivals", "rival_probability", "means")
_RIVALS = 2


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool:
    """A run's pool. The fields from ``target`` on are there only with ``predict_pool``.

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
        return Pool(row_numbers=self.row_numbers, clusters=self.clusters)


def class_scores(probabilities: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Reduce one member's ``(rows, classes)`` to its part of a ``Pool``."""
    classes = probabilities.shape[1]
    others = probabilities.scatter(1, labels[:, None], -1.0).topk(min(_RIVALS, classes - 1))
    return {
        "label_probability": probabilities.gather(1, labels[:, None])[:, 0].float(),
        "correct": probabilities.argmax(1) == labels,
        "rivals": others.indices.to(torch.int16 if classes <= 2**15 else torch.int32),
        "rival_probability": others.values.half(),
    }


def join_pools(parts: Sequence[tuple[Pool | None, slice]]) -> Pool | None:
    """Join some members of each part. The result has scores only if every part has them."""
    known = [pool for pool, _ in parts if pool is not None]
    if len(known) < len(parts) or not all(pool.scored for pool in known):
        return known[0].without_scores() if known else None
    joined = {
        name: torch.cat([getattr(pool, name)[members] for pool, members in parts])
        for name in _MEMBER_FIELDS
        if getattr(known[0], name) is not None
    }
    return replace(known[0], **joined)


_UNKNOWN_OUTPUTS = (
    "the outputs may not be logits, as the model returns probabilities or its loss changes when a constant is added "
    'to them; say what they are with output="logits", "probabilities" or "values" on Net or Custom'
)


def as_logits(probabilities: Tensor, target: Tensor) -> tuple[Tensor, str]:
    """Return the logits of probabilities, and which kind they are: over classes, or one for each binary label.

    A sigmoid rounds to 1 already at a logit of 17, so a binary 0 or 1 is taken as the nearest number that is neither.
    """
    if probabilities[0].numel() == target.numel():
        limits = torch.finfo(probabilities.dtype)
        return probabilities.clamp(limits.tiny, 1 - limits.eps / 2).logit(), "binary_logits"
    return probabilities.log(), "logits"


def has_logits(run: Predictions) -> bool:
    return run.output in ("logits", "binary_logits")


def has_votes(run: Predictions) -> bool:
    return run.task == "classification" or run.output == "binary_logits"


def check_known_outputs(run: Predictions) -> None:
    """Refuse outputs of which only the argmax has a known meaning."""
    if run.output == "scores":
        raise ValueError(_UNKNOWN_OUTPUTS)


def class_probabilities(run: Predictions) -> Tensor:
    """Return each class's probability, along the last axis. Values are cut off at 0, and scaled to sum to 1."""
    check_known_outputs(run)
    if has_logits(run):
        return run.scores().softmax(-1)
    shares = run.outputs.clamp(min=torch.finfo(run.outputs.dtype).tiny)
    return shares / shares.sum(-1, keepdim=True)
