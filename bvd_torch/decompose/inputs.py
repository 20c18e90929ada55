"""Conversion and checks of what callers pass to the tensor functions: predictions, targets and text."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

COUNTS = "If it counts annotators' votes for each class, divide each row of counts by its sum"


def as_tensor(values: Any, name: str) -> Tensor:
    """Convert an array, data frame or nested list to a tensor, reading it by position."""
    if isinstance(values, Tensor):
        return values
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            return torch.stack(list(values))
        array = np.asarray(values)
        if array.dtype == object:
            array = np.asarray(array.tolist())
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"the rows of {name} must all have one shape: {error}") from error
    if array.dtype.kind not in "biuf":
        example = f", such as {array.ravel()[:1].tolist()[0]!r}" if array.size else ""
        raise ValueError(f"{name} must hold numbers, but holds values of type {array.dtype}{example}")
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)  # torch can do little with its wide unsigned types
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Move values to a device. Apple's MPS has no float64, so there it becomes float32."""
    narrows = device.type == "mps" and values.dtype == torch.float64
    return values.to(device, torch.float32 if narrows else values.dtype)


def working_dtype(*tensors: Tensor) -> torch.dtype:
    """Choose float32 where the floating inputs are no wider, and float64 for wider ones or integers alone."""
    floats = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    wide = not floats or torch.float64 in floats
    return widest_dtype(tensors[0]) if wide else torch.float32


def widest_dtype(like: Tensor) -> torch.dtype:
    return torch.float32 if like.device.type == "mps" else torch.float64


def is_text(values: Any) -> bool:
    while isinstance(values, list | tuple) and values:
        values = values[0]
    if isinstance(values, Tensor | None):
        return False
    array = np.asarray(values)
    return any(isinstance(value, str) for value in array.flat) if array.dtype == object else array.dtype.kind in "UT"


def number_text(texts: Any, name: str = "votes and labels") -> np.ndarray:
    """Hash each text to 52 bits, so that batches and processes number a class alike without a shared list."""
    values = np.asarray(texts, dtype=object)
    for at, value in np.ndenumerate(values):
        if not isinstance(value, str):
            raise ValueError(f"{name} must be all text or all numbers, but the entry at {at} is {value!r}")
    numbers = {text: int(hashlib.sha256(text.encode()).hexdigest()[:13], 16) for text in set(values.flat)}
    return np.array([numbers[text] for text in values.flat], dtype=np.int64).reshape(values.shape)


def is_finite(scalar: Tensor) -> bool:
    """Test a scalar on the host, as torch's ``isfinite`` is several operations."""
    return math.isfinite(scalar.item())


def first_where(mask: Tensor) -> tuple[int, ...] | None:
    """Return the index of the first true entry, if there is one."""
    return tuple(mask.nonzero()[0].tolist()) if mask.any() else None


def name_members(members: Sequence[int]) -> str:
    """Write ``member 3`` or ``members 3, 7``, shortened when there are many."""
    more = f" and {len(members) - 20} more" if len(members) > 20 else ""
    return f"member{'s' if len(members) > 1 else ''} {', '.join(map(str, members[:20]))}{more}"


class NotFinite(ValueError):
    """The predictions of some members hold NaN or infinity. Its argument lists them."""

    def __str__(self) -> str:
        return f"predictions must be finite, but those of {name_members(self.args[0])} hold NaN or infinity"


def finite_members(outputs: Tensor) -> Tensor:
    """Tell for each member whether all its outputs are finite, with no temporary of their size."""
    return outputs.flatten(1).amax(1).isfinite() & outputs.flatten(1).amin(1).isfinite()


def check_members_finite(predictions: Tensor, *, logits: bool = False) -> None:
    """Refuse NaN and infinity by member. A logit may be -inf, which rules out its class."""
    values = predictions.detach()
    if not values.is_floating_point() or (is_finite(values.amax()) and is_finite(values.amin())):
        return
    finite = finite_members(values.amax(-1) if logits else values)
    if not finite.all():
        raise NotFinite((~finite).nonzero().flatten().tolist())


def check_whole(values: Tensor, rule: str) -> None:
    if values.is_floating_point() and (at := first_where(values != values.round())):
        raise ValueError(f"{rule}, but the entry at {at} is {values[at].item():g}")


def check_finite(values: Tensor, name: str, unit: str = "point") -> None:
    if values.is_floating_point() and not is_finite(values.sum()) and (at := first_where(~values.isfinite())):
        raise ValueError(f"{name} must be finite, but holds {values[at].item()} at {unit} {at[0]}")


def check_not_negative(values: Tensor, name: str) -> None:
    if is_finite(values.sqrt().sum()):
        return
    check_finite(values, name)
    if at := first_where(values < 0):
        raise ValueError(f"{name} must not be negative, but holds {values[at].item():g} at point {at[0]}")


