"""Predictions and errors: those of a block in training, and those of modules that are already trained."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._utils import seeds
from ..data.features import Normalization
from .device_dataset import DeviceDataset
from .engines.protocol import Runner
from .factory import start_training
from .forward import Forward
from .job import Block
from .lazy_dataset import dataset_of
from .precision import float32_arithmetic


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Predict without gradients, and then go back to training. Layers that were not training stay so."""
    resting = [layer for layer in module.modules() if not layer.training] if module.training else []
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        start_training(module, resting)


def predict_points(runner: Runner, points: DeviceDataset) -> Tensor:
    """Return the outputs ``(members, points, ..., outputs)`` on the host."""
    batches = points.read_ahead(points.in_order(runner.eval_batch_size))
    return torch.cat([_widen(runner.predict(source, rows)).cpu() for source, rows in batches], 1)


def train_error(runner: Runner, block: Block) -> Tensor:
    """Return the share of wrong labels or the mean squared error; NaN for a member whose outputs are not finite."""
    job = block.job
    total = torch.zeros(len(block), dtype=torch.float64, device=job.device)
    count = torch.zeros_like(total)
    row_batches = job.pool.read_ahead(block.rows.split(runner.eval_batch_size, 1))
    label_batches = block.labels.to(job.device).split(runner.eval_batch_size, 1)
    for (source, rows), labels in zip(row_batches, label_batches, strict=True):
        outputs = _widen(runner.predict(source, rows))
        errors, counts = job.forward.head.errors(outputs, labels)
        total += errors
        count += counts
    return (total / count.clamp(min=1)).cpu()


def validation_loss(runner: Runner, block: Block) -> Tensor:
    """Return each member's training loss, in evaluation mode, on its held-out rows."""
    job = block.job
    validation = block.job.validation
    assert validation is not None
    own = slice(block.members.start, block.members.stop)
    rows = validation.rows[own].to(job.pool.storage_device)
    batches = job.pool.read_ahead(rows.split(runner.eval_batch_size, 1))
    outputs = torch.cat([_widen(runner.predict(source, part)) for source, part in batches], 1)
    labels = job.forward.head.shape_labels(validation.labels[own].to(job.device), outputs.dtype)
    counted = validation.counted[own].to(job.device)
    if job.forward.raw_in_training:  # the user's loss does not take these outputs, so the head's own stands in
        job = replace(job, config=replace(job.config, loss=None))
    loss = job.make_loss()
    with torch.no_grad():
        if loss.custom is not None:
            members = zip(outputs, labels, counted, strict=True)
            return torch.stack([job.make_loss().of_member(z[keep], y[keep]) for z, y, keep in members]).cpu()
        losses, counts = loss.of_rows(outputs, labels)
    return (losses.where(counted, 0).sum(1) / counts.where(counted, 0).sum(1)).cpu()


def _widen(outputs: Tensor) -> Tensor:
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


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
