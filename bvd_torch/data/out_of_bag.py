"""Evaluating the pool's own rows, each by the members that did not train on it."""

from __future__ import annotations

import torch
from torch import Tensor

from .data import Data
from .features import Inputs, tensors_in
from .lazy import LazyRows


def out_of_bag_mask(data: Data, rows: Tensor) -> Tensor | None:
    """``(members, points)``, true where none of the member's ``rows`` is the point or in its cluster."""
    if not data._out_of_bag:
        return None
    clusters = torch.arange(len(data.y)) if data.clusters is None else data.clusters
    unseen = torch.ones(len(rows), int(clusters.max()) + 1, dtype=torch.bool).scatter_(1, clusters[rows], False)
    if not unseen.any():
        unit = "row" if data.clusters is None else "cluster"
        raise ValueError(
            f"Data.out_of_bag evaluates a member on the {unit}s that it did not train on, but this plan leaves no "
            f"{unit} out; use Bootstrap, or a size below the pool's {len(data.y)} rows"
        )
    return unseen[:, clusters]


def points_repeat_pool(data: Data) -> bool:
    """Whether they are the same rows with the same labels, in any order, and nothing allows for it."""
    if data._out_of_bag or data.expected is not None or data.y.shape != data.y_eval.shape:
        return False
    if isinstance(data.x, LazyRows):
        return bool(data.x.digest == data.x_eval.digest) and torch.equal(data.y, data.y_eval)
    y_eval = data.y_eval.to(data.y.dtype)
    if not torch.equal(data.y.sort(0).values, y_eval.sort(0).values):
        return False
    return _row_hashes(data.x, data.y) == _row_hashes(data.x_eval, y_eval)


def _row_hashes(x: Inputs, y: Tensor) -> list[int]:
    tensors = (tensor.cpu().contiguous().view(len(y), -1) for tensor in (*tensors_in(x), y))
    arrays = [tensor.view(torch.uint8).numpy() for tensor in tensors]
    return sorted(hash(tuple(part.tobytes() for part in row)) for row in zip(*arrays, strict=True))
