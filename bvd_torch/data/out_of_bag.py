"""Evaluating the pool's own rows, each by the members that did not train on it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .data import Data
from .features import tensors_in
from .lazy import LazyRows


def out_of_bag_mask(data: Data, rows: Tensor) -> Tensor | None:
    """Mark where none of a member's ``rows`` is the point or in its cluster, ``(members, points)``."""
    if not data._out_of_bag:
        return None
    clusters = torch.arange(len(data.y), device="cpu") if data.clusters is None else data.clusters
    unseen = rows.new_ones(len(rows), int(clusters.max()) + 1, dtype=torch.bool).scatter_(1, clusters[rows], False)
    if not unseen.any():
        unit = "row" if data.clusters is None else "cluster"
        raise ValueError(
            f"Data.out_of_bag evaluates a member on the {unit}s that it did not train on, but this plan leaves no "
            f"{unit} out; use Bootstrap, or a size below the pool's {len(data.y)} rows"
        )
    return unseen[:, clusters]


def check_points_are_new(data: Data) -> None:
    """Refuse points that are rows of the pool, unless the data allows for that."""
    if data._out_of_bag or data.expected is not None or not (repeated := _count_repeats(data)):
        return
    raise ValueError(
        f"{repeated:,} of the {len(data.y_eval):,} points repeat the pool, so members would be evaluated on rows that "
        "they trained on, and the loss would be too low. Use bvd.Data.split(x, y, pool=...) or "
        "bvd.Data.out_of_bag(x, y). To evaluate at training rows on purpose, give them as one of eval_sets"
    )


def _count_repeats(data: Data) -> int:
    """Count the points that are rows of the pool, with the same label. It is 0 if chance can explain them.

    Discrete rows recur by chance. A new row then matches one of the pool about as often as a row of the pool matches
    another (Good 1953).
    """
    points = len(data.y_eval)
    if isinstance(data.x, LazyRows):
        return points if data.x.digest == data.x_eval.digest and torch.equal(data.y, data.y_eval) else 0
    sides = [(*tensors_in(data.x), data.y), (*tensors_in(data.x_eval), data.y_eval.to(data.y.dtype))]
    for columns in (32, None):  # a few columns rule out most data at little cost
        pool, new = (_row_hashes(tensors, columns) for tensors in sides)
        repeated = int(np.isin(new, pool).sum())
        if repeated < points / 10:
            return 0
    if np.array_equal(np.sort(pool), np.sort(new)):
        return points
    known, asked = (_row_hashes(tensors[:-1], None) for tensors in sides)
    if np.isin(asked, known).sum() > 1.02 * repeated:  # the same inputs with new labels: a fixed design
        return 0
    copies = np.unique(pool, return_counts=True)[1]
    by_chance = 1 - (copies == 1).sum() / len(pool)
    margin = 0.1 + 4 * (by_chance * (1 - by_chance) * (1 / points + 2 / len(pool))) ** 0.5
    return repeated if repeated >= 10 and repeated / points > by_chance + margin else 0


def _row_hashes(tensors: Sequence[Tensor], columns: int | None) -> np.ndarray:
    """Hash each row, or at most about that many ``columns`` of each tensor."""
    arrays = []
    for tensor in tensors:
        rows = tensor.reshape(len(tensor), -1)
        step = 1 if columns is None else (rows.shape[1] // columns) | 1  # odd, so as not to follow an image's edge
        arrays.append(rows[:, ::step].cpu().contiguous().flatten().view(torch.uint8).view(len(rows), -1).numpy())
    return np.array([hash(row.tobytes()) for row in np.concatenate(arrays, 1)])
