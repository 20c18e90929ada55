"""Batches from rows that are read on demand."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, tee
from typing import Any

import torch
from torch import Tensor

from ..data.features import Inputs, Normalization
from ..data.lazy import LazyRows
from .device_dataset import DeviceDataset


@dataclass(frozen=True, eq=False)
class LazyDataset(DeviceDataset):
    """``x`` holds only an example row, for its types and shapes."""

    rows: LazyRows = field(kw_only=True)

    def __len__(self) -> int:
        return len(self.rows)

    def on(self, device: torch.device, dtype: torch.dtype, *, on_host: bool = False) -> DeviceDataset:
        return super().on(device, dtype, on_host=True)

    def sample(self, rows: Tensor, device: torch.device, dtype: torch.dtype) -> Inputs:
        return self.on(device, dtype).take(rows)

    def take(self, rows: Tensor) -> Inputs:
        x, _ = self.rows.read_seeded((rows.flatten().tolist(), 0))
        return self.holding(x).take(_positions(rows))

    def read_ahead(
        self, batches: Iterable[Tensor], transform_seeds: Iterable[int] | None = None
    ) -> Iterator[tuple[DeviceDataset, Tensor]]:
        """Yield the batches. Each one's random transforms follow from its seed, by default its position."""
        requested, delivered = tee(batches)
        numbers = (rows.flatten().tolist() for rows in requested)
        requests = zip(numbers, count() if transform_seeds is None else transform_seeds, strict=False)
        for (x, _), rows in zip(self.rows.batches(requests), delivered, strict=False):
            yield self.holding(x), _positions(rows)


def _positions(rows: Tensor) -> Tensor:
    return torch.arange(rows.numel(), device="cpu").view(rows.shape)


def dataset_of(x: Any, normalization: Normalization | None, sections: tuple[int, ...] = ()) -> DeviceDataset:
    """Wrap the ``x`` or ``x_eval`` of a ``Data``."""
    if isinstance(x, LazyRows):
        return LazyDataset(x.example, normalization, sections=sections, rows=x)
    return DeviceDataset(x, normalization, sections=sections)
