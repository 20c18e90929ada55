"""Training sets that the caller gives, or that keep the pool's class proportions or its clusters."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..decompose.inputs import as_tensor
from .data import Data


def read_indices(rows: Any) -> Tensor:
    """The caller's own training sets, as int64 ``(members, size)`` on the host."""
    rows = list(rows) if isinstance(rows, Iterator) else rows
    sizes = {len(own) for own in rows if np.ndim(own)} if isinstance(rows, list | tuple) else set()
    if len(sizes) > 1:
        raise ValueError(
            f"every member needs equally many rows, but they have {min(sizes)} to {max(sizes)}; "
            f"cut each to {min(sizes)}"
        )
    indices = as_tensor(rows, "rows")
    if indices.ndim != 2 or not indices.numel():
        raise ValueError(f"rows must be (members, size), but has shape {tuple(indices.shape)}")
    if indices.is_floating_point() or indices.dtype == torch.bool:
        raise ValueError(f"rows must hold row numbers as integers, not {indices.dtype} values or a mask")
    return indices.to("cpu", torch.int64, copy=True)


class Stratum:
    """Rows of the pool that are drawn a cluster at a time. Without clusters, each row is one."""

    def __init__(self, rows: np.ndarray, clusters: np.ndarray) -> None:
        self.rows = rows
        self._clusters = np.unique(clusters[rows], return_inverse=True)[1]
        self.sizes = np.bincount(self._clusters)

    def rows_used(self, counts: np.ndarray) -> int:
        """The most rows that disjoint parts of these sizes use up, as the rest of a cut cluster goes to no part."""
        unit = np.gcd.reduce(self.sizes)
        with_rest = -(-counts // unit) * unit + self.sizes.max() - unit
        return int(with_rest[:-1].sum() + counts[-1])

    def draw(self, counts: np.ndarray, stream: np.random.Generator, *, replace: bool) -> np.ndarray:
        """The last of consecutive parts with ``counts`` rows each. A part's last cluster is cut short to fit."""
        # Shuffled within each cluster, so that a cut one gives a random part of its rows.
        grouped = self.rows[np.lexsort((stream.random(len(self.rows)), self._clusters))]
        clusters = len(self.sizes)
        order = stream.integers(clusters, size=counts[-1]) if replace else stream.permutation(clusters)
        ends = self.sizes[order].cumsum()
        start = 0
        for count in counts[:-1]:
            start = ends[np.searchsorted(ends, start + count)] if count else start
        positions = np.arange(start, start + counts[-1])
        turn = np.searchsorted(ends, positions, side="right")
        return grouped[self.sizes.cumsum()[order[turn]] - (ends[turn] - positions)]


class Sampler:
    """Draws sets of ``size`` rows, stratified by class if asked, and by cluster if the data has clusters."""

    def __init__(self, data: Data, size: int, stratify: bool) -> None:
        self._data = data
        self._size = size
        self._pool = len(data.y)
        clusters = np.arange(self._pool) if data.clusters is None else data.clusters.numpy()
        strata = _classes(data, clusters) if stratify else np.zeros(self._pool, int)
        self._strata = [Stratum(np.flatnonzero(strata == number), clusters) for number in np.unique(strata)]
        smallest = min(stratum.sizes.min() for stratum in self._strata)
        if size < smallest:
            raise ValueError(f"size={size} holds no whole cluster, as it is below the smallest one's {smallest} rows")

    def counts(self, parts: int = 1) -> np.ndarray:
        """How many rows of each stratum each of ``parts`` disjoint sets gets, ``(parts, strata)``."""
        available = np.array([len(stratum.rows) for stratum in self._strata])
        totals, remainders = np.divmod(available * parts * self._size, self._pool)
        totals[np.argsort(-remainders, kind="stable")[: parts * self._size - totals.sum()]] += 1
        if totals.min() < parts:
            raise ValueError(self._too_small(self._strata[totals.argmin()]))
        # Dealt like cards, so that two parts differ by at most one row of a class.
        edges = np.concatenate([[0], totals.cumsum()])
        dealt = -(-(edges - np.arange(parts)[:, None]) // parts)
        return np.diff(dealt, axis=1)

    def disjoint_counts(self) -> np.ndarray:
        """``counts`` for as many parts as every cut of the pool is sure to hold."""
        parts = self._pool // self._size
        while parts >= 2:
            counts = self.counts(parts)
            room = min(len(s.rows) / s.rows_used(own) for s, own in zip(self._strata, counts.T, strict=True))
            if room >= 1:
                return counts
            parts = min(parts - 1, int(parts * room) + 1)
        spare = sum(int(stratum.sizes.max()) for stratum in self._strata)
        raise ValueError(
            f"Disjoint needs at least 2 parts that share no cluster, but the pool of {self._pool} rows cannot always "
            f"be cut into 2 of size={self._size}; use a size of at most {max(1, (self._pool - spare) // 2)}"
        )

    def draw(self, counts: np.ndarray, stream: np.random.Generator, *, replace: bool = False) -> np.ndarray:
        """The rows of the last part in ``counts``, in random order."""
        # A stream for each stratum, so that a member's sets are nested across a sweep over size.
        streams = stream.spawn(len(self._strata))
        parts = zip(self._strata, counts.T, streams, strict=True)
        rows = [stratum.draw(own, own_stream, replace=replace) for stratum, own, own_stream in parts]
        return stream.permutation(np.concatenate(rows))

    def _too_small(self, stratum: Stratum) -> str:
        assert self._data.classes is not None
        name = self._data.classes[int(self._data.y[stratum.rows[0]])]
        return (
            f"the class {name!r} is too small to stratify: it has {len(stratum.rows)} of the pool's {self._pool} rows, "
            f"which is less than one in size={self._size}; use a size of at least {-(-self._pool // len(stratum.rows))}"
        )


def _classes(data: Data, clusters: np.ndarray) -> np.ndarray:
    if data.classes is None or not data._is_plain:
        raise ValueError(
            f"stratify=True needs one class for each row, but the task is {data.task} and y has shape "
            f"{tuple(data.y.shape)}; for float labels that are classes, give Data task='classification'"
        )
    labels = data.y.numpy()
    first_rows = np.unique(clusters, return_index=True)[1]
    if (mixed := labels != labels[first_rows[clusters]]).any():
        raise ValueError(
            "stratify=True draws whole clusters from each class, so a cluster must have one class, but that of "
            f"row {mixed.argmax()} of the pool has several"
        )
    return labels
