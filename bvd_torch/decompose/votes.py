"""Hard votes: reading them, and counting their agreement without one-hot vectors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import inputs


def number_text(predictions: Any, target: Any) -> tuple[Any, Any]:
    """Number votes and labels jointly where both are text; leave anything else as it is."""
    if not (_is_text(predictions) and _is_text(target)):
        return predictions, target
    votes, labels = np.asarray(predictions, dtype=object), np.asarray(target, dtype=object)
    numbers: dict[str, int] = {}

    def number(values: np.ndarray, name: str, unit: str) -> np.ndarray:
        for position, value in enumerate(values.flat):
            if not isinstance(value, str):
                at = np.unravel_index(position, values.shape)[0]
                raise ValueError(f"{name} must be all text or all numbers, but {unit} {at} has {value!r}")
        flat = [numbers.setdefault(value, len(numbers)) for value in values.flat]
        return np.array(flat, dtype=np.int64).reshape(values.shape)

    if votes.ndim != 2 or labels.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"text must be votes (members, points) beside labels (points,), not {votes.shape} beside {labels.shape}"
        )
    return number(votes, "votes", "member"), number(labels, "labels", "point")


def _is_text(values: Any) -> bool:
    while isinstance(values, list | tuple) and values:
        values = values[0]
    if isinstance(values, Tensor):
        return False
    array = np.asarray(values)
    if array.dtype == object:
        return any(isinstance(value, str) for value in array.flat)
    return array.dtype.kind in "UT"


def check_whole(values: Tensor, rule: str) -> None:
    if values.is_floating_point() and (at := inputs.first_where(values != values.round())):
        raise ValueError(f"{rule}, but the entry at {at} is {values[at].item():g}")


def check_against_labels(votes: Tensor, labels: Tensor) -> None:
    """Labels may be any integers, but one like -100 beside class numbers is padding or another coding."""
    at = inputs.first_where(labels < 0)
    if at is None or votes.min() < 0 or ((labels.abs() == 1).all() and (votes == 1).all()):
        return
    raise ValueError(
        f"votes and labels must use the same classes, but no vote is negative and target holds "
        f"{labels[at].item()} at point {at[0]}"
    )


def check_against_distribution(votes: Tensor, classes: int) -> None:
    if at := inputs.first_where((votes < 0) | (votes >= classes)):
        raise ValueError(
            f"votes must be class numbers from 0 to {classes - 1}, as the target has {classes} classes, "
            f"but member {at[0]} votes {votes[at].item()} at point {at[1]}"
        )


def table_size(classes: int | None, members: int) -> int:
    """The rows of the table in which votes are counted, or 0 where it would dwarf the votes."""
    return classes if classes is not None and classes <= 32 * members else 0


def agreeing_pairs(votes: Tensor, classes: int | None) -> Tensor:
    """Σ_y count_y² at each point, for int64 votes ``(members, points)``.

    ``classes`` bounds the votes, which then start at 0, or is None where nothing is known.
    """
    members, points = votes.shape
    if rows := table_size(classes, members):
        one = torch.ones((), dtype=torch.int32, device=votes.device)
        counts = one.new_zeros(rows, points).scatter_add_(0, votes, one.expand_as(votes))
        return counts.gather(0, votes).sum(0)
    ordered = votes.T.contiguous().sort(1).values
    # A vote with r equal votes before it adds 2r + 1 to the square of its class's count.
    rank = torch.arange(members, device=votes.device)
    starts = torch.where(ordered != ordered.roll(1, 1), rank, 0).cummax(1).values
    return 2 * (rank - starts).sum(1) + members
