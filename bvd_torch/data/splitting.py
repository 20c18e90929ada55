"""A random split of rows into a pool and points."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from .._utils import seeds
from .._utils.arguments import check_int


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
