"""``bvd decompose``: the terms of predictions that were made elsewhere."""

from __future__ import annotations

import json
import sys
import warnings
from argparse import Namespace
from typing import Any

import numpy as np

from ..data.cells import spelt_twice
from ..data.io.delimited import TextOptions
from ..data.io.fields import as_texts, is_text
from ..data.io.predictions import Keys, SavedPredictions, read_predictions
from ..data.labels import task_of_numbers
from ..decompose import inputs
from ..decompose.spec import get_loss
from ..decompose.stats.jackknife import NoErrorBar
from ..decompose.terms import TERMS, Decomposition
from .report import decomposition_of


def run(arguments: Namespace) -> int:
    saved = _read(arguments)
    predictions = saved.predictions
    target = _number_labels(saved)
    _check_alike(predictions, target)
    name, options = decomposition_of(arguments)
    if arguments.from_logits and name not in (None, "squared"):
        raise ValueError("--from-logits applies to --loss squared; the others take logits as they are")
    name = name or ("squared" if arguments.from_logits else _default_loss(predictions, target))
    if name == "squared" and predictions.ndim == 3:
        options["from_logits"] = _from_logits(predictions, target, arguments.from_logits)
    elif arguments.from_logits:
        raise ValueError(f"--from-logits needs scores (members, points, classes), not shape {predictions.shape}")
    elif arguments.from_logits is False and name != "squared":
        warnings.warn(f"--no-from-logits has no effect on {name.replace('_', '-')} loss", stacklevel=1)

    terms = get_loss(name).function(predictions, target, **options)
    members, points = predictions.shape[:2]
    outputs = f", {predictions.shape[2]:,} outputs" if predictions.ndim == 3 else ""
    summary = f"{members:,} members, {points:,} points{outputs}; {name.replace('_', '-')} loss"
    print(*saved.notes, summary, sep="\n", file=sys.stderr)
    facts = {"decomposition": name, **options, "members": members, "points": points}
    print(json.dumps(facts | _as_json(terms)) if arguments.json else _as_text(terms))
    return 0


def _read(arguments: Namespace) -> SavedPredictions:
    predictions = arguments.predictions.expanduser()
    target = arguments.target.expanduser()
    if not any(map(is_text, [predictions, target, *predictions.glob("*")])):
        for flag in ("header", "separator", "decimal", "encoding", "totals"):
            if getattr(arguments, flag) is not None:
                warnings.warn(f"--{flag} has no effect, as none of the files is text", stacklevel=1)
    keys = Keys(arguments.key, arguments.target_key, arguments.id, arguments.no_id)
    options = TextOptions(arguments.header, arguments.separator, arguments.decimal, arguments.encoding)
    return read_predictions(predictions, target, keys, options, arguments.totals)


def _as_json(terms: Decomposition) -> dict[str, Any]:
    found: dict[str, Any] = dict(terms.as_dict())
    try:
        errors = terms.stderr
        bounds = terms.interval()
        found["stderr"] = {term: float(getattr(errors, term)) for term in TERMS}
        found["interval"] = {term: getattr(bounds, term) for term in TERMS}
        found["too_narrow"] = bounds.too_narrow
    except NoErrorBar as refusal:
        found |= {"stderr": None, "interval": None, "caveat": str(refusal)}
    return found | {"noise_known": terms.noise_known}


def _as_text(terms: Decomposition) -> str:
    try:
        return f"{terms}\nstandard errors: {terms.stderr}\n95% intervals: {terms.interval()}"
    except NoErrorBar as refusal:
        return f"{terms}\n{refusal}"


def _number_labels(saved: SavedPredictions) -> np.ndarray:
    """Where the members' columns are named after the classes, the labels as positions among those."""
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
    if not votes <= labels and (pair := spelt_twice(sorted(votes | labels))):
        raise ValueError(f"votes and labels must name classes alike, but they include both {pair}")


def _default_loss(predictions: np.ndarray, target: np.ndarray) -> str:
    if predictions.dtype.kind in "OU":
        return "zero_one"
    if predictions.ndim == 3 and predictions.shape[2] > 1:
        return "zero_one" if target.size == len(target) else "squared"
    if not all((values == values.round()).all() for values in (target, predictions) if values.dtype.kind == "f"):
        if np.isin(target, (0, 1)).all() and (predictions.min() < -1 or predictions.max() > 2):
            raise ValueError(
                f"the target is 0 or 1, but the predictions range from {predictions.min():.3g} to "
                f"{predictions.max():.3g}, as logits do; pass --loss binary-cross-entropy for logits, or --loss "
                "squared to use them as they are"
            )
        return "squared"
    # The predictions are whole numbers too, so gaps between the labels are no sign of a regression.
    ranks = np.unique(target, return_inverse=True)[1]
    task_of_numbers(ranks, "the target", "--loss zero-one or --loss squared")
    return "zero_one"


def _from_logits(predictions: np.ndarray, target: np.ndarray, said: bool | None) -> bool:
    if said is not None or predictions.shape[2] == 1:
        return bool(said)
    labels = target.size == len(target)
    if not labels and inputs.improper_row(inputs.as_tensor(target, "target").double()):
        return False
    if fault := inputs.improper_row(inputs.as_tensor(predictions[:1], "predictions")):
        raise ValueError(
            f"the target is {'class labels' if labels else 'one-hot labels or class probabilities'} but the "
            f"predictions are not probabilities ({fault}); pass --from-logits to take their softmax, or "
            "--no-from-logits to use them as they are"
        )
    return False
