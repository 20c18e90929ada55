"""``train``: check a job, put it on its device, and run it under the engine that suits it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch

from .._utils import seeds
from .._utils.calling import output_tensor
from ..data import Data
from ..data.features import map_inputs
from ..data.lazy import LazyRows, example_of
from ..identity import preserved
from ..plans import TrainingSets
from ..results.parts import Checkpoints
from .blocks import load_dataset
from .config import TrainConfig
from .device_dataset import DeviceDataset
from .evaluation import Predictor
from .factory import ModelFactory, floating_type, try_rows
from .fit import FitContext, Fitted, Workload
from .forward import Forward
from .job import Job
from .lazy_dataset import dataset_of
from .meaning import check_outputs, fit_layout_to_loss
from .memory_format import prefers_channels_last
from .precision import float32_arithmetic
from .readable import describe_member
from .schedules import WarmupCosine, resolve_schedule
from .selection import choose_engine, workload_of
from .stopping import EarlyStopping, hold_out
from .trainer import Results, Trainer
from .validation import check_job, differs_in_training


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


@contextmanager
def isolated(device: torch.device, precision: str | None) -> Iterator[None]:
    """Train the same whatever mode the caller is in, and leave its generators and settings as they were."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        stack.enter_context(seeds.fork_rng(device))
        if precision is not None:
            stack.enter_context(float32_arithmetic(device, precision))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield
