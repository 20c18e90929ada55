"""Predictions at the points and error on the training sets, a batch at a time."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .job import Job
from .losses import squared_errors


def batch_size(job: Job) -> int:
    """The same under every engine, as a module may use its batch's statistics even in evaluation mode."""
    return 4 * job.recipe.batch_size


@torch.no_grad()
def evaluate(job: Job, forward: Callable[[Tensor], Tensor], rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Outputs ``(members, points, outputs)`` and training error ``(members,)``, on the host.

    ``forward`` maps ``(members, batch, ...)`` to ``(members, batch, outputs)``. The error is the share of
    wrong labels or the mean squared error, and NaN for a member whose outputs are not finite.
    """
    members, step = len(rows), batch_size(job)
    outputs = []
    for part in torch.arange(len(job.points), device=job.device).split(step):
        batch = job.points.take(part)
        outputs.append(_widen(forward(batch.expand(members, *batch.shape))).cpu())
    total = torch.zeros(members, dtype=torch.float64, device=job.device)
    for part, truth in zip(rows.split(step, 1), labels.split(step, 1), strict=True):
        seen = _widen(forward(job.pool.take(part)))
        errors = seen.max(-1).indices != truth if job.classifies else squared_errors(seen.double(), truth)
        total += errors.sum(1).double().where(seen.isfinite().flatten(1).all(1), torch.nan)
    return torch.cat(outputs, 1).contiguous(), total.cpu() / job.size


def _widen(outputs: Tensor) -> Tensor:
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))
