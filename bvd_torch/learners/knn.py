"""Nearest neighbours."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from .._utils.arguments import check_choice, check_int
from ..data import Data
from ..plans import TrainingSets
from ..results.record import Fitted
from ..training import FitContext, Workload
from . import common
from .common import Learner

# How many distances are weighed at a time.
_ELEMENTS = {"cpu": 2**21, "cuda": 2**26}
# The members of a block share one matrix of distances to all their rows, of which there are about this many.
_BLOCK_ROWS = 2**14


@dataclass(frozen=True)
class KNN(Learner):
    """Predicts the share of each class, or the mean value, among a point's nearest rows. Ties are broken at random.

    Distance is Euclidean. In a table, numeric columns are scaled to their range in the pool, nominal values are 0
    or 1 apart, and a missing value is 1 from any but another missing one. Tensors are left as they are.

    Args:
        k: how many neighbours.
        ties: with ``"rows"`` there are k votes, and rows that tie for the last share those left. With
            ``"distances"``, Kohavi and Wolpert's rule, every row at one of the k smallest distances has a vote.
    """

    k: int
    ties: str = field(default="rows", kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", check_int(self.k, "k"))
        check_choice(self.ties, "ties", ("rows", "distances"))

    def _fit(self, data: Data, sets: TrainingSets, context: FitContext) -> Fitted:
        common.check_plain_data(self, data)
        size = sets.rows.shape[1]
        if self.k > size and self.ties == "rows":
            raise ValueError(f"k must not exceed a member's {size} rows, but is {self.k}")
        blocks = (self._predict(data, block, context.device) for block in sets.split(_BLOCK_ROWS // size))
        return common.collect(blocks, data, sets, context)

    def _predict(self, data: Data, sets: TrainingSets, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the outputs at the points and the training errors of a block of members."""
        used, places = sets.rows.unique(return_inverse=True)
        embed = _embedding(data, device)
        values = common.label_vectors(data, sets.labels).to(device)
        rows = embed(common.raw_values(data, used))
        places = places.to(device)

        def vote(queries: Tensor, among: Tensor, columns: Tensor, labels: Tensor) -> Tensor:
            parts = []
            for part in queries.split(max(1, _ELEMENTS[device.type] // columns.numel())):
                distances, margin = _distances(part, among)
                parts.append((self._weights(distances[:, columns].transpose(0, 1), margin) @ labels).cpu())
            return torch.cat(parts, 1)

        outputs = vote(embed(common.raw_values(data)), rows, places, values)
        in_order = torch.arange(places.shape[1], device=device)[None]
        seen = torch.cat([vote(rows[at], rows[at], in_order, y[None]) for at, y in zip(places, values, strict=True)])
        if data.classes:
            outputs = common.break_ties(outputs, sets.seeds, "points")
            seen = common.break_ties(seen, sets.seeds, "rows")
        return outputs, common.train_error(seen, sets.labels)

    def _weights(self, distances: Tensor, margin: Tensor) -> Tensor:
        """Return each row's share of the vote, from ``(members, queries, size)``."""
        if self.ties == "rows":
            last = distances.topk(self.k, largest=False, sorted=False).values.amax(-1, keepdim=True)
            inside = distances < last - margin
            edge = (distances - last).abs() <= margin
            left = (self.k - inside.sum(-1, keepdim=True)).double() / edge.sum(-1, keepdim=True)
            return (inside + edge * left) / self.k
        reach = distances.amin(-1, keepdim=True) + margin
        for _ in range(min(self.k, distances.shape[-1]) - 1):
            reach = distances.masked_fill(distances <= reach, torch.inf).amin(-1, keepdim=True) + margin
        voting = (distances <= reach).double()
        return voting / voting.sum(-1, keepdim=True)

    def _workload(self, data: Data, size: int, cuda: bool) -> Workload:
        return Workload(max(1, _BLOCK_ROWS // size), size * (len(data.y_eval) + size) * data.inputs)


def _embedding(data: Data, device: torch.device) -> Callable[[np.ndarray], Tensor]:
    """Return the map from raw rows to coordinates in which distance is Euclidean. A missing number stays NaN."""
    if (table := data._columns) is None:
        origin = common.matrix(data, data.x[:1], device)  # a large common offset would cost digits
        return lambda values: torch.from_numpy(values).to(device) - origin
    numeric = ~table.nominal
    low, high = (np.nan_to_num(bound.reduce(table.pool[:, numeric])) for bound in (np.fmin, np.fmax))
    scale = np.divide(1, high - low, out=np.zeros_like(low), where=high > low)
    gaps = np.isnan(table.pool[:, numeric]).any(0) | np.isnan(table.points[:, numeric]).any(0)
    counts = np.array([len(levels) + 1 for levels in table.levels if levels is not None], dtype=int)

    def embed(values: np.ndarray) -> Tensor:
        numbers = values[:, numeric]
        codes = np.nan_to_num(values[:, ~numeric] + 1).astype(int)
        marks = np.zeros((len(values), counts.sum()))
        np.put_along_axis(marks, codes + counts.cumsum() - counts, 0.5**0.5, axis=1)
        return torch.from_numpy(np.hstack([(numbers - low) * scale, np.isnan(numbers[:, gaps]), marks])).to(device)

    return embed


def _distances(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return squared distances ``(len(a), len(b))``, and for each row of a the margin within which two are equal."""
    x = a.nan_to_num()
    y = b.nan_to_num()
    own = x.square().sum(1, keepdim=True)
    theirs = y.square().sum(1)
    distances = torch.addmm(own + theirs, x, y.T, alpha=-2)
    if (gaps := a.isnan().any(0) | b.isnan().any(0)).any():
        distances -= x[:, gaps].square() @ b[:, gaps].isnan().double().T
        distances -= a[:, gaps].isnan().double() @ y[:, gaps].square().T
    return distances, 1e-12 * (own + theirs.median())