def improper_row(rows: Tensor) -> str | None:
    """Describe the first row of ``(..., classes)`` that is not a probability distribution."""
    rows = rows.detach()
    # Loose enough for probabilities that were computed in half precision and then cast.
    tolerance = 1e-2 if rows.element_size() <= 2 else 5e-3
    step = max(1, 2**20 // rows[..., 0, :].numel())  # a slice of points at a time, to keep the temporaries small
    for number, part in enumerate(rows.split(step, -2)):
        sums = part.sum(-1, dtype=working_dtype(rows))
        lows = part.amin(-1)
        if at := first_where(~((sums - 1).abs() <= tolerance) | (lows < 0)):
            place = f"{f'member {at[0]} at ' if len(at) == 2 else ''}point {number * step + at[-1]}"
            return f"the row of {place} has sum {sums[at].item():.4g} and least entry {lows[at].item():.4g}"
    return None


def check_probabilities(rows: Tensor, name: str, advice: str = "") -> None:
    if fault := improper_row(rows):
        raise ValueError(f"{name} must be probabilities (not negative, each row summing to 1), but {fault}{advice}")


def sample_points(predictions: Tensor) -> Tensor:
    """Take up to 256 evenly spaced points, which is enough to tell what kind of outputs these are."""
    return predictions.detach()[:, :: math.ceil(predictions.shape[1] / 256)]


def members_like_probabilities(scores: Tensor) -> list[int]:
    """List the members whose rows are not negative and sum to 1, give or take the rounding in a file."""
    if not scores[:, :1].ge(0).flatten(1).all(1).any():
        return []
    rows = sample_points(scores)
    proper = ((rows.sum(-1, dtype=torch.float32) - 1).abs() < 0.05) & (rows.amin(-1) >= 0)
    return proper.all(1).nonzero().flatten().tolist()


def check_logits(scores: Tensor, advice: str) -> None:
    if members := members_like_probabilities(scores):
        raise ValueError(
            f"logits are needed, but the outputs of {name_members(members)} are probabilities: no entry is negative, "
            f"and each row sums to 1. {advice}"
        )


def count_classes(scores: Tensor) -> int:
    if scores.ndim != 3 or scores.shape[2] < 2:
        advice = "give a single logit z as the two columns (0, z)"
        raise ValueError(
            f"scores must be (members, points, classes) with at least 2 classes, but have shape "
            f"{tuple(scores.shape)}; {advice if scores.is_floating_point() else 'for votes, use plain zero_one'}"
        )
    return scores.shape[2]


def check_labels(labels: Tensor, classes: int, name: str) -> None:
    if at := first_where(labels.clamp(0, classes - 1) != labels):
        raise ValueError(
            f"labels must be class numbers from 0 to {classes - 1}, as predictions have {classes} "
            f"outputs, but {name} holds {labels[at].item()} at point {at[0]}"
        )


def read_classes(name: str, values: Tensor, classes: int | None, validate: bool) -> Tensor:
    """Read labels as int64 ``(points, k)``, or a distribution as floats ``(points, classes)``."""
    if validate:
        check_finite(values, name)
    if name == "target" and values.ndim == 2 and values.shape[1] > 1:
        if classes is not None and values.shape[1] != classes:
            raise ValueError(f"target has {values.shape[1]} classes but predictions have {classes}")
        if validate:
            advice = f". {COUNTS}. For votes and labels at each pixel or token, pass class_dim=None"
            check_probabilities(values, "a target of shape (points, classes)", advice)
        return values if values.is_floating_point() else values.float()
    if values.ndim == 3:
        raise ValueError(f"{name} must hold labels, and so have 2 axes and not 3")
    if validate:
        check_whole(values, f"{name} must hold whole-number labels")
        if classes is not None:
            check_labels(values.long(), classes, name)
    return values.long().reshape(len(values), -1)


def check_same_coding(least_vote: int, greatest_vote: int, labels: Tensor) -> None:
    """Refuse a label like -100 beside votes that are class numbers: it is padding, or another coding."""
    at = first_where(labels < 0)
    if at is None or least_vote < 0 or (least_vote == greatest_vote == 1 and (labels.abs() == 1).all()):
        return
    raise ValueError(
        f"votes and labels must use the same classes, but no vote is negative and a label is "
        f"{labels[at].item()} at point {at[0]}; if it marks padding, pass it as ignore_index"
    )


def noise_per_point(noise: Any, like: Tensor, validate: bool) -> Tensor:
    """Read one variance, or one for each point, into the shape, type and device of ``like``, which is ``(points,)``."""
    values = torch.full_like(like, noise) if isinstance(noise, int | float) else as_tensor(noise, "noise").to(like)
    if values.shape not in ((), (len(like),), (len(like), 1)):
        raise ValueError(f"noise must have one value for each of {len(like)} points, not {tuple(values.shape)}")
    values = values.flatten().expand_as(like).clone()
    if validate:
        check_not_negative(values, "noise (a variance)")
    return values
