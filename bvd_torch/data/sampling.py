"""Members' rows: drawing them by class and by cluster, their noisy labels, and the points that they leave unseen."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils import seeds
from ..decompose.inputs import as_tensor
from .data import Data
from .features import tensors_in
from .lazy import LazyRows


def read_indices(rows: Any) -> Tensor:
    """Read the caller's own training sets, as int64 ``(members, size)`` on the host."""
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


class Sampler:
    """A source of sets of rows, which are stratified by class if asked, and hold whole clusters if there are any."""

    def __init__(self, data: Data, stratify: bool) -> None:
        self._data = data
        self._pool = len(data.y)
        clusters = np.arange(self._pool) if data.clusters is None else data.clusters.numpy()
        strata = _classes(data, clusters) if stratify else np.zeros(self._pool, int)
        self._strata = [_Stratum(np.flatnonzero(strata == number), clusters) for number in np.unique(strata)]

    def counts(self, size: int, parts: int = 1) -> np.ndarray:
        """Return how many rows of each stratum each of ``parts`` disjoint sets gets, ``(parts, strata)``."""
        smallest = min(stratum.sizes.min() for stratum in self._strata)
        if size < smallest:
            raise ValueError(f"size={size} holds no whole cluster, as it is below the smallest one's {smallest} rows")
        counts = self._deal(size, parts)
        if not counts.all():
            rarest = self._strata[counts.sum(0).argmin()].rows
            assert self._data.classes is not None
            raise ValueError(
                f"the class {self._data.classes[int(self._data.y[rarest[0]])]!r} is too small to stratify: it has "
                f"{len(rarest)} of the pool's {self._pool} rows, which is less than one in size={size}; use a size of "
                f"at least {math.ceil(self._pool / len(rarest))}"
            )
        return counts

    def count_parts(self, size: int) -> int:
        """Count the parts of ``size`` rows that every cut of the pool is sure to hold."""
        parts = self._pool // size
        while parts >= 2 and (room := self._room(size, parts)) < 1:
            parts = min(parts - 1, int(parts * room) + 1)
        return parts

    def largest_size(self, parts: int) -> int:
        """Find the largest size of which every cut of the pool is sure to hold ``parts``, or 0 if there is none."""
        return next((size for size in range(self._pool // parts, 0, -1) if self._room(size, parts) >= 1), 0)

    def _deal(self, size: int, parts: int) -> np.ndarray:
        """Deal the rows like cards, so that two parts differ by at most one row of a class."""
        available = np.array([len(stratum.rows) for stratum in self._strata])
        totals, remainders = np.divmod(available * parts * size, self._pool)
        totals[np.argsort(-remainders, kind="stable")[: parts * size - totals.sum()]] += 1
        edges = np.concatenate([[0], totals.cumsum()])
        dealt = (edges - np.arange(parts)[:, None] + parts - 1) // parts
        return np.diff(dealt, axis=1)

    def _room(self, size: int, parts: int) -> float:
        """Return the rows available over the rows that may be used up, in the tightest stratum."""
        by_stratum = zip(self._strata, self._deal(size, parts).T, strict=True)
        return min(len(stratum.rows) / max(1, stratum.rows_used(counts)) for stratum, counts in by_stratum)

    def draw(self, counts: np.ndarray, stream: np.random.Generator, *, replace: bool = False) -> np.ndarray:
        """Draw the rows of the last part in ``counts``, in random order."""
        # A stream for each stratum, so that a member's sets are nested across a sweep over size.
        streams = stream.spawn(len(self._strata))
        parts = zip(self._strata, counts.T, streams, strict=True)
        rows = [stratum.draw(own, own_stream, replace=replace) for stratum, own, own_stream in parts]
        return stream.permutation(np.concatenate(rows))


def _classes(data: Data, clusters: np.ndarray) -> np.ndarray:
    """Return each row's class, or refuse data that cannot be stratified."""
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


class _Stratum:
    """A part of the pool whose rows are drawn a cluster at a time. Without clusters, each row is one."""

    def __init__(self, rows: np.ndarray, clusters: np.ndarray) -> None:
        self.rows = rows
        self._clusters = np.unique(clusters[rows], return_inverse=True)[1]
        self.sizes = np.bincount(self._clusters)
        self._unit = np.gcd.reduce(self.sizes)
        self._largest = self.sizes.max()

    def rows_used(self, counts: np.ndarray) -> int:
        """Bound the rows that disjoint parts of these sizes use up. The rest of a cut cluster goes to no part."""
        with_rest = np.ceil(counts / self._unit) * self._unit + self._largest - self._unit
        return int(with_rest[:-1].sum() + counts[-1])

    def draw(self, counts: np.ndarray, stream: np.random.Generator, *, replace: bool) -> np.ndarray:
        """Draw the last of consecutive parts with ``counts`` rows each. Its last cluster is cut short to fit."""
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
