"""Reading hard votes: text, and class numbers that do not fit the labels."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
from torch import Tensor

from . import inputs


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
    """A 52-bit hash of each text, so that batches and processes number a class alike without a shared list."""
    values = np.asarray(texts, dtype=object)
    for at, value in np.ndenumerate(values):
        if not isinstance(value, str):
            raise ValueError(f"{name} must be all text or all numbers, but the entry at {at} is {value!r}")
    numbers = {text: int(hashlib.sha256(text.encode()).hexdigest()[:13], 16) for text in set(values.flat)}
    return np.array([numbers[text] for text in values.flat], dtype=np.int64).reshape(values.shape)


def check_against_labels(low: int, high: int, labels: Tensor) -> None:
    """Labels may be any integers, but one like -100 beside class numbers is padding or another coding."""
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
