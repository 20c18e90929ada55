"""Conversion and checks of what callers pass to the tensor functions."""

from __future__ import annotations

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


def name_members(members: Sequence[int]) -> str:
    """Write ``member 3`` or ``members 3, 7``, shortened when there are many."""
    more = f" and {len(members) - 20} more" if len(members) > 20 else ""
    return f"member{'s' if len(members) > 1 else ''} {', '.join(map(str, members[:20]))}{more}"


def is_finite(scalar: Tensor) -> bool:
    """Test a scalar on the host, as torch's ``isfinite`` is several operations."""
    return math.isfinite(scalar.item())


def first_where(mask: Tensor) -> tuple[int, ...] | None:
    """Return the index of the first true entry, if there is one."""
    return tuple(mask.nonzero()[0].tolist()) if mask.any() else None


def check_predictions(predictions: Tensor) -> None:
    shape = tuple(predictions.shape)
    if predictions.ndim not in (2, 3):
        raise ValueError(f"predictions must be (members, points) or (members, points, outputs), but have shape {shape}")
    for size, axis in zip(shape, ("members", "points", "outputs"), strict=False):
        if size == 0:
            raise ValueError(f"predictions have no {axis} (shape {shape})")
    if predictions.is_complex():
        raise ValueError(f"predictions must be real, not {predictions.dtype}")


class NotFinite(ValueError):
    """Some members' predictions hold NaN or infinity."""

    def __init__(self, members: Sequence[int]) -> None:
        super().__init__(members)

    def __str__(self) -> str:
        return f"predictions must be finite, but those of {name_members(self.args[0])} hold NaN or infinity"


def check_members_finite(predictions: Tensor, *, logits: bool = False) -> None:
    """Refuse NaN and infinity by member. A logit may be -inf, which rules out its class."""
    values = predictions.detach()
    if not values.is_floating_point() or (is_finite(values.amax()) and is_finite(values.amin())):
        return
    values = (values.amax(-1) if logits else values).flatten(1)
    bad = ~(values.amax(1).isfinite() & values.amin(1).isfinite())
    if bad.any():
        raise NotFinite(bad.nonzero().flatten().tolist())


def check_whole(values: Tensor, rule: str) -> None:
    if values.is_floating_point() and (at := first_where(values != values.round())):
        raise ValueError(f"{rule}, but the entry at {at} is {values[at].item():g}")


def check_finite(values: Tensor, name: str, unit: str = "point") -> None:
    if not values.is_floating_point() or is_finite(values.sum()):
        return
    if at := first_where(~values.isfinite()):
        raise ValueError(f"{name} must be finite, but holds {values[at].item()} at {unit} {at[0]}")


def check_not_negative(values: Tensor, name: str) -> None:
    if values.numel() and is_finite(values.sqrt().sum()):
        return
    check_finite(values, name)
    if at := first_where(values < 0):
        raise ValueError(f"{name} must not be negative, but holds {values[at].item():g} at point {at[0]}")


def check_labels(labels: Tensor, classes: int, name: str) -> None:
    if at := first_where(labels.clamp(0, classes - 1) != labels):
        raise ValueError(
            f"labels must be class numbers from 0 to {classes - 1}, as predictions have {classes} "
            f"outputs, but {name} holds {labels[at].item()} at point {at[0]}"
        )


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


def are_counts(target: Tensor) -> bool:
    """Tell whether the rows of a target could count annotators' votes for each class, and are no distributions."""
    return bool(target.amax() > 1 and target.amin() >= 0 and (target % 1 == 0).all())


def check_probabilities(rows: Tensor, name: str, advice: str = "") -> None:
    if fault := improper_row(rows):
        raise ValueError(f"{name} must be probabilities (not negative, each row summing to 1), but {fault}{advice}")


def one_per_point(values: Tensor, name: str, points: int) -> Tensor:
    if values.shape not in ((points,), (points, 1)):
        raise ValueError(f"{name} must have one value for each of {points} points, not {tuple(values.shape)}")
    return values.reshape(points)


def noise_per_point(noise: Any, like: Tensor, validate: bool) -> Tensor:
    """Read one variance, or one for each point, into the shape, type and device of ``like``."""
    if isinstance(noise, int | float):
        values = torch.full_like(like, noise)
    else:
        values = as_tensor(noise, "noise").to(like)
        values = values.expand_as(like) if values.ndim == 0 else values
        values = one_per_point(values, "noise", len(like)).clone()
    if validate:
        check_not_negative(values, "noise (a variance)")
    return values
