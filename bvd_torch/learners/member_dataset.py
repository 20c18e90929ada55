"""One member's training set as a torch ``Dataset``, for the user's own training code."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..data import Data
from ..data.features import Inputs, map_inputs, tensors_in
from ..data.lazy import LazyRows, example_of
from ..training.device_dataset import CPU, DeviceDataset


def input_type(data: Data) -> torch.dtype:
    """That of the data's floating inputs. Pixels get torch's default."""
    floating = (tensor.dtype for tensor in tensors_in(example_of(data.x)) if tensor.is_floating_point())
    return next(floating, torch.get_default_dtype())


class MemberDataset(Dataset[Any]):
    """Gives ``(input, label)`` on the host or, with a ``label_key``, one dict. Each item is a copy.

    As of a ``TensorDataset``, a slice gives a batch, so ``dataset[:]`` is the whole training set.
    ``rows`` are the member's rows of the pool, and ``targets`` its labels, with any noise.
    """

    def __init__(self, data: Data, rows: Tensor, labels: Tensor, label_key: str | None) -> None:
        dtype = input_type(data)
        self.rows = rows.clone()
        self.targets = labels.to(dtype if labels.is_floating_point() else labels.dtype, copy=True)
        self._x = data.x
        self._label_key = label_key
        # It is given the rows that are asked for, to cast and normalise them.
        example = map_inputs(lambda tensor: tensor[:1], example_of(data.x))
        self._preparation = DeviceDataset(example, data._normalization).on(CPU, dtype)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self.rows[index]
        if isinstance(self._x, LazyRows):
            batch, _ = self._x.read(rows.flatten().tolist())
        else:
            batch = map_inputs(lambda tensor: tensor[rows.flatten()].cpu(), self._x)
        x = self._preparation.holding(batch).take(torch.arange(rows.numel(), device="cpu").view(rows.shape))
        return self._item(x, self.targets[index].clone())

    def __getitems__(self, positions: list[int]) -> list[Any]:
        """``DataLoader`` asks for a batch's items at once, which is several times faster."""
        batch = self[torch.as_tensor(positions, device="cpu")]
        if self._label_key is not None:
            return _unbind(batch)
        return list(zip(_unbind(batch[0]), batch[1], strict=True))

    def _item(self, x: Inputs, label: Tensor) -> Any:
        if self._label_key is None:
            return x, label
        return (x if isinstance(x, dict) else {"x": x}) | {self._label_key: label}


def _unbind(batch: Inputs) -> list[Any]:
    if isinstance(batch, Tensor):
        return list(batch)
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
