"""Clusters: rows that depend on each other, such as one patient's visits."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .labels import label_array


def read_ids(values: Any, name: str, rows: int) -> np.ndarray:
    """Check each row's cluster, and return it as the caller names it."""
    import pandas as pd

    if isinstance(values, str):
        raise ValueError(f"{name} must be a column itself, such as frame[{values!r}], not its name")
    ids = label_array(values)
    if ids.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} must give the cluster of each of the {rows} rows, but has shape {ids.shape}")
    ids = ids.ravel()
    if (missing := pd.isna(ids)).any():
        raise ValueError(f"every row needs a cluster, but {name} has none at row {missing.argmax()}")
    if len(pd.unique(ids)) < 2:
        raise ValueError(f"{name} must hold at least 2 clusters, but every row is in {ids[:1].tolist()[0]!r}")
    return ids


def read_clusters(values: Any, name: str, rows: int) -> Tensor | None:
    """Number each row's cluster from 0, in order of first appearance."""
    if values is None:
        return None
    import pandas as pd

    return torch.from_numpy(pd.factorize(read_ids(values, name, rows))[0].astype(np.int64))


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
