"""Predictions at the points and error on the training sets."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .device_dataset import DeviceDataset
from .engines.protocol import Runner
from .job import Block
from .losses import squared_errors


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        module.train()


def predict_points(runner: Runner, points: DeviceDataset) -> Tensor:
    """``(members, points, outputs)`` on the host."""
    batches = points.read_ahead(points.in_order(runner.eval_batch_size))
    return torch.cat([_widen(runner.predict(source, rows)).cpu() for source, rows in batches], 1)


def train_error(runner: Runner, block: Block) -> Tensor:
    """The share of wrong labels or the mean squared error; NaN for a member whose outputs are not finite."""
    job = block.job
    total = torch.zeros(len(block), dtype=torch.float64, device=job.device)
    row_batches = job.pool.read_ahead(block.rows.split(runner.eval_batch_size, 1))
    label_batches = block.labels.to(job.device).split(runner.eval_batch_size, 1)
    for (source, rows), labels in zip(row_batches, label_batches, strict=True):
        outputs = _widen(runner.predict(source, rows))
        if job.forward.classifies:
            errors = outputs.max(-1).indices != labels
        else:
            errors = squared_errors(outputs.double(), labels)
        total += errors.sum(1).double().where(outputs.isfinite().flatten(1).all(1), torch.nan)
    return total.cpu() / block.rows.shape[1]


def _widen(outputs: Tensor) -> Tensor:
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))
