"""Refusing a config that does not fit its model or data, before anything is trained."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._utils import seeds
from .._utils.calling import invoke
from ..data.features import layout
from ..identity import own_copy, preserved
from .augment import CropFlip, CutMix, Cutout, ImageAugmentation, Mixup, is_built_in
from .factory import floating_type
from .job import Job

_TRANSFORM_TRIALS = 8


def check_job(job: Job) -> None:
    config = job.config
    timeline = job.timeline
    _check_recipe(job)
    dtype = floating_type(job.probe_model)
    if config.precision != "float32" and dtype != torch.float32:
        raise ValueError(f"precision={config.precision!r} needs a float32 model, but this one is {dtype}")
    on_gpu = config.precision == "bfloat16" and job.device.type == "cuda"
    if on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise ValueError(
            "precision='bfloat16' needs compute capability 8.0; this GPU would emulate it, so use 'float32'"
        )
    if timeline.eval_steps[-1] > timeline.steps:
        length = f"{config.steps} steps" if config.steps else f"{config.epochs} epochs"
        raise ValueError(f"checkpoints must lie within the {length} of training, but one is {max(config.checkpoints)}")
    if timeline.batch_rows(min(timeline.steps, timeline.steps_per_epoch)) == 1:
        _check_one_row(job)


def _check_recipe(job: Job) -> None:
    """Refuse augmentations and mixes that do not suit the inputs or the labels."""
    x = job.pool.x
    parts = [*job.config.augmentations, job.config.mix]
    for part in (part for part in parts if isinstance(part, ImageAugmentation | Mixup)):
        name = type(part).__name__
        blends = type(part) is Mixup
        if not isinstance(x, Tensor) or job.pool.has_ids or not (blends or x.ndim in (3, 4)):
            needed = "one tensor of numbers, not token ids" if blends else "images (rows, channels, height, width)"
            raise ValueError(f"{name} needs {needed}, but x is {layout(x)}")
        if isinstance(part, CropFlip | CutMix) and len(job.forward.head.positions) > 1:
            raise ValueError(f"{name} would move pixels but not their labels; move both in a Custom training function")
        if isinstance(part, Cutout) and part.size >= 2 * max(x.shape[-2:]) - 1:
            raise ValueError(f"Cutout's size of {part.size} pixels would erase all of each image of x, {layout(x)}")
    for at, own in enumerate(job.config.augmentations):
        placed = [later for later in parts[at + 1 :] if isinstance(later, Cutout | CutMix)]
        if not is_built_in(own) and (placed or type(own).__module__.startswith("torchvision.")):
            _try_transform(job, own, placed)


def _try_transform(job: Job, transform: Any, placed: list[Any]) -> None:
    """Refuse one that clips normalised images, or that resizes them before others are ``placed`` by their size."""
    for seed in range(_TRANSFORM_TRIALS):
        images = job.pool.sample(job.sets.rows[0, :4], job.device, job.pool.dtype)
        if not isinstance(images, Tensor):
            return
        normalised = (images < 0).float().mean() > 0.1
        seeds.seed_everything(seed, job.device)
        with preserved(transform):
            result = own_copy(transform)(images.clone())
        if placed and getattr(result, "shape", images.shape)[-2:] != images.shape[-2:]:
            raise ValueError(f"{type(placed[0]).__name__} needs images of the pool's size, but augment resizes them")
        if (
            normalised
            and type(transform).__module__.startswith("torchvision.")
            and result.min() >= 0
            and result.max() == 1
        ):
            raise ValueError(
                f"augment clips the images to [0, 1], as torchvision's colour transforms do, but they range from "
                f"{images.min():.3g} to {images.max():.3g}; give Data normalize=(0, 1), or floats from 0 to 1, and "
                "normalise inside the model"
            )


def _check_one_row(job: Job) -> None:
    """Refuse a last batch of one row now, as BatchNorm would only at the end of the first epoch."""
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
    return type(output) is tuple


def _in_training(job: Job, rows: int) -> object:
    """Return what a new module gives for a batch in training mode."""
    with preserved(job.config.model), torch.no_grad():
        module = job.factory.build(job.sets.seeds[0]).to(job.device)
        return invoke(module, job.pool.sample(job.sets.rows[0, :rows], job.device, floating_type(module)))
