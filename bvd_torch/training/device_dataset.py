"""Inputs on the device, on the host or read on demand, and the gathering of batches from them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count, tee
from typing import Any

import torch
from torch import Tensor

from .._utils.devices import send
from ..data.features import Inputs, Normalization, count_rows, map_inputs, tensors_in
from ..data.lazy import LazyRows

CPU = torch.device("cpu")


def dataset_of(x: Any, normalization: Normalization | None, sections: tuple[int, ...] = ()) -> DeviceDataset:
    """Wrap the ``x`` or ``x_eval`` of a ``Data``."""
    if isinstance(x, LazyRows):
        return LazyDataset(x.example, normalization, sections=sections, rows=x)
    return DeviceDataset(x, normalization, sections=sections)


@dataclass(frozen=True, eq=False)
class DeviceDataset:
    """Rows ``(rows, ...)`` that stay compact (uint8 for images) until a batch is drawn. Call ``on`` first."""

    x: Inputs
    normalization: Normalization | None
    device: torch.device = CPU
    dtype: torch.dtype = torch.float32
    scale_and_shift: tuple[Tensor, Tensor] | None = None
    on_host: bool = False  # the rows stay on the host, and each batch is sent over
    sections: tuple[int, ...] = ()  # the sizes of the sets of points that are joined here

    def __len__(self) -> int:
        return count_rows(self.x)

    @property
    def storage_device(self) -> torch.device:
        """The device where the rows are, and so where their numbers must be."""
        return CPU if self.on_host else self.device

    @property
    def has_ids(self) -> bool:
        return any(_is_ids(tensor) for tensor in tensors_in(self.x))

    def on(self, device: torch.device, dtype: torch.dtype, *, on_host: bool = False) -> DeviceDataset:
        """Return these rows, to give batches on ``device`` for a model of type ``dtype``."""
        x = map_inputs(lambda t: t.to(CPU) if on_host else t.to(device, _stored_type(t, dtype)).contiguous(), self.x)
        affine = None
        if self.normalization is not None:
            mean, std = (
                torch.tensor(values, dtype=torch.float64, device="cpu").view(-1, *[1] * (tensors_in(x)[0].ndim - 2))
                for values in (self.normalization.mean, self.normalization.std)
            )
            affine = (1 / (255 * std)).to(device, dtype), (-mean / std).to(device, dtype)
        return replace(self, x=x, device=device, dtype=dtype, scale_and_shift=affine, on_host=on_host)

    def sample(self, rows: Tensor, device: torch.device, dtype: torch.dtype) -> Inputs:
        """Make a batch on any device and in any type, without moving the other rows."""
        part = map_inputs(lambda tensor: tensor[rows.flatten().to(tensor.device)], self.x)
        places = torch.arange(rows.numel(), device=device).view(rows.shape)
        return DeviceDataset(part, self.normalization).on(device, dtype).take(places)

    def take(self, rows: Tensor) -> Inputs:
        """Gather a batch ``(*rows.shape, ...)``, which a module may overwrite. ``rows`` is on ``storage_device``."""

        def gather(source: Tensor) -> Tensor:
            batch = send(source.index_select(0, rows.flatten()), self.device).view(*rows.shape, *source.shape[1:])
            if _is_ids(batch):
                return batch.long()
            if batch.dtype == torch.bool and isinstance(self.x, dict):  # a mask
                return batch
            if self.scale_and_shift is None:
                return batch.to(self.dtype)
            return batch.to(self.dtype).mul_(self.scale_and_shift[0]).add_(self.scale_and_shift[1])

        return map_inputs(gather, self.x)

    def first_rows(self, count: int) -> Inputs:
        """Return a batch to try a module on. It repeats the rows if there are too few."""
        return self.take(torch.arange(count, device=self.storage_device) % len(self))

    def holding(self, x: Inputs) -> DeviceDataset:
        """Return other rows, stored where these are, to be cast and normalised in the same way."""
        return DeviceDataset(x, self.normalization, self.device, self.dtype, self.scale_and_shift, self.on_host)

    def in_order(self, batch_size: int) -> Iterator[Tensor]:
        """Yield every row's number, in batches. None mixes two sets of points, as a module may use its statistics."""
        sets = torch.arange(len(self), device=self.storage_device).split(list(self.sections) or len(self))
        return (batch for rows in sets for batch in rows.split(batch_size))

    def read_ahead(
        self, batches: Iterable[Tensor], transform_seeds: Iterable[int] | None = None
    ) -> Iterator[tuple[DeviceDataset, Tensor]]:
        """Yield for each batch of row numbers a dataset in memory, and the rows to ``take`` from it."""
        return ((self, rows) for rows in batches)


def _is_ids(tensor: Tensor) -> bool:
    """Tell token ids from numbers, pixels and masks."""
    return not tensor.is_floating_point() and tensor.dtype not in (torch.uint8, torch.bool)


def _stored_type(tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    return dtype if tensor.is_floating_point() else tensor.dtype


@dataclass(frozen=True, eq=False)
class LazyDataset(DeviceDataset):
    """Rows that are read on demand. ``x`` holds only an example row, for its types and shapes."""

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


def free_bytes(device: torch.device) -> int | None:
    """Return a GPU's free memory, or None on a CPU, where nothing may depend on it."""
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def load_dataset(dataset: DeviceDataset, device: torch.device, dtype: torch.dtype) -> DeviceDataset:
    """Put the rows on the device, unless they would take over half of what is free."""
    free = free_bytes(device)
    size = sum(tensor.numel() * _stored_type(tensor, dtype).itemsize for tensor in tensors_in(dataset.x))
    return dataset.on(device, dtype, on_host=free is not None and size > free / 2)


def wait(device: torch.device) -> None:
    """Wait until the device has done all that is queued on it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
