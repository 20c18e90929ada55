"""``train``: make a job, refuse it if its parts do not fit together, and run it under the engine that suits it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._utils import seeds
from .._utils.calling import invoke, output_tensor
from ..data import Data
from ..data.features import layout, map_inputs
from ..data.lazy import LazyRows, example_of
from ..identity import own_copy, preserved
from ..plans import TrainingSets
from ..results.record import Fitted
from .augment import CropFlip, CutMix, Cutout, ImageAugmentation, Mixup, is_built_in
from .config import EarlyStopping, TrainConfig, hold_out
from .device_dataset import DeviceDataset, dataset_of, load_dataset
from .factory import ModelFactory, floating_type, try_rows
from .fit import FitContext, Workload
from .forward import Forward, Predictor
from .job import Job
from .meaning import check_outputs, fit_layout_to_loss
from .precision import isolated
from .readable import describe_member
from .schedules import WarmupCosine, resolve_schedule
from .selection import train_under_best_engine, workload_of

# A transform may act only now and then, so it is tried under this many seeds.
_TRANSFORM_TRIALS = 8


def train(config: TrainConfig, data: Data, sets: TrainingSets, context: FitContext) -> Fitted:
    """Train a member on each of the ``sets``, and predict at the data's points."""
    with isolated(context.device, config.precision):
        job = make_job(config, data, dataset_of(data.x, data._normalization), sets, context.device)
        job = replace(job, resumable=context.saver is not None)
        points = dataset_of(data.x_eval, data._normalization, data._sections)
        points = load_dataset(points, job.device, job.pool.dtype)
        noisy = "a training set with Gaussian label noise (integer labels are flipped instead)"
        job.forward.head.check_labels(job.sets.labels, noisy)
        output = check_outputs(job, data)
        identical_start = job.factory.starts_equal(job.probe_model)
        with preserved(config.model, config.functions()):
            built = describe_member(job)
        if isinstance(config.scheduler, WarmupCosine):  # that says more than the LambdaLR which it builds
            del built["scheduler"]
        trainer = train_under_best_engine(job, points, context)
    outputs = trainer.results["outputs"]
    errors = trainer.results["train_error"]
    eval_steps = job.timeline.eval_steps if config.checkpoints else ()
    modules = tuple(trainer.modules)
    predictor = Predictor(
        modules=modules,
        forward=job.forward,
        normalization=data._normalization,
        batch_size=config.eval_batch_size,
        device=job.device,
        dtype=job.pool.dtype,
    )
    return Fitted(
        outputs=outputs[:, -1].contiguous(),
        train_error=errors[:, -1].contiguous(),
        epochs=tuple(map(job.timeline.epoch, eval_steps)),
        steps=eval_steps if config.steps else (),
        history=trainer.results["history"],
        stopped_at=trainer.results["stopped_at"],
        output=output,
        parameters=sum(p.numel() for p in job.probe_model.parameters() if p.requires_grad),
        settings=built,
        engine=trainer.engine.name,
        passed_over=trainer.passed_over,
        identical_start=identical_start,
        modules=modules or None,
        _checkpoint_outputs=outputs[:, :-1] if eval_steps else None,
        _checkpoint_train_error=errors[:, :-1] if eval_steps else None,
        _predict=predictor if modules else None,
        _class_dim=job.forward.class_dim,
    )


def estimate_workload(config: TrainConfig, data: Data, size: int, device: torch.device, cuda: bool) -> Workload:
    """Estimate the work for members of ``size`` rows that train on CUDA or not. The probe model runs on ``device``."""
    rows = torch.zeros(1, config.training_rows(size), dtype=torch.int64, device="cpu")
    sets = TrainingSets(rows, data.y[rows], seeds=(0,), private_seeds=(0,))
    config = replace(config, stop=None)
    few_rows = DeviceDataset(map_inputs(lambda x: x[:4], example_of(data.x)), data._normalization)
    with isolated(device, config.precision):
        job = make_job(config, data, few_rows, sets, device)
        return workload_of(job, cuda=cuda, lazy=isinstance(data.x, LazyRows))


def make_job(config: TrainConfig, data: Data, pool: DeviceDataset, sets: TrainingSets, device: torch.device) -> Job:
    """Put a job on its device, and refuse what does not fit together. Call it within ``isolated``."""
    factory = ModelFactory(config, pool, device)
    probe_model = factory.build(sets.seeds[0]).to(device)
    output, rows = try_rows(probe_model, pool)
    forward = Forward.reading(output, rows, config.head_name, data, config.precision, config.class_dim)
    validation = None
    if isinstance(config.stop, EarlyStopping):
        sets, validation = hold_out(sets, config.stop, data.clusters)
    job = Job(
        config=config,
        pool=load_dataset(pool, device, floating_type(probe_model)),
        sets=sets,
        validation=validation,
        forward=forward,
        factory=factory,
        probe_model=probe_model,
    )
    _check_recipe(job)
    _check_settings(job)
    config = resolve_schedule(config, partial(factory.build, sets.seeds[0]), sets.rows.shape[1])
    job = replace(job, config=config, forward=replace(forward, raw_in_training=_differs_in_training(job)))
    return replace(job, forward=fit_layout_to_loss(job, data, tuple(output_tensor(output).shape[1:])))


def _check_settings(job: Job) -> None:
    """Refuse a precision, a checkpoint or a batch size that the model, the device or the length rules out."""
    config = job.config
    timeline = job.timeline
    dtype = job.pool.dtype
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
        if not is_built_in(own) and (placed or _is_torchvisions(own)):
            _try_transform(job, own, placed)


def _is_torchvisions(transform: object) -> bool:
    return type(transform).__module__.startswith("torchvision.")


def _try_transform(job: Job, transform: Any, placed: list[Any]) -> None:
    """Refuse a transform that clips normalised images, or resizes them before others are ``placed`` by their size."""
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
        if normalised and _is_torchvisions(transform) and result.min() >= 0 and result.max() == 1:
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


def _differs_in_training(job: Job) -> bool:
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
