"""``bvd decompose``: the terms of predictions that were made elsewhere."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from typing import Any

import numpy as np

from ..data.cells import spelt_twice
from ..data.io.predictions import Options, read_predictions, read_target
from ..data.labels import task_of_numbers
from ..decompose import inputs
from ..decompose.spec import get_loss
from ..decompose.stats.jackknife import NoErrorBar
from ..decompose.terms import TERMS
from .report import decomposition_of


def run(arguments: Namespace) -> int:
    how = Options(arguments.header, arguments.separator, arguments.decimal, arguments.encoding)
    paths = arguments.predictions.expanduser(), arguments.target.expanduser()
    predictions = read_predictions(paths[0], arguments.key, how, skip=paths[1])
    target = read_target(paths[1], arguments.target_key, how)
    predictions, target = _match(predictions, target)
    name, options = decomposition_of(arguments)
    if arguments.from_logits and name not in (None, "squared"):
        raise ValueError("--from-logits applies to --loss squared; the others take logits as they are")
    name = name or ("squared" if arguments.from_logits else _usual_loss(predictions, target))
    if name == "squared" and predictions.ndim == 3:
        options["from_logits"] = _from_logits(predictions, target, arguments.from_logits)
    elif arguments.from_logits:
        raise ValueError(f"--from-logits needs scores (members, points, classes), not shape {predictions.shape}")

    terms = get_loss(name).function(predictions, target, **options)
    members, points = predictions.shape[:2]
    outputs = f", {predictions.shape[2]:,} outputs" if predictions.ndim == 3 else ""
    print(f"{members:,} members, {points:,} points{outputs}; {name.replace('_', '-')} loss", file=sys.stderr)
    found: dict[str, Any] = {"decomposition": name, **options, "members": members, "points": points, **terms.as_dict()}
    try:
        errors, bounds = terms.stderr, terms.interval()
        found["stderr"] = {term: float(getattr(errors, term)) for term in TERMS}
        found |= {"interval": {term: getattr(bounds, term) for term in TERMS}, "too_narrow": bounds.too_narrow}
        bars = f"standard errors: {errors}\n95% intervals: {bounds}"
    except NoErrorBar as refusal:
        found |= {"stderr": None, "interval": None, "caveat": (bars := str(refusal))}
    print(json.dumps(found | {"noise_known": terms.noise_known}) if arguments.json else f"{terms}\n{bars}")
    return 0


def _match(predictions: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if predictions.ndim < 2 or target.ndim == 0 or predictions.shape[1] != len(target):
        raise ValueError(
            f"the predictions have shape {predictions.shape}, read as (members, points[, outputs]), but the target "
            f"has shape {target.shape}. An array has the members first, and a CSV file a row for each point; say "
            "whether CSV files have a header with --header or --no-header"
        )
    if len(predictions) < 2:
        raise ValueError("bias and variance need at least 2 members, but the predictions have 1")
    words = [values.dtype.kind in "OU" for values in (predictions, target)]
    if any(words):
        ours, theirs = (set(map(str, values.flat)) for values in (predictions, target))
        if not all(words) or ours.isdisjoint(theirs):
            raise ValueError(
                f"votes and labels must name classes alike, but the votes include {min(ours)!r} and the labels "
                f"{min(theirs)!r}"
            )
        if not ours <= theirs and (pair := spelt_twice(sorted(ours | theirs))):
            raise ValueError(f"votes and labels must name classes alike, but they include both {pair}")
    return predictions, target


def _usual_loss(predictions: np.ndarray, target: np.ndarray) -> str:
    if predictions.dtype.kind in "OU":
        return "zero_one"
    if predictions.ndim == 3 and predictions.shape[2] > 1:
        return "zero_one" if target.size == len(target) else "squared"
    if not all((values == values.round()).all() for values in (target, predictions) if values.dtype.kind == "f"):
        return "squared"
    # The predictions are whole numbers too, so gaps between the labels are no sign of a regression.
    ranks = np.unique(target, return_inverse=True)[1]
    task_of_numbers(ranks, "the target", "--loss zero-one or --loss squared")
    return "zero_one"


def _from_logits(predictions: np.ndarray, target: np.ndarray, said: bool | None) -> bool:
    labels = predictions.shape[2] > 1 and target.size == len(target)
    if said is None and labels and (fault := inputs.improper_row(inputs.as_tensor(predictions[:1], "predictions"))):
        raise ValueError(
            f"the target is class labels but the predictions are not probabilities ({fault}); pass --from-logits to "
            "take their softmax, or --no-from-logits to use them as they are"
        )
    return bool(said)
