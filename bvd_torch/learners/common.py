"""What a learner is, and what several share: their inputs as matrices, and their results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from .._utils import seeds
from ..data import Data
from ..data.features import layout
from ..data.lazy import LazyRows
from ..plans import TrainingSets
from ..training import DeviceDataset, FitContext, Fitted, Workload
from ..training.heads import Head
from ..training.readable import readable

# Far too little to change a loss, and enough to show in float32.
_NUDGE = 1e-6


@runtime_checkable
class Learner(Protocol):
    """What ``measure`` and ``sweep`` need of a learner. A dataclass inherits the last two methods."""

    def _fit(self, data: Data, sets: TrainingSets, context: FitContext) -> Fitted:
        """Train a member on each set, and predict at the points."""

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


def matrix(data: Data, x: Any, device: torch.device | str = "cpu") -> Tensor:
    """Return rows of ``data.x`` or ``data.x_eval`` as float64 ``(rows, inputs)``, with pixels normalised."""
    device = torch.device(device)
    if data._normalization is not None:
        x = DeviceDataset(x, data._normalization).sample(torch.arange(len(x), device="cpu"), device, torch.float64)
    return x.to(device, torch.float64).reshape(len(x), -1)


def check_class_dim(class_dim: object) -> None:
    if class_dim not in (None, 1, -1):
        raise ValueError(f"class_dim must be 1 or -1, not {class_dim!r}")


def check_plain_targets(learner: object, data: Data) -> None:
    if not data._is_plain:
        raise ValueError(
            f"{type(learner).__name__} needs one class or one vector of values a row, but y has shape "
            f"{tuple(data.y.shape)} and ignore_index is {data.ignore_index}; only Net and Custom take that"
        )


def check_tensor_inputs(learner: object, data: Data) -> None:
    check_plain_targets(learner, data)
    if isinstance(data.x, LazyRows):
        raise ValueError(
            f"{type(learner).__name__} needs its rows in memory, but the data is lazy; only Net and Custom take that"
        )
    if not isinstance(data.x, Tensor):
        raise ValueError(f"{type(learner).__name__} needs one tensor of inputs, but x is {layout(data.x)}")


def raw_columns(data: Data, rows: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """Return some rows of the pool, or the points, before any encoding; and which columns are nominal."""
    if (table := data._columns) is not None:
        return table.points if rows is None else table.pool[rows.numpy()], table.nominal
    return matrix(data, data.x_eval if rows is None else data.x[rows]).numpy(), np.zeros(data.inputs, bool)


def label_rows(data: Data, labels: Tensor) -> Tensor:
    """Return the labels as ``(members, size, outputs)`` in float64, with classes one-hot."""
    if data.classes:
        return torch.nn.functional.one_hot(labels, data.outputs).double()
    return labels.double().reshape(*labels.shape[:2], data.outputs)


def error_of(outputs: Tensor, labels: Tensor) -> Tensor:
    """Return each member's share of wrong labels or mean squared error; NaN where an output is not finite."""
    head = Head("values", outputs.shape[-1], classifies=not labels.is_floating_point())
    errors, counts = head.errors(outputs, head.shape_labels(labels, labels.dtype))
    return errors / counts


def nudged(shares: Tensor, winners: Tensor) -> Tensor:
    """Return class shares whose argmax is ``winners``, where that is one of several that tie."""
    tied = (shares >= shares.amax(-1, keepdim=True) - _NUDGE / 4).sum(-1, keepdim=True) > 1
    moved = (shares * (1 - _NUDGE)).scatter_add(-1, winners[..., None], torch.full_like(shares[..., :1], _NUDGE))
    return moved.where(tied, shares)


def break_ties(shares: Tensor, member_seeds: Sequence[int], purpose: str) -> Tensor:
    """Break ties in host shares ``(members, rows, classes)`` at random. An argmax would favour the first class."""
    leading = shares >= shares.amax(-1, keepdim=True) - _NUDGE / 4
    draws = np.stack([seeds.stream(seed, "ties", purpose).random(shares.shape[1]) for seed in member_seeds])
    chosen = (torch.from_numpy(draws) * leading.sum(-1)).long()
    return nudged(shares, (leading.cumsum(-1) <= chosen[..., None]).sum(-1) % shares.shape[-1])  # NaN has no leader


def blocks_of(sets: TrainingSets, size: int, context: FitContext) -> Iterator[TrainingSets]:
    """Yield the members, ``size`` at a time, each block counted as done when the next is asked for."""
    members = len(sets.rows)
    size = max(1, size)
    for start in range(0, members, size):
        at = slice(start, start + size)
        yield TrainingSets(
            sets.rows[at], sets.labels[at], sets.seeds[at], sets.private_seeds[at], numbers=sets.numbers[at]
        )
        context.advance(len(sets.seeds[at]) / members)


def fitted(data: Data, parts: Iterable[tuple[Tensor, Tensor]], engine: str, parameters: int = 0) -> Fitted:
    """Join each block's outputs and training errors. Outputs are float64 if the inputs or values are."""
    dtype = torch.float64 if torch.float64 in (data.x.dtype, data.y.dtype) else torch.float32
    outputs, errors = zip(*((values.to("cpu", dtype), error.cpu()) for values, error in parts), strict=True)
    return Fitted(outputs=torch.cat(outputs), train_error=torch.cat(errors), parameters=parameters, engine=engine)
