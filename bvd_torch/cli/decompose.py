"""``bvd decompose``: the terms of predictions that were made elsewhere."""

from __future__ import annotations

import json
import math
import re
import sys
import warnings
from argparse import Namespace
from typing import Any

import numpy as np
import torch

from ..data.cells import spelt_twice
from ..data.io.delimited import TextOptions
from ..data.io.fields import as_texts, is_text
from ..data.io.predictions import Keys, SavedPredictions, read_predictions
from ..data.labels import task_of_numbers
from ..decompose import inputs
from ..decompose.call import Layout, layout_of
from ..decompose.spec import get_loss
from ..decompose.stats.jackknife import NoErrorBar
from ..decompose.terms import TERMS, Decomposition
from .report import decomposition_of

# The option by which each loss tells logits, or log rates, from what they predict.
_FROM_LOGITS = {"cross_entropy": "from_logits", "binary_cross_entropy": "from_logits", "poisson": "log_input"}


def run(arguments: Namespace) -> int:
    """Print the terms to stdout, and to stderr what was taken for what."""
    saved = _read(arguments)
    predictions = saved.predictions
    target = _number_labels(saved)
    _check_alike(predictions, target)
    layout = layout_of(torch.empty(predictions.shape, device="meta"), arguments.class_dim)
    name, options = _choose_loss(arguments, predictions, target, layout)
    try:
        terms = get_loss(name).function(predictions, target, clusters=saved.clusters, **options)
    except ValueError as error:  # its advice names an option, which here is a flag
        message = re.sub(r"(from_logits|log_input)=True", "--from-logits", str(error))
        raise ValueError(re.sub(r"(from_logits|log_input)=False", "--no-from-logits", message)) from error

    members = len(predictions)
    points = math.prod(layout.points)
    sizes = [f"{members:,} members", f"{points:,} points"]
    if layout.class_dim is not None:
        sizes.append(f"{predictions.shape[layout.class_dim]:,} outputs")
    if saved.clusters is not None:
        sizes.append(f"{saved.clusters.max() + 1:,} clusters")
    print(*saved.notes, f"{', '.join(sizes)}; {name.replace('_', '-')} loss", sep="\n", file=sys.stderr)
    facts = {"decomposition": name, "estimator": terms.estimator, **options, "members": members, "points": points}
    print(json.dumps(facts | _as_json(terms)) if arguments.json else _as_text(terms))
    return 0


def _read(arguments: Namespace) -> SavedPredictions:
    predictions = arguments.predictions.expanduser()
    target = arguments.target.expanduser()
    if not any(map(is_text, [predictions, target, *predictions.glob("*")])):
        for flag in ("header", "separator", "decimal", "encoding", "totals"):
            if getattr(arguments, flag) is not None:
                warnings.warn(f"--{flag} has no effect, as none of the files is text", stacklevel=1)
    keys = Keys(arguments.key, arguments.target_key, arguments.id, arguments.no_id, arguments.clusters)
    options = TextOptions(arguments.header, arguments.separator, arguments.decimal, arguments.encoding)
    return read_predictions(predictions, target, keys, options, arguments.totals)


def _as_json(terms: Decomposition) -> dict[str, Any]:
    found: dict[str, Any] = dict(terms.as_dict())
    try:
        errors = terms.stderr
        bounds = terms.interval()
        found["stderr"] = {term: _finite(getattr(errors, term)) for term in TERMS}
        found["interval"] = {term: list(map(_finite, getattr(bounds, term))) for term in TERMS}
        found["too_narrow"] = bounds.too_narrow
    except NoErrorBar as refusal:
        found |= {"stderr": None, "interval": None, "caveat": str(refusal)}
    return found | {"noise_known": terms.noise_known}


def _finite(number: Any) -> float | None:
    """Return None for an infinity, which JSON lacks."""
    return float(number) if math.isfinite(number) else None


def _as_text(terms: Decomposition) -> str:
    try:
        return f"{terms}\nstandard errors: {terms.stderr}\n95% intervals: {terms.interval()}"
    except NoErrorBar as refusal:
        return f"{terms}\n{refusal}"


def _number_labels(saved: SavedPredictions) -> np.ndarray:
    """Number the labels by the members' columns, where those are named after the classes."""
    if len(saved.outputs) < 2 or saved.target.ndim != 1:
        return saved.target
    labels = as_texts(saved.target)
    without_prefix = [name.partition("_")[2] for name in saved.outputs]  # as in prob_cat, prob_dog
    for names in (saved.outputs, without_prefix):
        positions = {name: position for position, name in enumerate(names)}
        if len(positions) == len(names) and positions.keys() >= set(labels):
            saved.notes.append("the labels are matched with the names of the members' columns")
            return np.array([positions[label] for label in labels])
    return saved.target


def _check_alike(predictions: np.ndarray, target: np.ndarray) -> None:
    """Refuse predictions for other points than the target's, and votes that name its classes in another way."""
    if predictions.ndim < 2 or target.ndim == 0 or predictions.shape[1] != len(target):
        raise ValueError(
            f"the predictions have shape {predictions.shape}, read as (members, points[, outputs]), but the target "
            f"has shape {target.shape}. An array has the members first, and a CSV file a row for each point; say "
            "whether CSV files have a header with --header or --no-header"
        )
    if len(predictions) < 2:
        raise ValueError("bias and variance need at least 2 members, but the predictions have 1")
    words = [values.dtype.kind in "OU" for values in (predictions, target)]
    if not any(words):
        return
    votes = set(map(str, predictions.flat))
    labels = set(map(str, target.flat))
    if not all(words) or votes.isdisjoint(labels):
        raise ValueError(
            f"votes and labels must name classes alike, but the votes include {min(votes)!r} and the labels "
            f"{min(labels)!r}"
        )
    if votes <= labels:
        return
    if pair := spelt_twice(sorted(votes | labels)):
        raise ValueError(f"votes and labels must name classes alike, but they include both {pair}")
    unknown = ~np.isin(predictions, list(labels)).reshape(len(predictions), -1)
    if unknown.all(1).any():
        member = unknown.all(1).argmax()
        raise ValueError(
            f"member {member} never votes for a class of the target, but for {predictions[member].item(0)!r}; "
            "name the columns of predictions with --key"
        )
    example = min(votes - labels)
    warnings.warn(f"{unknown.sum():,} vote(s), such as {example!r}, are for no class of the target", stacklevel=1)


