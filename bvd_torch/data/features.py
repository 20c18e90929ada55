"""Inputs in memory, a tensor or a dict of them: reading and checking them, and the normalisation of pixels."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sized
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


def count_rows(x: Any) -> int:
    return len(tensors_in(x)[0])


def layout(x: Inputs) -> str:
    """Describe the types and shapes, for messages."""
    if isinstance(x, dict):
        return f"{{{', '.join(f'{name!r}: {layout(tensor)}' for name, tensor in x.items())}}}"
    return f"{x.dtype} of shape {tuple(x.shape)}"


def read_inputs(values: Any, name: str) -> Inputs:
    """Read rows as one tensor, or as a dict of tensors that have equally many."""
    if not isinstance(values, Mapping):
        return _read_tensor(values, name)
    x = {key: _read_tensor(part, f"{name}[{key!r}]") for key, part in values.items()}
    if len({len(part) for part in x.values()}) != 1 or not all(isinstance(key, str) for key in x):
        raise ValueError(f"{name} must map names to tensors with equally many rows, but is {layout(x)}")
    return x


def _read_tensor(values: Any, name: str) -> Tensor:
    check_dense_numbers(values, name)
    rows = as_tensor(values, name).detach()
    check_not_empty(rows.shape, name)
    check_finite(rows, name, "row")
    return rows[:, None] if rows.ndim == 1 and rows.is_floating_point() else rows


def check_not_empty(shape: tuple[int, ...], name: str) -> None:
    if not shape or 0 in shape:
        raise ValueError(f"{name} has no {'columns' if shape and shape[0] else 'rows'} (shape {tuple(shape)})")


def check_one_input(x: Any, y: Any) -> None:
    """Refuse several tensors that each have a row for every label, which would be read as a list of rows."""
    unequal = isinstance(x, tuple | list) and isinstance(y, Sized) and 0 < len(x) != len(y)
    if unequal and all(getattr(part, "shape", ())[:1] == (len(y),) for part in x):
        raise ValueError(
            f"x is a {type(x).__name__} of {len(x)} inputs; give them as a dict, whose keys are the names of the "
            "arguments of the model's forward"
        )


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


def match_inputs(pool: Inputs, points: Inputs, name: str) -> Inputs:
    """Check that ``points`` have the pool's shapes and kinds, and return them with any keys in its order."""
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
        like_labels = name == "x_eval" and points[0].numel() == 1
        raise ValueError(
            f"a row of {pool_name} has shape {tuple(pool.shape[1:])} but one of {name} {tuple(points.shape[1:])}"
            + ("; the order of the arguments is x, y, x_eval, y_eval" if like_labels else "")
        )
    if _kind(pool) != _kind(points):
        raise ValueError(f"{pool_name} and {name} must be of one kind, but are {pool.dtype} and {points.dtype}")


def _kind(rows: Tensor) -> str:
    if rows.is_floating_point() or rows.dtype == torch.bool:
        return "numbers"
    return "pixels" if rows.dtype == torch.uint8 else "ids"


@dataclass(frozen=True)
class Normalization:
    """The scaling of pixels to ``(pixel / 255 − mean) / std``, with one value for all or one for each channel."""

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
