"""The loss of ``bvd decompose``, from its flags or else from the predictions."""

from __future__ import annotations

import warnings
from argparse import Namespace
from typing import Any

import numpy as np

from ..data.labels import task_of_numbers
from ..decompose import inputs
from ..decompose.call import Layout
from .report import decomposition_of

# The option by which each loss tells logits, or log rates, from what they predict.
_FROM_LOGITS = {"cross_entropy": "from_logits", "binary_cross_entropy": "from_logits", "poisson": "log_input"}


def choose_loss(
    arguments: Namespace, predictions: np.ndarray, target: np.ndarray, layout: Layout
) -> tuple[str, dict[str, Any]]:
    """Its name, and the options of its function."""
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

    if scores is not None and target.shape == scores.shape[1:]:
        _check_not_counts(scores, target, named=name is not None)
    if name is None and not arguments.from_logits:
        counted = target if ignored is None else target[target != ignored]
        name = _loss_of_numbers(predictions, counted) if scores is None else _loss_of_scores(scores, target)
    name = name or "squared"
    if name == "squared" and scores is not None:
        if arguments.from_logits is None:
            _check_not_logits(scores, target)
        options["from_logits"] = bool(arguments.from_logits)
    elif arguments.from_logits is not None and name in _FROM_LOGITS:
        options[_FROM_LOGITS[name]] = arguments.from_logits
    elif arguments.from_logits and name == "squared":
        raise ValueError(f"--from-logits needs scores (members, points, classes), not shape {predictions.shape}")
    elif arguments.from_logits is not None and name != "squared":
        warnings.warn(
            f"--from-logits and --no-from-logits have no effect on {name.replace('_', '-')} loss", stacklevel=1
        )
    return name, options


def _loss_of_numbers(predictions: np.ndarray, target: np.ndarray) -> str:
    """For one prediction a point."""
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
    """``scores`` has its classes or outputs last."""
    if scores.dtype.kind in "OU" or (scores.ndim > 3 and scores.dtype.kind in "biu"):
        raise ValueError(f"predictions of shape {scores.shape} hold classes, not scores; pass --class-dim none")
    return "zero_one" if target.size == scores[0, ..., 0].size else "squared"


def _check_not_counts(scores: np.ndarray, target: np.ndarray, *, named: bool) -> None:
    """Refuse annotators' votes for each class, unless a ``named`` loss takes them for values to predict."""
    if (
        target.dtype.kind not in "iuf"
        or scores.dtype.kind != "f"
        or (target % 1).any()
        or target.min() < 0
        or target.max() < 2
    ):
        return
    probabilities = scores.min() >= 0 and np.allclose(scores.sum(-1), 1, atol=0.02)
    if probabilities or (not named and np.ptp(target.sum(-1)) == 0):
        raise ValueError(
            f"the target holds whole numbers up to {target.max():g} for each class, like counts of annotators' votes; "
            "divide each row by its sum"
            + ", or pass --loss squared if they are values to predict"
            * (not probabilities)
        )


def _check_not_logits(scores: np.ndarray, target: np.ndarray) -> None:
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
