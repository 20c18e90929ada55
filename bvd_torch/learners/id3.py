"""Quinlan's decision tree."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data import Data
from ..plans import TrainingSets
from ..results.record import Fitted
from ..training import FitContext, Workload
from . import common
from .common import Learner

# How many cells of training rows the trees of one block hold.
_CELLS = 2**21
# Gains within this many nats, summed over a node's rows, are equal: the first column or threshold is then taken.
_MARGIN = 1e-7


@dataclass(frozen=True)
class ID3(Learner):
    """Grows a tree by information gain, without pruning, on the CPU. Its outputs are the class shares of a leaf.

    A nominal column has a branch for each value, and a numeric one is cut midway between two values. A missing
    value has a branch of its own. A value for which a node has no branch gets that node's classes. Equal gains go to
    the first column, and a tied vote to the class that the node's parent favours.
    """

    def _fit(self, data: Data, sets: TrainingSets, context: FitContext) -> Fitted:
        common.check_plain_data(self, data)
        if not data.classes:
            raise ValueError("ID3 needs classes, but the task is regression; use bvd.Estimator with a regression tree")
        points = np.ascontiguousarray(common.raw_values(data))
        together = self._workload(data, sets.rows.shape[1], cuda=False).together
        return common.collect((self._grow(data, block, points) for block in sets.split(together)), data, sets, context)

    def _grow(self, data: Data, sets: TrainingSets, points: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the outputs at the points and the training errors of a block of members."""
        used, places = sets.rows.unique(return_inverse=True)
        values = np.ascontiguousarray(common.raw_values(data, used))
        rows = places.numpy()
        labels = sets.labels.numpy()
        levels = [None] * data.inputs if data._columns is None else data._columns.levels
        forest = grow(values, np.array([len(names or ()) for names in levels]), rows, labels, data.outputs)
        shares = common.nudge_towards(torch.from_numpy(forest.shares), torch.from_numpy(forest.winner)).numpy()
        stops = forest.descend(points, np.tile(np.arange(len(points)), (len(rows), 1)))
        wrong = forest.winner[forest.descend(values, rows)] != labels
        return torch.from_numpy(shares.take(stops, axis=0)), torch.from_numpy(wrong.mean(1))

    def _workload(self, data: Data, size: int, cuda: bool) -> Workload:
        cells = size * data.inputs
        return Workload(max(1, _CELLS // max(cells, len(data.y_eval))), 500 * cells)


@dataclass(frozen=True)
class Forest:
    """A forest holds many trees, as arrays with an entry for each node. Tree i has the root i.

    A node tests ``column`` (-1 in a leaf), and its branches are at ``children[first : ...]``, -1 where no row went.
    A nominal column has a branch for a missing value, then one for each level. A numeric one has three: missing,
    up to ``threshold``, and above. ``shares`` are the classes' among the node's rows, and ``winner`` is its vote.
    """

    column: np.ndarray
    threshold: np.ndarray
    first: np.ndarray
    children: np.ndarray
    shares: np.ndarray
    winner: np.ndarray

    def descend(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the node at which each of ``rows`` ``(trees, n)`` stops: a leaf, or one without its branch."""
        nodes = np.repeat(np.arange(len(rows)), rows.shape[1])
        offsets = rows.ravel() * values.shape[1]
        moving = np.flatnonzero(self.column[nodes] >= 0)
        flat = values.ravel()
        while len(moving):
            at = nodes[moving]
            to = self.children[self.first[at] + _branch(flat[offsets[moving] + self.column[at]], self.threshold[at])]
            moving = moving[to >= 0]
            to = to[to >= 0]
            nodes[moving] = to
            moving = moving[self.column[to] >= 0]
        return nodes.reshape(rows.shape)


def _branch(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the branch that each value takes. A threshold is NaN where the column is nominal."""
    level = np.where(np.isnan(thresholds), values, values > thresholds)
    return np.where(np.isnan(values), 0, level + 1).astype(np.int64)


def grow(values: np.ndarray, levels: np.ndarray, rows: np.ndarray, labels: np.ndarray, classes: int) -> Forest:
    """Grow many trees together, a level at a time, so that Python's loop is over depth and not over nodes.

    ``values`` is ``(rows, columns)``; ``levels`` counts each column's, or is 0 for a numeric one.

    Each tree has a row of ``rows`` and ``labels``. A node is split while it has two classes and any column tells two
    of its rows apart, even without gain, as the next split may have one.
    """
    trees, size = rows.shape
    splitter = _Splitter(values, levels, classes, size)
    node = np.repeat(np.arange(trees), size)
    row = rows.ravel()
    label = labels.ravel()
    count = trees
    lean = np.zeros((trees, classes))
    made = 0
    branches = 0
    parts = []
    while count:
        counts = np.bincount(node * classes + label, minlength=count * classes).reshape(count, classes)
        # The parent's leaning is worth under half a row, so it decides only a tie.
        lean = (counts + lean / 2) / (counts.sum(1, keepdims=True) + 1)
        column = np.full(count, -1)
        threshold = np.full(count, np.nan)
        mixed = np.count_nonzero(counts, axis=1) > 1
        node, row, label = _where(mixed[node], node, row, label)
        if len(node):
            column[mixed], threshold[mixed] = splitter.best((mixed.cumsum() - 1)[node], row, label, counts[mixed])
        node, row, label = _where(column[node] >= 0, node, row, label)

        widths = np.where(column < 0, 0, np.where(levels[column] > 0, levels[column] + 1, 3))
        first = widths.cumsum() - widths
        slot = first[node] + _branch(values[row, column[node]], threshold[node])
        taken = np.bincount(slot, minlength=widths.sum()) > 0
        numbers = taken.cumsum() - 1
        made += count
        shares = counts / counts.sum(1, keepdims=True)
        parts.append((column, threshold, first + branches, np.where(taken, numbers + made, -1), shares, lean.argmax(1)))
        lean = np.repeat(lean, widths, axis=0)[taken]
        branches += len(taken)
        node = numbers[slot]
        count = int(taken.sum())
    return Forest(*map(np.concatenate, zip(*parts, strict=True)))


def _where(kept: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
    return [array[kept] for array in arrays]


class _Splitter:
    """Finds the splits of least cost, Σ n·entropy over the branches, which are those of most information gain."""

    def __init__(self, values: np.ndarray, levels: np.ndarray, classes: int, size: int) -> None:
        self._classes = classes
        self._nominal = np.flatnonzero(levels)
        self._numeric = np.flatnonzero(levels == 0)
        self._xlogx = np.arange(size + 2) * np.log(np.maximum(np.arange(size + 2), 1))
        widths = levels[self._nominal] + 1
        self._starts = widths.cumsum() - widths
        self._slots = int(widths.sum())
        self._codes = np.nan_to_num(values[:, self._nominal] + 1).astype(np.int64) + self._starts
        # Each numeric column in order, NaN last, and each row's place in it, which equal values share.
        numbers = values[:, self._numeric].T
        self._sorted = np.sort(numbers, axis=1)
        ranks = [np.searchsorted(ordered, column) for ordered, column in zip(self._sorted, numbers, strict=True)]
        self._ranks = np.where(np.isnan(numbers), len(values), np.reshape(ranks, numbers.shape)).astype(np.int64)

    def best(self, node: np.ndarray, row: np.ndarray, label: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return each node's column, -1 if none separates its rows, and its threshold."""
        shape = len(counts), len(self._nominal) + len(self._numeric)
        costs = np.empty(shape)
        thresholds = np.full(shape, np.nan)
        if len(self._nominal):
            costs[:, self._nominal] = self._by_level(node, row, label, counts)
        step = max(1, 2**16 // len(node))  # as many columns as stay in the cache
        for start in range(0, len(self._numeric), step):
            at = slice(start, start + step)
            found = self._by_threshold(at, node, row, label, counts)
            costs[:, self._numeric[at]], thresholds[:, self._numeric[at]] = (part.T for part in found)
        least = costs.min(1, keepdims=True)
        column = (costs <= least + _MARGIN).argmax(1)
        return np.where(np.isfinite(least[:, 0]), column, -1), thresholds[np.arange(len(counts)), column]

    def _by_level(self, node: np.ndarray, row: np.ndarray, label: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return the cost of splitting by each nominal column, ``(nodes, columns)``."""
        # Deep nodes hold few of the classes, so only the pairs of node and class that occur get a row.
        present = counts > 0
        pair = (present.cumsum() - 1)[node * self._classes + label]
        kinds = present.sum(1)
        cells = (pair[:, None] * self._slots + self._codes[row]).ravel()
        table = np.bincount(cells, minlength=kinds.sum() * self._slots).reshape(-1, self._slots)
        sizes, purity = (np.add.reduceat(t, kinds.cumsum() - kinds) for t in (table, self._xlogx[table]))
        costs = np.add.reduceat(self._xlogx[sizes] - purity, self._starts, axis=1)
        return np.where(np.maximum.reduceat(sizes, self._starts, axis=1) < counts.sum(1, keepdims=True), costs, np.inf)

    def _by_threshold(
        self, columns: slice, node: np.ndarray, row: np.ndarray, label: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the best cost and its threshold, ``(columns, nodes)``, from one sort by node and value."""
        absent = self._ranks.shape[1]
        xlogx = self._xlogx
        sizes = counts.sum(1)
        low = self._classes.bit_length()
        high = absent.bit_length()
        keys = np.sort((node << high | self._ranks[columns].take(row, axis=1)) << low | label, axis=1)
        rank = keys >> low & (1 << high) - 1
        label = keys & (1 << low) - 1
        starts = sizes.cumsum() - sizes

        def per_row(by_node: np.ndarray) -> np.ndarray:
            return np.repeat(by_node, sizes, axis=-1)

        # In order of node and class, a row's place tells how many of its class are below it in the node.
        pairs = (per_row(np.arange(len(counts))) * self._classes + label).astype(np.min_scalar_type(counts.size))
        below = np.empty_like(keys)
        flat = counts.ravel()
        within = np.arange(len(node)) - np.repeat(flat.cumsum() - flat, flat)
        np.put_along_axis(below, pairs.argsort(axis=1, kind="stable"), within[None], axis=1)

        known = rank < absent
        gaps = np.zeros((len(keys), *counts.shape), np.int64)
        at, place = np.nonzero(~known)
        np.add.at(gaps.reshape(len(keys), -1), (at, pairs[at, place]), 1)
        filled = counts - gaps
        whole = sizes - gaps.sum(2)
        above = np.take_along_axis(filled.reshape(len(keys), -1), pairs, axis=1) - below
        # Moving a row to the lower branch changes Σ n log n over classes by this much.
        steps = np.diff(xlogx)
        change = np.where(known, steps[below] - steps[np.maximum(above - 1, 0)], 0)
        purity = change.cumsum(1)  # it is back at 0 at the end of each node
        lower = np.arange(1, len(node) + 1) - per_row(starts)
        fixed = xlogx[sizes - whole] - xlogx[gaps].sum(2) - xlogx[filled].sum(2)
        costs = xlogx[lower] + xlogx[np.maximum(per_row(whole) - lower, 0)] - purity + per_row(fixed)
        following = np.roll(rank, -1, axis=1)
        costs[(following == rank) | ~known | (lower == per_row(sizes))] = np.inf

        least = np.minimum.reduceat(costs, starts, axis=1)
        first = np.minimum.reduceat(np.where(costs <= per_row(least) + _MARGIN, lower, len(node)), starts, axis=1)
        ends = [np.take_along_axis(ranks, starts + first - 1, axis=1) for ranks in (rank, following)]
        a, b = (np.take_along_axis(self._sorted[columns], np.minimum(end, absent - 1), axis=1) for end in ends)
        middle = a / 2 + b / 2
        # Where only missing values lie above, the split is of known against missing.
        return least, np.where(ends[1] == absent, np.inf, np.where(middle < b, middle, a))