def _choose_loss(
    arguments: Namespace, predictions: np.ndarray, target: np.ndarray, layout: Layout
) -> tuple[str, dict[str, Any]]:
    """Return the loss's name and options, from the flags or else from the predictions."""
    name, options = decomposition_of(arguments)
    if arguments.class_dim != -1:
        options["class_dim"] = arguments.class_dim
    if (ignored := arguments.ignore_index) is not None:
        options["ignore_index"] = ignored
        if target.dtype.kind in "OU" or not (target == ignored).any():
            warnings.warn(f"--ignore-index has no effect, as no target is {ignored}", stacklevel=1)
    scores = None
    if layout.class_dim is not None and predictions.shape[layout.class_dim] > 1:
        scores = np.moveaxis(predictions, layout.class_dim, -1)
        if target.shape == predictions.shape[1:]:
            target = np.moveaxis(target, layout.class_dim - 1, -1)
        if target.shape == scores.shape[1:]:
            _check_not_counts(scores, target, named=name is not None)

    from_logits = arguments.from_logits
    if name is None and not from_logits:
        counted = target if ignored is None else target[target != ignored]
        name = _loss_of_numbers(predictions, counted) if scores is None else _loss_of_scores(scores, target)
    name = name or "squared"
    if name == "squared" and scores is not None:
        if from_logits is None:
            _check_not_logits(scores, target)
        options["from_logits"] = bool(from_logits)
    elif name == "squared":
        if from_logits:
            raise ValueError(f"--from-logits needs scores (members, points, classes), not shape {predictions.shape}")
    elif from_logits is not None and name in _FROM_LOGITS:
        options[_FROM_LOGITS[name]] = from_logits
    elif from_logits is not None:
        loss = name.replace("_", "-")
        warnings.warn(f"--from-logits and --no-from-logits have no effect on {loss} loss", stacklevel=1)
    return name, options


def _loss_of_numbers(predictions: np.ndarray, target: np.ndarray) -> str:
    """Choose the loss for one prediction a point."""
    if predictions.dtype.kind in "OU":
        return "zero_one"
    if all((values == values.round()).all() for values in (target, predictions) if values.dtype.kind == "f"):
        # The predictions are whole numbers too, so gaps between the labels are no sign of a regression.
        ranks = np.unique(target, return_inverse=True)[1].ravel()
        task_of_numbers(ranks, "the target", "--loss zero-one or --loss squared")
        return "zero_one"
    if np.isin(target, (0, 1)).all() and (predictions.min() < -1 or predictions.max() > 2):
        raise ValueError(
            f"the target is 0 or 1, but the predictions range from {predictions.min():.3g} to "
            f"{predictions.max():.3g}, as logits do; pass --loss binary-cross-entropy for logits, or --loss "
            "squared to use them as they are"
        )
    return "squared"


def _loss_of_scores(scores: np.ndarray, target: np.ndarray) -> str:
    """Choose the loss for ``scores``, which have their classes or outputs last."""
    if scores.dtype.kind in "OU" or (scores.ndim > 3 and scores.dtype.kind in "biu"):
        raise ValueError(f"predictions of shape {scores.shape} hold classes, not scores; pass --class-dim none")
    return "zero_one" if target.size == scores[0, ..., 0].size else "squared"


def _check_not_counts(scores: np.ndarray, target: np.ndarray, *, named: bool) -> None:
    """Refuse annotators' votes for each class, unless a ``named`` loss takes them for values to predict."""
    if target.dtype.kind not in "iuf" or scores.dtype.kind != "f":
        return
    if (target % 1).any() or target.min() < 0 or target.max() < 2:
        return
    probabilities = scores.min() >= 0 and np.allclose(scores.sum(-1), 1, atol=0.02)
    if probabilities or (not named and np.ptp(target.sum(-1)) == 0):
        otherwise = "" if probabilities else ", or pass --loss squared if they are values to predict"
        raise ValueError(
            f"the target holds whole numbers up to {target.max():g} for each class, like counts of annotators' votes; "
            f"divide each row by its sum{otherwise}"
        )


def _check_not_logits(scores: np.ndarray, target: np.ndarray) -> None:
    """Refuse scores that are no probabilities, beside labels or a distribution over classes."""

    def improper(rows: np.ndarray) -> str | None:
        return inputs.improper_row(inputs.as_tensor(rows, "predictions").flatten(1, -2))

    labels = target.size == scores[0, ..., 0].size
    if not labels and (target.shape != scores.shape[1:] or improper(target[None].astype(float))):
        return
    if fault := improper(scores[:1]):
        raise ValueError(
            f"the target is {'class labels' if labels else 'one-hot labels or class probabilities'} but the "
            f"predictions are not probabilities ({fault}); pass --from-logits to take their softmax, or "
            "--no-from-logits to use them as they are"
        )
