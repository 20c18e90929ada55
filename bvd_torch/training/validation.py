"""Refusing a config that does not fit its model or data, before anything is trained."""

from __future__ import annotations

import torch
from torch import Tensor

from .._utils.python_state import preserved
from ..data.features import layout
from .augment import CropFlip
from .factory import floating_type, try_rows
from .forward import invoke
from .job import Job


def check_job(job: Job) -> None:
    config, timeline, x = job.config, job.timeline, job.pool.x
    if isinstance(config.augment, CropFlip) and (not isinstance(x, Tensor) or x.ndim not in (3, 4) or job.pool.has_ids):
        raise ValueError(f"CropFlip needs images (rows, channels, height, width), but x is {layout(x)}")
    dtype = floating_type(job.probe_model)
    if config.precision != "float32" and dtype != torch.float32:
        raise ValueError(f"precision={config.precision!r} needs a float32 model, but this one is {dtype}")
    if timeline.eval_steps[-1] > timeline.steps:
        raise ValueError(
            f"checkpoints must lie within the {timeline.epoch(timeline.steps):g} epochs of training, but "
            f"one is {max(config.checkpoints)}"
        )
    job.forward.read(*try_rows(job.probe_model, job.pool))
    if timeline.batch_rows(min(timeline.steps, timeline.steps_per_epoch)) == 1:
        _check_one_row(job)


def _check_one_row(job: Job) -> None:
    """BatchNorm cannot train on one value a channel, and would say so only at the end of the first epoch."""
    with preserved(job.config.model), torch.no_grad():
        module = job.factory.build(job.sets.seeds[0]).to(job.device)
        try:
            invoke(module, job.pool.sample(torch.arange(1), job.device, floating_type(module)))
        except ValueError as error:
            size, batch_size = job.timeline.size, job.timeline.batch_size
            advice = "give Net drop_last=True, or another batch_size" if batch_size > 1 else "use a larger batch"
            raise ValueError(
                f"{size} rows in batches of {batch_size} leave a batch of one row, which the model cannot train on "
                f"({error}); {advice}"
            ) from error
