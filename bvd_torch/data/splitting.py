"""The split of rows into a pool and points, and clusters: rows that belong together, such as one patient's visits."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils import seeds
from .._utils.arguments import check_int
from .labels import label_array


def split_rows(rows: int, pool: int, seed: int, clusters: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the row numbers of the pool and of the points."""
    pool = check_int(pool, "pool")
    if pool >= rows:
        raise ValueError(f"pool must be below the {rows} rows so that points are left, but is {pool}")
    stream = seeds.stream(check_int(seed, "seed", least=0), "split")
    if clusters is not None:
        return _split_by_cluster(clusters.numpy(), pool, stream)
    order = stream.permutation(rows)
    return order[:pool], order[pool:]


def _split_by_cluster(clusters: np.ndarray, pool: int, stream: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of random whole clusters, as near to ``pool`` in number as they come; and the other rows."""
    sizes = np.bincount(clusters)
    if len(sizes) < 4:
        raise ValueError(f"clusters must hold at least 4 clusters, 2 for each side of the split, but has {len(sizes)}")
    order = stream.permutation(len(sizes))
    taken = 1 + np.abs(sizes[order].cumsum() - pool).argmin()
    if not 2 <= taken <= len(sizes) - 2:
        side = "pool" if taken < 2 else "points"
        raise ValueError(
            f"pool={pool} leaves the {side} fewer than 2 of the {len(sizes)} clusters, which have up to "
            f"{sizes.max()} rows each; use a {'larger' if taken < 2 else 'smaller'} pool"
        )
    in_pool = np.isin(clusters, order[:taken])
    return np.flatnonzero(in_pool), np.flatnonzero(~in_pool)


def read_clusters(values: Any, name: str, rows: int) -> Tensor | None:
    """Number each row's cluster from 0, in order of first appearance."""
    if values is None:
        return None
    import pandas as pd

    if isinstance(values, str):
        raise ValueError(f"{name} must be a column itself, such as frame[{values!r}], not its name")
    ids = label_array(values)
    if ids.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} must give the cluster of each of the {rows} rows, but has shape {ids.shape}")
    numbers, distinct = pd.factorize(ids.ravel())
    if numbers.min() < 0:
        raise ValueError(f"every row needs a cluster, but {name} has none at row {numbers.argmin()}")
    if len(distinct) < 2:
        raise ValueError(f"{name} must hold at least 2 clusters, but every row is in {distinct.tolist()[0]!r}")
    return torch.from_numpy(numbers.astype(np.int64))


def check_clusters_apart(pool: Any, points: Any) -> None:
    """Refuse clusters that have rows on both sides."""
    sides = [label_array(ids).ravel() for ids in (pool, points)]
    shared = set(sides[0].tolist()) & set(sides[1].tolist())
    if shared and not all(map(_counts_from_zero, sides)):
        raise ValueError(
            f"{len(shared):,} cluster(s), such as {min(shared, key=str)!r}, have rows both in the pool and among the "
            "points, so the loss would be too low for new clusters. Data.split(..., clusters=) keeps each on one "
            "side. If you mean new rows of known clusters, give eval_clusters alone"
        )


def _counts_from_zero(ids: np.ndarray) -> bool:
    """Tell whether a side is numbered 0, 0, 1, 2, 2, ... Two such sides share only their numbers."""
    return ids.dtype.kind in "iu" and ids[0] == 0 and bool(np.isin(np.diff(ids), (0, 1)).all())
