"""Inputs on the device, and the gathering of batches from them."""

from __future__ import annotations

import torch
from torch import Tensor

from ..data.features import Normalization


class Feed:
    """Rows ``(rows, ...)`` that stay compact (uint8 for images) until a batch is drawn."""

    def __init__(self, x: Tensor, normalization: Normalization | None) -> None:
        self.x, self._normalization = x, normalization
        self._scale_and_shift: tuple[Tensor, Tensor] | None = None
        self._dtype = torch.float32

    def __len__(self) -> int:
        return len(self.x)

    @property
    def is_ids(self) -> bool:
        """Whether the rows are token ids, which stay integers."""
        return not self.x.is_floating_point() and self.x.dtype not in (torch.uint8, torch.bool)

    def on(self, device: torch.device, dtype: torch.dtype) -> Feed:
        """These rows on ``device``, for a model of type ``dtype``."""
        stored = dtype if self.x.is_floating_point() else torch.int64 if self.is_ids else self.x.dtype
        feed = Feed(self.x.to(device, stored).contiguous(), self._normalization)
        feed._dtype = dtype
        if self._normalization is not None:
            mean, std = (
                torch.tensor(values, dtype=torch.float64).view(-1, *[1] * (self.x.ndim - 2))
                for values in (self._normalization.mean, self._normalization.std)
            )
            feed._scale_and_shift = (1 / (255 * std)).to(device, dtype), (-mean / std).to(device, dtype)
        return feed

    def part(self, rows: Tensor) -> Feed:
        """A feed of some rows alone; call ``on`` before use."""
        return Feed(self.x[rows.to(self.x.device)], self._normalization)

    def take(self, rows: Tensor) -> Tensor:
        """A new tensor ``(*rows.shape, ...)``, which a module may overwrite."""
        batch = self.x.index_select(0, rows.flatten()).view(*rows.shape, *self.x.shape[1:])
        if self.is_ids:
            return batch
        batch = batch.to(self._dtype)
        if self._scale_and_shift is not None:
            batch.mul_(self._scale_and_shift[0]).add_(self._scale_and_shift[1])
        return batch
