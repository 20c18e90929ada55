"""Refusing a config that does not fit its model or data, before anything is trained."""

from __future__ import annotations

import warnings
from contextlib import suppress

import torch
from torch import Tensor

from .._utils.calling import invoke
from .._utils.python_state import preserved
from ..data.features import layout
from .augment import CropFlip
from .factory import floating_type
from .job import Job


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
    if timeline.batch_rows(min(timeline.steps, timeline.steps_per_epoch)) == 1:
        _check_one_row(job)


def _check_one_row(job: Job) -> None:
    """BatchNorm cannot train on one value a channel, and would say so only at the end of the first epoch."""
    with preserved(job.config.model), torch.no_grad():
        module = job.factory.build(job.sets.seeds[0]).to(job.device)
        try:
            invoke(module, job.pool.sample(torch.arange(1), job.device, floating_type(module)))
        except ValueError as error:
            size = job.timeline.size
            batch_size = job.timeline.batch_size
            advice = "give Net drop_last=True, or another batch_size" if batch_size > 1 else "use a larger batch"
            raise ValueError(
                f"{size} rows in batches of {batch_size} leave a batch of one row, which the model cannot train on "
                f"({error}); {advice}"
            ) from error


def check_labels(job: Job) -> None:
    head = job.forward.head
    head.check_labels(job.sets.labels, "a training set with Gaussian label noise (integer labels are flipped instead)")
    if job.config.output is None and callable(job.config.loss) and not head.classifies:
        # A loss that cannot be probed raises its own error in training, or means no harm.
        name = None
        with preserved(job.config.loss), suppress(Exception):
            name = _head_that_the_loss_implies(job)
        if name is not None:
            warnings.warn(
                f"the loss is least where the outputs are the labels' {name.replace('_', ' ')}, but they are "
                f"decomposed as predicted values, which gives wrong terms; give Net output={name!r}",
                stacklevel=2,
            )


def _head_that_the_loss_implies(job: Job) -> str | None:
    """By what the loss does, as it may be any function: whether it prefers logits or logs to the labels themselves."""
    labels = job.forward.head.shape_labels(job.sets.labels[:1, : job.timeline.batch_size], job.pool.dtype)
    labels = labels[0].to(job.device)
    if (labels < 0).any():
        return None
    candidates = {"values": labels, "log_rate": labels.clamp(min=1e-4).log()}
    if (labels <= 1).all():
        candidates["binary_logits"] = labels.logit(1e-4)
    loss = job.make_loss()
    with torch.no_grad():
        losses = {name: float(loss.of_member(outputs.clone(), labels)) for name, outputs in candidates.items()}
    best = min(losses, key=losses.__getitem__)
    return None if best == "values" else best
