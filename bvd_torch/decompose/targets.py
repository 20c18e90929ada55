"""Reading targets and votes: for all members or for each, as numbers, text or distributions."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from torch import Tensor

from . import inputs

_NO_DISTRIBUTION = f". {inputs.COUNTS}. For votes and labels at each pixel or token, pass class_dim=None"


def choose(target: Any, repeats: Any, member_targets: Any) -> tuple[str, Any]:
    """Return the name and value of the one that is given. None is ever guessed from a shape."""
    options = (("target", target), ("repeats", repeats), ("member_targets", member_targets))
    given = [(name, value) for name, value in options if value is not None]
    if len(given) != 1:
        names = " and ".join(name for name, _ in given) or "none"
        raise ValueError(f"give one of target, repeats and member_targets, not {names}")
    return given[0]


def read(name: str, values: Tensor, predictions: Tensor) -> Tensor:
    """Check a target and put its points first. The labels of ``repeats``, or the members, come second."""
    values = inputs.to_device(values, predictions.device)
    shape = tuple(predictions.shape)
    inputs.check_predictions(predictions)
    if values.is_complex():
        raise ValueError(f"{name} must be real, not {values.dtype}")
    if name == "member_targets":
        if values.ndim > 3 or values.shape[:2] != shape[:2]:
            raise ValueError(f"member_targets must be (members, points), {shape[:2]}, not {tuple(values.shape)}")
        return values.transpose(0, 1)
    if values.ndim not in ((1, 2) if name == "target" else (2, 3)):
        layout = "(points,) or (points, outputs)" if name == "target" else "(points, labels)"
        raise ValueError(f"{name} must be {layout}, but has shape {tuple(values.shape)}")
    if len(values) != shape[1]:
        raise ValueError(f"{name} has {len(values)} points but predictions have {shape[1]} (shape {shape})")
    return values


def check_repeats(repeats: Tensor | None, unbiased: bool) -> None:
    if repeats is not None and repeats.shape[1] < 1 + unbiased:
        raise ValueError(f"repeats needs at least {1 + unbiased} labels a point, but has {repeats.shape[1]}")


def read_classes(name: str, values: Tensor, classes: int | None, validate: bool) -> Tensor:
    """Read labels as int64 ``(points, k)``, or a distribution as floats ``(points, classes)``."""
    if validate:
        inputs.check_finite(values, name)
    if name == "target" and values.ndim == 2 and values.shape[1] > 1:
        if classes is not None and values.shape[1] != classes:
            raise ValueError(f"target has {values.shape[1]} classes but predictions have {classes}")
        if validate:
            inputs.check_probabilities(values, "a target of shape (points, classes)", _NO_DISTRIBUTION)
        return values if values.is_floating_point() else values.float()
    if values.ndim == 3:
        raise ValueError(f"{name} must hold labels, and so have 2 axes and not 3")
    if validate:
        inputs.check_whole(values, f"{name} must hold whole-number labels")
        if classes is not None:
            inputs.check_labels(values.long(), classes, name)
    return values.long().reshape(len(values), -1)


def count_classes(scores: Tensor) -> int:
    if scores.ndim != 3 or scores.shape[2] < 2:
        raise ValueError(
            f"scores must be (members, points, classes) with at least 2 classes, but have shape "
            f"{tuple(scores.shape)}; give a single logit z as the two columns (0, z)"
        )
    return scores.shape[2]


def is_text(values: Any) -> bool:
    while isinstance(values, list | tuple) and values:
        values = values[0]
    if isinstance(values, Tensor | None):
        return False
    array = np.asarray(values)
    return any(isinstance(value, str) for value in array.flat) if array.dtype == object else array.dtype.kind in "UT"


def number_text(predictions: Any, target: Any, *, dense: bool) -> tuple[Any, Any]:
    """Number votes and labels alike where both are text; leave anything else as it is."""
    if not (is_text(predictions) and is_text(target)):
        return predictions, target
    if not dense and (shape := np.asarray(predictions, dtype=object).shape)[2:]:
        raise ValueError(f"text must be votes (members, points), but has shape {shape}")
    return number_each(predictions), number_each(target)


def number_each(texts: Any, name: str = "votes and labels") -> np.ndarray:
    """Hash each text to 52 bits, so that batches and processes number a class alike without a shared list."""
    values = np.asarray(texts, dtype=object)
    for at, value in np.ndenumerate(values):
        if not isinstance(value, str):
            raise ValueError(f"{name} must be all text or all numbers, but the entry at {at} is {value!r}")
    numbers = {text: int(hashlib.sha256(text.encode()).hexdigest()[:13], 16) for text in set(values.flat)}
    return np.array([numbers[text] for text in values.flat], dtype=np.int64).reshape(values.shape)


def check_against_labels(low: int, high: int, labels: Tensor) -> None:
    """Refuse a label like -100 beside votes that are class numbers: it is padding, or another coding."""
    at = inputs.first_where(labels < 0)
    if at is None or low < 0 or (low == high == 1 and (labels.abs() == 1).all()):
        return
    raise ValueError(
        f"votes and labels must use the same classes, but no vote is negative and a label is "
        f"{labels[at].item()} at point {at[0]}; if it marks padding, pass it as ignore_index"
    )


def refuse_outside(votes: Tensor, classes: int) -> None:
    if at := inputs.first_where((votes < 0) | (votes >= classes)):
        raise ValueError(
            f"votes must be class numbers from 0 to {classes - 1}, as the target has {classes} classes, "
            f"but member {at[0]} votes {votes[at].item()} at point {at[1]}"
        )
