"""A run's tables of its training rows: suspect labels, memorisation, and influence on the points."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._utils.arguments import check_choice, check_int
from ..decompose import training_rows
from ..decompose.spec import Predictions
from ..decompose.stats.groups import group_members
from ..decompose.training_rows import mean_where
from .calibration import class_probabilities
from .record import Pool, Record, check_known_outputs, has_logits, has_votes
from .subgroups import named, with_columns

if TYPE_CHECKING:
    from pandas import DataFrame

_RIVALS = 2  # the other classes whose probability is kept for each member and row


def scored_pool(run: Record, outputs: Tensor, labels: Tensor, columns: Tensor | None) -> Pool:
    """Reduce the members' outputs at the pool, whose labels and packed columns are given, to what ``by_row`` needs."""
    assert run._pool is not None
    pool = replace(run._pool, target=labels, columns=columns)
    if run.output == "scores":
        return pool
    if run.classes is None:
        return replace(pool, means=replace(run, outputs=outputs, target=labels)._predictions.means().clone())
    members = (replace(run, outputs=own[None], target=labels)._predictions for own in outputs)
    scores = [_class_scores(class_probabilities(member)[0], labels) for member in members]
    return replace(pool, **{name: torch.stack([own[name] for own in scores]) for name in scores[0]})


