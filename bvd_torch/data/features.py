"""Inputs: reading them, and the scaling that is fitted on the pool."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..decompose.inputs import as_tensor, check_finite

Inputs = Tensor | dict[str, Tensor]


def map_inputs(function: Callable[[Tensor], Tensor], x: Inputs) -> Inputs:
    return {name: function(tensor) for name, tensor in x.items()} if isinstance(x, dict) else function(x)


def tensors_in(x: Inputs) -> list[Tensor]:
    return list(x.values()) if isinstance(x, dict) else [x]


def count_rows(x: Inputs) -> int:
    return len(tensors_in(x)[0])


def layout(x: Inputs) -> str:
    """Types and shapes, for messages."""
    if isinstance(x, dict):
        return f"{{{', '.join(f'{name!r}: {layout(tensor)}' for name, tensor in x.items())}}}"
    return f"{x.dtype} of shape {tuple(x.shape)}"


def read_inputs(x: Any, x_eval: Any) -> tuple[Inputs, Inputs]:
    """The pool's and the points' inputs as tensors, left as they are."""
    pool, points = read_columns(x, "x"), read_columns(x_eval, "x_eval")
    if isinstance(pool, Tensor) and isinstance(points, Tensor):
        _check_alike(pool, points, "x")
    elif isinstance(pool, dict) and isinstance(points, dict) and pool.keys() == points.keys():
        points = {key: points[key] for key in pool}
        for key in pool:
            _check_alike(pool[key], points[key], f"x[{key!r}]")
    else:
        raise ValueError(f"x and x_eval must hold the same inputs, but are {layout(pool)} and {layout(points)}")
    return pool, points


def _check_alike(pool: Tensor, points: Tensor, name: str) -> None:
    if pool.shape[1:] != points.shape[1:]:
        raise ValueError(
            f"a row of {name} has shape {tuple(pool.shape[1:])} but one of x_eval {tuple(points.shape[1:])}"
        )
    if _kind(pool) != _kind(points):
        raise ValueError(f"{name} and x_eval must be of one kind, but are {pool.dtype} and {points.dtype}")


def read_columns(values: Any, name: str) -> Inputs:
    """Rows as one tensor, or as a dict of tensors with equally many."""
    if not isinstance(values, Mapping):
        return read_rows(values, name)
    columns = {key: read_rows(column, f"{name}[{key!r}]") for key, column in values.items()}
    if len({len(column) for column in columns.values()}) != 1 or not all(isinstance(key, str) for key in columns):
        raise ValueError(f"{name} must map names to tensors with equally many rows, but is {layout(columns)}")
    return columns


def read_rows(values: Any, name: str) -> Tensor:
    rows = as_tensor(values, name).detach()
    if rows.ndim == 0 or len(rows) == 0:
        role = "points" if name.startswith("x_eval") else "pool"
        raise ValueError(f"{name} has no rows (shape {tuple(rows.shape)}), so there is no {role} to use")
    if rows.numel() == 0:
        raise ValueError(f"{name} has no columns (shape {tuple(rows.shape)})")
    check_finite(rows, name, "row")
    return rows[:, None] if rows.ndim == 1 and rows.is_floating_point() else rows


def _kind(rows: Tensor) -> str:
    if rows.is_floating_point() or rows.dtype == torch.bool:
        return "numbers"
    return "pixels" if rows.dtype == torch.uint8 else "ids"


def standardise(pool: np.ndarray, points: np.ndarray) -> tuple[Tensor, Tensor]:
    """Both as float32, with the pool's one mean and deviation removed."""
    mean, deviation = pool.mean(), pool.std()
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
    """From a histogram, which is exact and needs no floating copy of the pool."""
    levels = np.arange(256) / 255
    means, stds = [], []
    for channel in pixels.unbind(1):
        counts = torch.bincount(channel.flatten(), minlength=256).cpu().numpy()
        means.append(float(np.average(levels, weights=counts)))
        variance = np.average((levels - means[-1]) ** 2, weights=counts)
        stds.append(float(np.sqrt(variance)) if np.count_nonzero(counts) > 1 else 1.0)
    return Normalization(tuple(means), tuple(stds))
