"""Predictions at the points and error on the training sets, at each checkpoint and at the end."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from .._utils import seeds
from ..data.features import Inputs, map_inputs
from .batches import Batches
from .forward import predict
from .job import Finished, Job
from .losses import squared_errors

Forward = Callable[[Inputs], Tensor]


def alone(job: Job, module: nn.Module) -> Forward:
    """One module as a block of one member."""
    return lambda x: predict(job, module, map_inputs(lambda tensor: tensor[0], x))[None]


class Recorder:
    """``forward`` maps ``(members, batch, ...)`` to ``(members, batch, outputs)``, in ``module``'s mode."""

    def __init__(self, job: Job, module: nn.Module, forward: Forward, batches: Batches) -> None:
        self._job, self._module, self._forward, self._batches = job, module, forward, batches
        self._stops = set(job.eval_steps)
        self.kept: dict[str, list[Tensor]] = {"outputs": [], "errors": []}
        # The same under every engine, as a module may use its batch's statistics even in evaluation mode.
        self._rows = 4 * job.config.batch_size

    def after(self, step: int) -> None:
        if step not in self._stops:
            return
        # A module that draws in evaluation mode must train the same with and without checkpoints.
        draws = seeds.fork_rng(self._job.device) if step < self._job.steps else nullcontext()
        self._module.eval()
        with torch.no_grad(), draws:
            self.kept["outputs"].append(self._at_points())
            self.kept["errors"].append(self._train_error())
        self._module.train()

    def finished(self, modules: list[nn.Module]) -> Finished:
        return Finished(torch.stack(self.kept["outputs"], 1), torch.stack(self.kept["errors"], 1), modules)

    def _at_points(self) -> Tensor:
        points, members, outputs = self._job.points, len(self._batches.rows), []
        for rows in torch.arange(len(points), device=points.storage_device).split(self._rows):
            x = map_inputs(lambda tensor: tensor.expand(members, *tensor.shape), points.take(rows))
            outputs.append(_widen(self._forward(x)).cpu())
        return torch.cat(outputs, 1)

    def _train_error(self) -> Tensor:
        """The share of wrong labels or the mean squared error; NaN for a member whose outputs are not finite."""
        job, rows, labels = self._job, self._batches.rows, self._batches.labels
        total = torch.zeros(len(rows), dtype=torch.float64, device=job.device)
        for part, truth in zip(rows.split(self._rows, 1), labels.to(job.device).split(self._rows, 1), strict=True):
            seen = _widen(self._forward(job.pool.take(part)))
            errors = seen.max(-1).indices != truth if job.classifies else squared_errors(seen.double(), truth)
            total += errors.sum(1).double().where(seen.isfinite().flatten(1).all(1), torch.nan)
        return total.cpu() / job.size


def _widen(outputs: Tensor) -> Tensor:
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))
