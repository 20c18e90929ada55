"""Predictions of modules that are already trained."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._utils import seeds
from ..data.features import Normalization
from .device_dataset import DeviceDataset
from .forward import Forward
from .lazy_dataset import dataset_of
from .precision import float32_arithmetic


def outputs_in_batches(
    module: nn.Module, forward: Forward, dataset: DeviceDataset, batches: Iterator[Tensor]
) -> Iterator[Tensor]:
    """Yield the module's outputs in evaluation mode, on the host and in at least float32."""
    module.eval()
    for source, rows in dataset.read_ahead(batches):
        with torch.no_grad():
            outputs = forward(module, source.take(rows))
        yield outputs.to("cpu", torch.promote_types(outputs.dtype, torch.float32), copy=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class Predictor:
    """Maps inputs in the form of a ``Data``'s to outputs ``(members, rows, outputs)``. Modules stay on the host."""

    modules: Sequence[nn.Module]
    forward: Forward
    normalization: Normalization | None
    batch_size: int
    device: torch.device
    dtype: torch.dtype

    def __call__(self, x: Any) -> Tensor:
        dataset = dataset_of(x, self.normalization).on(self.device, self.dtype, on_host=True)
        with seeds.fork_rng(self.device), float32_arithmetic(self.device, self.forward.precision):
            return torch.stack([self._predict(member, dataset) for member in range(len(self.modules))])

    def _predict(self, member: int, dataset: DeviceDataset) -> Tensor:
        seeds.seed_everything(seeds.derive(member, "predict"), self.device)
        module = self.modules[member].to(self.device)
        try:
            return torch.cat([*outputs_in_batches(module, self.forward, dataset, dataset.in_order(self.batch_size))])
        finally:
            module.cpu()
