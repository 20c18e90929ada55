"""What a learner is, and what those other than nets share: their inputs as matrices, their votes and their results."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils import seeds
from ..data import Data
from ..data.features import layout
from ..data.lazy import LazyRows
from ..plans import TrainingSets
from ..results.record import Fitted
from ..training import DeviceDataset, FitContext, Head, Workload, readable

# Far too little to change a loss, and enough to show in float32.
_NUDGE = 1e-6


class Learner(ABC):
    """A learner turns training sets into predictions. Each is a frozen dataclass that inherits this class."""

    @abstractmethod
    def _fit(self, data: Data, sets: TrainingSets, context: FitContext) -> Fitted:
        """Train a member on each set, and predict at the points."""

    @abstractmethod
    def _workload(self, data: Data, size: int, cuda: bool) -> Workload:
        """Estimate the work for members of ``size`` rows."""

    def _identity(self, data: Data) -> dict[str, Any]:
        """Return by name every value and function that the results depend on.

        Defaults are left out, so that a setting added in a later release does not invalidate stored results.
        """
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}  # type: ignore[arg-type]

    def _settings(self) -> dict[str, Any]:
        """Return the settings for people to read, as JSON values."""
        return {f.name: readable(value) for f in fields(self) if (value := getattr(self, f.name)) is not None}  # type: ignore[arg-type]


def check_plain_targets(learner: Learner, data: Data) -> None:
    """Refuse dense targets and ignored labels."""
    if not data._is_plain:
        raise ValueError(
            f"{type(learner).__name__} needs one class or one vector of values for each row, but y has shape "
            f"{tuple(data.y.shape)} and ignore_index is {data.ignore_index}; only Net and Custom take that"
        )


def check_plain_data(learner: Learner, data: Data) -> None:
    """Refuse all but plain targets beside one tensor of inputs in memory."""
    check_plain_targets(learner, data)
    name = type(learner).__name__
    if isinstance(data.x, LazyRows):
        raise ValueError(f"{name} needs its rows in memory, but the data is lazy; only Net and Custom take that")
    if not isinstance(data.x, Tensor):
        raise ValueError(f"{name} needs one tensor of inputs, but x is {layout(data.x)}")


def matrix(data: Data, x: Any, device: torch.device | str = "cpu") -> Tensor:
    """Return rows of ``data.x`` or ``data.x_eval`` as float64 ``(rows, inputs)``, with pixels normalised."""
    device = torch.device(device)
    if data._normalization is not None:
        x = DeviceDataset(x, data._normalization).sample(torch.arange(len(x), device="cpu"), device, torch.float64)
    return x.to(device, torch.float64).reshape(len(x), -1)


def raw_values(data: Data, rows: Tensor | None = None) -> np.ndarray:
    """Return some ``rows`` of the pool, or by default the points, as ``(rows, columns)`` before any encoding."""
    if (table := data._columns) is not None:
        return table.points if rows is None else table.pool[rows.numpy()]
    return matrix(data, data.x_eval if rows is None else data.x[rows]).numpy()


def label_vectors(data: Data, labels: Tensor) -> Tensor:
    """Return the labels as ``(members, size, outputs)`` in float64, with classes one-hot."""
    if data.classes:
        return torch.nn.functional.one_hot(labels, data.outputs).double()
    return labels.double().reshape(*labels.shape[:2], data.outputs)


def train_error(outputs: Tensor, labels: Tensor) -> Tensor:
    """Return each member's share of wrong labels or mean squared error; NaN where an output is not finite."""
    head = Head("values", outputs.shape[-1], classifies=not labels.is_floating_point())
    errors, counts = head.errors(outputs, head.shape_labels(labels, labels.dtype))
    return errors / counts


def break_ties(shares: Tensor, member_seeds: Sequence[int], purpose: str) -> Tensor:
    """Break ties in host shares ``(members, rows, classes)`` at random. An argmax would favour the first class."""
    leading = _leading(shares)
    draws = np.stack([seeds.stream(seed, "ties", purpose).random(shares.shape[1]) for seed in member_seeds])
    chosen = (torch.from_numpy(draws) * leading.sum(-1)).long()
    winners = (leading.cumsum(-1) <= chosen[..., None]).sum(-1) % shares.shape[-1]  # NaN has no leader
    return nudge_towards(shares, winners)


def nudge_towards(shares: Tensor, winners: Tensor) -> Tensor:
    """Return class shares whose argmax is ``winners``, where that is one of several that tie."""
    moved = (shares * (1 - _NUDGE)).scatter_add(-1, winners[..., None], torch.full_like(shares[..., :1], _NUDGE))
    return moved.where(_leading(shares).sum(-1, keepdim=True) > 1, shares)


def _leading(shares: Tensor) -> Tensor:
    return shares >= shares.amax(-1, keepdim=True) - _NUDGE / 4


def collect(
    blocks: Iterable[tuple[Tensor, Tensor]],
    data: Data,
    sets: TrainingSets,
    context: FitContext,
    *,
    engine: str = "batched",
    parameters: int = 0,
) -> Fitted:
    """Join the outputs and training errors of ``blocks`` of members, and report the progress as each arrives."""
    dtype = torch.float64 if torch.float64 in (data.x.dtype, data.y.dtype) else torch.float32
    outputs = []
    errors = []
    for block_outputs, block_errors in blocks:
        outputs.append(block_outputs.to("cpu", dtype))
        errors.append(block_errors.cpu())
        context.advance(len(block_errors) / len(sets.rows))
    return Fitted(outputs=torch.cat(outputs), train_error=torch.cat(errors), parameters=parameters, engine=engine)
