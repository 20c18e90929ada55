"""Quinlan's decision tree."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import Data
from ..plans import TrainingSets
from . import common
from .forest import grow
from .protocol import FitContext, Fitted, Workload

_CELLS = 2**21


@dataclass(frozen=True)
class ID3:
    """A tree grown by information gain, without pruning, on the CPU. Its outputs are the class shares of a leaf.

    A nominal column has a branch for each value, and a numeric one is cut midway between two values. A missing
    value has a branch of its own. A value for which a node has no branch gets that node's classes. Equal gains go to
    the first column, and a tied vote to the class that the node's parent favours.
    """

    def _fit(self, data: Data, sets: TrainingSets, context: FitContext) -> Fitted:
        common.check_tensor_inputs(self, data)
        if not data.classes:
            raise ValueError("ID3 needs classes, but the task is regression; use bvd.Estimator with a regression tree")
        points = np.ascontiguousarray(common.raw_columns(data, None)[0])
        blocks = common.blocks_of(sets, self._workload(data, sets.rows.shape[1], False).together, context)
        return common.fitted(data, (self._grow(data, block, points) for block in blocks), "batched")

    def _grow(self, data: Data, sets: TrainingSets, points: np.ndarray) -> tuple[Tensor, Tensor]:
        used, places = sets.rows.unique(return_inverse=True)
        values = np.ascontiguousarray(common.raw_columns(data, used)[0])
        rows = places.numpy()
        labels = sets.labels
        levels = [None] * data.inputs if data._columns is None else data._columns.levels
        forest = grow(values, np.array([len(names or ()) for names in levels]), rows, labels.numpy(), data.outputs)
        shares = common.nudged(torch.from_numpy(forest.shares), torch.from_numpy(forest.winner)).numpy()
        stops = forest.descend(points, np.tile(np.arange(len(points)), (len(rows), 1)))
        wrong = forest.winner[forest.descend(values, rows)] != labels.numpy()
        return torch.from_numpy(shares.take(stops, axis=0)), torch.from_numpy(wrong.mean(1))

    def _workload(self, data: Data, size: int, cuda: bool) -> Workload:
        cells = size * data.inputs
        return Workload(max(1, _CELLS // max(cells, len(data.y_eval))), 500 * cells)

    def _identity(self, data: Data) -> dict[str, Any]:
        return {}

    def _settings(self) -> dict[str, Any]:
        return {}
