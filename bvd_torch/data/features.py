"""Inputs: reading them, and the scaling that is fitted on the pool."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils import limits
from ..decompose.inputs import as_tensor, check_finite

Inputs = Tensor | dict[str, Tensor]


def map_inputs(function: Callable[[Tensor], Tensor], x: Inputs) -> Inputs:
    return {name: function(tensor) for name, tensor in x.items()} if isinstance(x, dict) else function(x)


def tensors_in(x: Inputs) -> list[Tensor]:
    return list(x.values()) if isinstance(x, dict) else [x]


def count_rows(x: Inputs) -> int:
    return len(tensors_in(x)[0])


def layout(x: Inputs) -> str:
    """Describe the types and shapes, for messages."""
    if isinstance(x, dict):
        return f"{{{', '.join(f'{name!r}: {layout(tensor)}' for name, tensor in x.items())}}}"
    return f"{x.dtype} of shape {tuple(x.shape)}"


def concatenate(parts: Sequence[Any]) -> Inputs:
    """Join the rows of all parts, on the first's device."""
    if isinstance(parts[0], dict):
        return {name: _concatenate([part[name] for part in parts]) for name in parts[0]}
    return _concatenate(parts)


def _concatenate(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.to(parts[0].device) for part in parts])


def match_inputs(pool: Inputs, points: Inputs, name: str) -> Inputs:
    """Return ``points``, once they are seen to be like the pool, with any keys in its order."""
    if isinstance(pool, Tensor) and isinstance(points, Tensor):
        _check_alike(pool, points, "x", name)
        return points
    if not (isinstance(pool, dict) and isinstance(points, dict) and pool.keys() == points.keys()):
        raise ValueError(f"x and {name} must hold the same inputs, but are {layout(pool)} and {layout(points)}")
    for key in pool:
        _check_alike(pool[key], points[key], f"x[{key!r}]", name)
    return {key: points[key] for key in pool}


def _check_alike(pool: Tensor, points: Tensor, pool_name: str, name: str) -> None:
    if pool.shape[1:] != points.shape[1:]:
        raise ValueError(
            f"a row of {pool_name} has shape {tuple(pool.shape[1:])} but one of {name} {tuple(points.shape[1:])}"
        )
    if _kind(pool) != _kind(points):
        raise ValueError(f"{pool_name} and {name} must be of one kind, but are {pool.dtype} and {points.dtype}")


def check_one_input(x: Any, y: Any) -> None:
    """Refuse several tensors that each have a row for every label, which would be read as a list of rows."""
    unequal = isinstance(x, tuple | list) and isinstance(y, Sized) and 0 < len(x) != len(y)
    if unequal and all(getattr(part, "shape", ())[:1] == (len(y),) for part in x):
        raise ValueError(
            f"x is a {type(x).__name__} of {len(x)} inputs; give them as a dict, whose keys are the names of the "
            "arguments of the model's forward"
        )


def read_columns(values: Any, name: str) -> Inputs:
    """Read rows as one tensor, or as a dict of tensors with equally many."""
    if not isinstance(values, Mapping):
        return read_rows(values, name)
    columns = {key: read_rows(column, f"{name}[{key!r}]") for key, column in values.items()}
    if len({len(column) for column in columns.values()}) != 1 or not all(isinstance(key, str) for key in columns):
        raise ValueError(f"{name} must map names to tensors with equally many rows, but is {layout(columns)}")
    return columns


def read_rows(values: Any, name: str) -> Tensor:
    check_dense_numbers(values, name)
    rows = as_tensor(values, name).detach()
    if rows.ndim == 0 or len(rows) == 0:
        role = "pool" if name == "x" or name.startswith("x[") else "points"
        raise ValueError(f"{name} has no rows (shape {tuple(rows.shape)}), so there is no {role} to use")
    if rows.numel() == 0:
        raise ValueError(f"{name} has no columns (shape {tuple(rows.shape)})")
    check_finite(rows, name, "row")
    return rows[:, None] if rows.ndim == 1 and rows.is_floating_point() else rows


def check_not_sparse(values: Any, name: str) -> None:
    sparse_tensor = isinstance(values, Tensor) and values.layout != torch.strided
    if sparse_tensor or hasattr(values, "toarray"):
        size = limits.size(4 * math.prod(values.shape))
        raise ValueError(
            f"{name} is a sparse matrix, but must be dense. Convert it with "
            f"{'.to_dense()' if sparse_tensor else '.toarray()'} ({size} as float32), reduce it with scikit-learn's "
            "TruncatedSVD, or make each row dense in a Dataset for Data.from_torch(..., lazy=True)"
        )


def check_dense_numbers(values: Any, name: str) -> None:
    check_not_sparse(values, name)
    first = values
    while isinstance(first, list | tuple | np.ndarray) and np.iterable(first) and len(first):
        first = first[0]
    if hasattr(first, "iloc") and first.ndim == 1 and len(first):
        first = first.iloc[0]
    if isinstance(first, str | bytes):
        raise ValueError(
            f"{name} must hold numbers, but holds text such as {str(first)[:40]!r}. Tokenise raw text and pass the "
            "ids, or a dict with input_ids and attention_mask, or vectorise it; pass a table with nominal columns "
            "as a data frame"
        )


def _kind(rows: Tensor) -> str:
    if rows.is_floating_point() or rows.dtype == torch.bool:
        return "numbers"
    return "pixels" if rows.dtype == torch.uint8 else "ids"


def standardise(pool: np.ndarray, points: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return both as float32, with the pool's one mean and deviation removed."""
    mean = pool.mean()
    deviation = pool.std()
    scaled = [torch.from_numpy(((rows - mean) / deviation).astype(np.float32, order="C")) for rows in (pool, points)]
    return scaled[0], scaled[1]


@dataclass(frozen=True)
class Normalization:
    """Pixels become ``(pixel / 255 − mean) / std``, with one value for all or one for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


def read_normalization(normalize: Any, pixels: Inputs) -> Normalization | None:
    if normalize is None:
        return None
    if isinstance(pixels, dict) or pixels.dtype != torch.uint8:
        raise ValueError(f"normalize applies to uint8 images, but x is {layout(pixels)}")
    channels = pixels.shape[1] if pixels.ndim == 4 else 1
    if isinstance(normalize, str) and normalize == "pool":
        return _fit_pixels(pixels.reshape(len(pixels), channels, -1))
    try:
        mean, std = (tuple(np.atleast_1d(np.asarray(part, dtype=float)).tolist()) for part in normalize)
        sound = {len(mean), len(std)} <= {1, channels} and min(std) > 0 and np.isfinite(mean + std).all()
    except (TypeError, ValueError):
        sound = False
    if not sound:
        raise ValueError(
            f"normalize must be None, 'pool' or (mean, std), each one number or one for each of {channels} "
            f"channels and std above 0, not {normalize!r}"
        )
    return Normalization(mean, std)


def _fit_pixels(pixels: Tensor) -> Normalization:
    """Fit the mean and deviation from a histogram, which is exact and needs no floating copy of the pool."""
    levels = np.arange(256) / 255
    means = []
    stds = []
    for channel in pixels.unbind(1):
        counts = torch.bincount(channel.flatten(), minlength=256).cpu().numpy()
        means.append(float(np.average(levels, weights=counts)))
        variance = np.average((levels - means[-1]) ** 2, weights=counts)
        stds.append(float(np.sqrt(variance)) if np.count_nonzero(counts) > 1 else 1.0)
    return Normalization(tuple(means), tuple(stds))
