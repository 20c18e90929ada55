"""The labels that members train on: the pool's, with any noise."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._utils import seeds
from .data import Data


def noisy_labels(data: Data, rows: Tensor, noise: float, seed: int, draws: Sequence[int | str]) -> Tensor:
    """Return the labels of ``rows`` ``(members, size)``. ``draws`` names each member's draw of the noise.

    Noise is drawn for each row of the pool, so that a bootstrap's copies of a row agree.
    """
    labels = data.y[rows]
    if not noise:
        return labels
    corrupt = _flip_classes if data.task == "classification" else _add_gaussian
    counted = torch.ones_like(data.y, dtype=torch.bool) if data.ignore_index is None else data.y != data.ignore_index
    clean = data.y[counted]
    for member, draw in enumerate(draws):
        noisy = data.y.masked_scatter(counted, corrupt(clean, noise, seeds.stream(seed, "noise", draw)))
        labels[member] = noisy[rows[member]]
    return labels


def _add_gaussian(y: Tensor, std: float, stream: np.random.Generator) -> Tensor:
    return y + torch.from_numpy(stream.normal(scale=std, size=y.shape)).to(y.dtype)


def _flip_classes(y: Tensor, probability: float, stream: np.random.Generator) -> Tensor:
    if probability > 1:
        raise ValueError(f"for classes, label_noise must be a probability from 0 to 1, not {probability:g}")
    # A class that only the points have must not reach a member through its noise.
    in_pool = np.bincount(y.numpy()) > 0
    present = np.flatnonzero(in_pool)
    if len(present) < 2:
        raise ValueError(f"label_noise={probability} needs at least 2 classes in the pool, which has 1")
    positions = (in_pool.cumsum() - 1)[y.numpy()]
    wrong = stream.random(len(y)) < probability
    shifted = positions + wrong * stream.integers(1, len(present), len(y))
    return torch.from_numpy(present[shifted % len(present)])
