"""Refusing a config that does not fit its model or data, before anything is trained."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._utils import seeds
from .._utils.calling import invoke
from .._utils.python_state import own_copy, preserved
from ..data.features import layout
from .augment import CropFlip
from .factory import floating_type
from .job import Job

_TRANSFORM_TRIALS = 8


def check_job(job: Job) -> None:
    config = job.config
    timeline = job.timeline
    x = job.pool.x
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
    if str(getattr(config.augment, "__module__", "")).startswith("torchvision."):
        _check_not_clipped(job, config.augment)
    if timeline.batch_rows(min(timeline.steps, timeline.steps_per_epoch)) == 1:
        _check_one_row(job)


def _check_not_clipped(job: Job, transform: Any) -> None:
    """torchvision's changes of colour clip floats to [0, 1], which would ruin normalised images."""
    images = job.pool.sample(job.sets.rows[0, :4], job.device, job.pool.dtype)
    if not isinstance(images, Tensor) or (images < 0).float().mean() < 0.1:
        return
    for seed in range(_TRANSFORM_TRIALS):
        seeds.seed_everything(seed, job.device)
        result = own_copy(transform)(images.clone())
        if result.min() >= 0 and result.max() == 1:
            raise ValueError(
                f"augment clips the images to [0, 1], as torchvision's colour transforms do, but they range from "
                f"{images.min():.3g} to {images.max():.3g}; give Data normalize=(0, 1), or floats from 0 to 1, and "
                "normalise inside the model"
            )


def _check_one_row(job: Job) -> None:
    """BatchNorm cannot train on one value a channel, and would say so only at the end of the first epoch."""
    try:
        _in_training(job, rows=1)
    except ValueError as error:
        size = job.timeline.size
        batch_size = job.timeline.batch_size
        advice = "give Net drop_last=True, or another batch_size" if batch_size > 1 else "use a larger batch"
        raise ValueError(
            f"{size} rows in batches of {batch_size} leave a batch of one row, which the model cannot train on "
            f"({error}); {advice}"
        ) from error


def differs_in_training(job: Job) -> bool:
    """Tell whether the model returns something else in training, such as several heads, for the user's own loss."""
    if job.make_loss().custom is None:
        return False
    rows = job.timeline.batch_size
    output = _in_training(job, rows)
    try:
        job.forward.read(output, rows)
    except ValueError:
        return True
    return False


def _in_training(job: Job, rows: int) -> object:
    """Return what a new module gives for a batch in training mode."""
    with preserved(job.config.model), torch.no_grad():
        module = job.factory.build(job.sets.seeds[0]).to(job.device)
        return invoke(module, job.pool.sample(job.sets.rows[0, :rows], job.device, floating_type(module)))
