"""``train``: check a job, put it on its device, and run it under the engine that suits it."""

from __future__ import annotations

import warnings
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
from ..results.parts import Checkpoints
from .augment import CropFlip, CutMix, Cutout, ImageAugmentation, Mixup, is_built_in
from .config import EarlyStopping, TrainConfig
from .device_dataset import DeviceDataset, dataset_of, load_dataset
from .engines.loop import prefers_channels_last
from .factory import ModelFactory, floating_type, try_rows
from .fit import FitContext, Fitted, Workload
from .forward import Forward, Predictor
from .job import Job, hold_out
from .meaning import check_outputs, fit_layout_to_loss
from .precision import isolated
from .readable import describe_member
from .schedules import WarmupCosine, resolve_schedule
from .selection import choose_engine, workload_of
from .trainer import Results, Trainer


def train(config: TrainConfig, data: Data, sets: TrainingSets, context: FitContext) -> Fitted:
    with isolated(context.device, config.precision):
        pool = dataset_of(data.x, data._normalization)
        job = make_job(config, data, pool, sets, context.device)
        points = dataset_of(data.x_eval, data._normalization, data._sections)
        points = load_dataset(points, job.device, job.pool.dtype)
        noisy = "a training set with Gaussian label noise (integer labels are flipped instead)"
        job.forward.head.check_labels(job.sets.labels, noisy)
        output = check_outputs(job, data)
        identical_start = job.factory.starts_equal(job.probe_model)
        job = replace(job, channels_last=prefers_channels_last(job), resumable=context.saver is not None)
        with preserved(config.model, config.functions()):
            built = describe_member(job)
        if isinstance(config.scheduler, WarmupCosine):  # that says more than the LambdaLR which it builds
            del built["scheduler"]
        engine, passed_over, results = _train_with_fallback(job, points, context)
    outputs = results.tensors["outputs"]
    errors = results.tensors["train_error"]
    epochs = tuple(map(job.timeline.epoch, job.timeline.eval_steps))
    steps = job.timeline.eval_steps if config.steps else None
    predictor = Predictor(
        modules=tuple(results.modules),
        forward=job.forward,
        normalization=data._normalization,
        batch_size=config.eval_batch_size,
        device=job.device,
        dtype=job.pool.dtype,
    )
    return Fitted(
        outputs=outputs[:, -1].contiguous(),
        train_error=errors[:, -1].contiguous(),
        checkpoints=Checkpoints(epochs, outputs[:, :-1], errors[:, :-1], steps) if config.checkpoints else None,
        history=results.tensors["history"],
        stopped_at=results.tensors["stopped_at"],
        output=output,
        class_dim=job.forward.class_dim,
        parameters=sum(p.numel() for p in job.probe_model.parameters() if p.requires_grad),
        built=built,
        engine=engine,
        passed_over=passed_over,
        identical_start=identical_start,
        modules=tuple(results.modules) if context.keep_modules else None,
        predict=predictor if context.keep_modules else None,
    )


def _train_with_fallback(job: Job, points: DeviceDataset, context: FitContext) -> tuple[str, dict[str, str], Results]:
    """Try the engines in turn. Returns the one that trained the job, why the faster ones did not, and its results.

    An error of the user's is raised by the loop as it is. One that the loop does not repeat was the engine's own.
    """
    choice = choose_engine(job, context)
    for engine in choice:
        try:
            results = Trainer(engine, job, points, context, choice.passed_over).fit()
            break
        except Exception as error:
            choice.note_failure(engine.name, error)
    for failed in choice.unexpected:
        warnings.warn(
            f"engine {failed!r} failed unexpectedly ({choice.passed_over[failed]}), so {engine.name!r} trained the "
            f"members. The results are sound. Please report it, with the traceback that engine={failed!r} gives",
            RuntimeWarning,
            stacklevel=2,
        )
    return engine.name, choice.passed_over, results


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
    """Call it within ``isolated``. It refuses what does not fit together, before anything is trained."""
    factory = ModelFactory(config, pool, device)
    probe_model = factory.build(sets.seeds[0]).to(device)
    output, rows = try_rows(probe_model, pool)
    forward = Forward.reading(output, rows, config.head_name, data, config.precision, config.class_dim)
    validation = None
    if isinstance(config.stop, EarlyStopping):
        sets, validation = hold_out(sets, config.stop.validation, data.clusters)
    job = Job(
        config=config,
        pool=load_dataset(pool, device, floating_type(probe_model)),
        sets=sets,
        validation=validation,
        forward=forward,
        factory=factory,
        probe_model=probe_model,
    )
    check_job(job)
    config = resolve_schedule(config, partial(factory.build, sets.seeds[0]), sets.rows.shape[1])
    job = replace(job, config=config, forward=replace(forward, raw_in_training=differs_in_training(job)))
    return replace(job, forward=fit_layout_to_loss(job, data, tuple(output_tensor(output).shape[1:])))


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