def _class_scores(probabilities: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Reduce one member's ``(rows, classes)`` to its part of a ``Pool``."""
    classes = probabilities.shape[1]
    others = probabilities.scatter(1, labels[:, None], -1.0).topk(min(_RIVALS, classes - 1))
    return {
        "label_probability": probabilities.gather(1, labels[:, None])[:, 0].float(),
        "correct": probabilities.argmax(1) == labels,
        "rivals": others.indices.to(torch.int16 if classes <= 2**15 else torch.int32),
        "rival_probability": others.values.half(),
    }


def by_row(run: Record) -> DataFrame:
    """List what the members say of each row of the pool. It needs ``predict_pool=True``.

    ``row`` is its number in the table or array, from 0. Among the members that did not train on it,
    ``label_probability`` is the mean probability of its ``label``, and ``suggested`` the most probable class. It is
    ``suspect`` if that is another class, and as probable as it is at its own rows. ``memorisation`` is the accuracy
    on the row of the members that trained on it, less that of the others.

    Regression has the others' mean ``prediction`` and its ``residual``, which is ``suspect`` beyond 3.5 robust
    standard deviations. Its ``memorisation`` is the fall in squared error. A value is NaN where no member can tell.
    """
    import pandas as pd

    _check_plan(run, "by_row")
    rows, pool = run.rows, run._pool
    if pool is None or pool.target is None:
        raise ValueError(
            "by_row needs the members' predictions at the pool, but this run has none; give measure or sweep "
            "predict_pool=True. They are kept for the end of training, not for earlier checkpoints"
        )
    check_known_outputs(run)
    labels = pool.target
    seen = _included(rows, len(labels))
    unseen = ~seen if pool.clusters is None else ~_included(pool.clusters[rows], len(labels))[:, pool.clusters]
    columns: dict[str, Any] = {
        "row": _numbers(pool, torch.arange(len(labels), device="cpu")),
        "label": named(run, labels),
    }
    if pool.means is None:
        columns |= _label_columns(run, pool, unseen)
        scores = pool.correct
    else:
        values = labels.view(len(labels), -1)
        residuals = values - mean_where(pool.means, unseen)
        columns["prediction"] = (values - residuals).view(labels.shape).tolist()
        columns["residual"] = residuals.view(labels.shape).tolist()
        columns["suspect"] = training_rows.outlying_residuals(residuals).numpy()
        scores = -(pool.means - values).square().sum(2)
    assert scores is not None
    gain, error = training_rows.memorisation(
        _by_sample(run, scores.float()), _by_sample(run, seen), _by_sample(run, unseen), accuracy=pool.means is None
    )
    columns |= {"memorisation": gain.numpy(), "memorisation_stderr": error.numpy()}
    return with_columns(pd.DataFrame(columns), pool.columns)


def _label_columns(run: Record, pool: Pool, unseen: Tensor) -> dict[str, Any]:
    """Judge each row's label by the members for which it is ``unseen``."""
    assert run.classes is not None and pool.target is not None and pool.label_probability is not None
    assert pool.rivals is not None and pool.rival_probability is not None
    classes = len(run.classes)
    own = mean_where(pool.label_probability, unseen)
    rival, probability = training_rows.leading_rival(pool.rivals, pool.rival_probability, unseen, classes)
    suggested = rival.where(probability > own, pool.target)
    return {
        "label_probability": own.numpy(),
        "suggested": named(run, suggested),
        "suspect": training_rows.suspect_labels(pool.target, own, rival, probability, classes).numpy(),
    }


def influence(run: Record, count: int = 20, *, score: str = "margin", false_discovery_rate: float = 0.05) -> DataFrame:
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
    import pandas as pd

    count = check_int(count, "count")
    rate, pool = false_discovery_rate, run._pool
    check_choice(score, "score", ("margin", "correct"))
    if not isinstance(rate, float) or not 0 < rate < 1:
        raise ValueError(f"false_discovery_rate must lie between 0 and 1, not {rate!r}")
    _check_plan(run, "influence")
    design = training_rows.Design(
        _by_sample(run, _included(run.rows, int(run.rows.max()) + 1)),
        None if run._levels else group_members(run.groups, run.members, False).partition,
    )
    scores = _by_sample(run, _point_scores(run._predictions, score))
    if pool is not None and pool.clusters is not None and len(pool.clusters.unique()) < len(pool.clusters):
        raise ValueError("influence cannot tell the rows of a cluster apart, since members draw whole clusters")
    units = "samples" if run._levels else "members"
    try:
        found = training_rows.influential_pairs(
            design, scores, None if run.mask is None else _by_sample(run, run.mask), rate
        )
    except training_rows.TooFewMembers as refusal:
        if math.isinf(refusal.factor):
            raise ValueError(f"influence needs {units} that differ in their rows, but this run's do not") from None
        raise ValueError(
            f"this run's {len(scores)} {units} are too few to tell a row's influence from noise among so many pairs of "
            f"a row and a point. A perfect effect needs about {math.ceil(len(scores) * refusal.factor)} {units}, and "
            "those of real models several times that"
        ) from None
    if run._plan == "Indices" or pool is None:  # an older file does not say whether its pool has clusters
        _check_not_in_folds(design.included)
    if not len(found.row):
        warnings.warn(f"no row's influence stands out from noise with {len(scores)} {units}; use more", stacklevel=2)
    top = found.influence.abs().argsort(descending=True, stable=True)[:count]
    columns = {name: values[top].numpy() for name, values in vars(found).items()}
    table = pd.DataFrame(columns | {"row": _numbers(pool, found.row[top])})
    if run.row_numbers is not None:
        table["point_row"] = run.row_numbers[found.point[top]].numpy()
        if pool is None:  # an older file knows only a row's place in the pool, not its number in the table
            table = table.rename(columns={"row": "place_in_pool"})
    table.attrs["found"] = len(found.row)
    return table


def _point_scores(run: Predictions, score: str) -> Tensor:
    """Return ``(members, points)``, higher where a member does better. Dense outputs give each item's mean."""
    counted = torch.ones_like(run.target, dtype=torch.bool)
    if run.ignore_index is not None:
        counted = run.target != run.ignore_index
    if has_votes(run):
        labels = run.target.where(counted, 0).round().long()[..., None]
        scores = torch.stack([_label_score(own, labels, score, has_logits(run)) for own in run.scores()])
    elif score == "correct":
        raise ValueError("score='correct' needs classes, but this run's task is regression")
    else:
        scores = -(run.means().reshape(-1, *run.target.shape) - run.target).square()
    sums = scores.where(counted, 0).reshape(len(scores), len(counted), -1).sum(2)
    summed_outputs = not has_votes(run) and run.outputs.ndim == 3
    return sums if summed_outputs else sums / counted.view(len(counted), -1).sum(1).clamp(min=1)


def _label_score(scores: Tensor, labels: Tensor, score: str, logits: bool) -> Tensor:
    """Score one member's ``(points, ..., classes)`` as ``influence`` describes."""
    if score == "correct":
        return (scores.argmax(-1) == labels[..., 0]).float()
    own = scores.gather(-1, labels)[..., 0]
    if not logits:
        return own
    # A class that a model rules out has a logit of minus infinity.
    return (own - scores.scatter(-1, labels, -math.inf).amax(-1)).nan_to_num(0.0, 100.0, -100.0)


def _check_plan(run: Record, what: str) -> None:
    """Refuse a run whose members' rows are unknown, or all the same."""
    if run._plan is None:
        raise ValueError(f"{what} needs each member's training rows, which are not known for models trained elsewhere")
    if run._plan == "Fixed":
        raise ValueError(f"{what} needs members that did not train on a row, but under Fixed all do; use Disjoint")


def _check_not_in_folds(included: Tensor) -> None:
    """Refuse rows that enter and leave together, each of which would be credited with the effect of all."""
    varying = included[:, included.any(0) & ~included.all(0)]
    if 2 * varying.unique(dim=1).shape[1] <= varying.shape[1]:
        raise ValueError(
            "influence needs training sets that are drawn at random, but most rows of this run are always drawn "
            "together with another, as in folds or clusters; use Disjoint"
        )


def _included(rows: Tensor, pool: int) -> Tensor:
    """Return ``(members, pool)``, true where a member trained on the row."""
    return rows.new_zeros(len(rows), pool, dtype=torch.bool).scatter_(1, rows, True)


def _by_sample(run: Record, values: Tensor) -> Tensor:
    """Merge the crossed members that share a sample of rows into one."""
    if not run._levels:
        return values
    samples = values.unflatten(0, (run._levels[0], -1))
    return samples[:, 0] if values.dtype == torch.bool else samples.mean(1)


def _numbers(pool: Pool | None, rows: Tensor) -> Any:
    """Turn places in the pool into the rows' numbers in the table, where the run knows those."""
    return (rows if pool is None or pool.row_numbers is None else pool.row_numbers[rows]).numpy()
