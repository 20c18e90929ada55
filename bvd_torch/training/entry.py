"""``train``: check a job, put it on its device, and run it under the engine that suits it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from .._utils import seeds
from ..data.features import layout, map_inputs
from .augment import CropFlip
from .blocks import footprint, load_data
from .engines.stacked.dense import is_dense
from .factory import ModelFactory, floating_type, try_rows
from .forward import float32_arithmetic, read_output
from .job import Finished, Job
from .memory_format import prefers_channels_last
from .selection import Choice, Chooser

# The memory of a large GPU, and about the operations that repay starting a job of their own.
_GPU_BYTES, _WORTH_A_JOB = 80 * 2**30, 1e11


@dataclass(frozen=True, eq=False)
class Trained:
    finished: Finished
    choice: Choice
    parameters: int
    identical_start: bool


def train(job: Job) -> Trained:
    with _isolated(job):
        members = ModelFactory(job.config, job.pool, job.device)
        probe_model = members.build(job.seeds[0])
        identical = members.starts_equal(probe_model)
        _check(job, probe_model.to(job.device))
        job = load_data(job, floating_type(probe_model))
        job = replace(job, channels_last=prefers_channels_last(job, members, probe_model))
        choice, finished = Chooser(job, members, probe_model).train()
    return Trained(finished, choice, sum(p.numel() for p in probe_model.parameters() if p.requires_grad), identical)


def estimate_workload(job: Job, cuda: bool) -> tuple[int, float]:
    """How many members to give one job, in whole blocks, and about the operations that each takes."""
    with _isolated(job):
        probe_model = ModelFactory(job.config, job.pool, job.device).build(job.seeds[0]).to(job.device)
        _check(job, probe_model)
        few = replace(job.pool, x=map_inputs(lambda rows: rows[:4], job.pool.x)).on(
            job.device, floating_type(probe_model)
        )
        member = footprint(replace(job, pool=few), probe_model)
    cost = job.steps * (1.5 * member.weights * job.batch_size + 100 * member.activations)
    if job.config.block_size is not None:
        return job.config.block_size, cost
    if cuda:
        return member.gpu_block(_GPU_BYTES), cost
    alone = member.faster_alone and job.config.engine != "stacked" and not is_dense(probe_model, few)
    block = 1 if alone else member.cpu_block
    return block * max(1, int(_WORTH_A_JOB / (block * cost))), cost


def _check(job: Job, module: nn.Module) -> None:
    """Refuse what does not fit together, before anything is trained."""
    config, x = job.config, job.pool.x
    if isinstance(config.augment, CropFlip) and (not isinstance(x, Tensor) or x.ndim not in (3, 4) or job.pool.has_ids):
        raise ValueError(f"CropFlip needs images (rows, channels, height, width), but x is {layout(x)}")
    if config.precision != "float32" and floating_type(module) != torch.float32:
        raise ValueError(
            f"precision={config.precision!r} needs a float32 model, but this one is {floating_type(module)}"
        )
    if config.checkpoints and max(config.checkpoints) * job.steps_per_epoch > job.steps:
        raise ValueError(
            f"checkpoints must lie within the {job.steps / job.steps_per_epoch:g} epochs of training, but "
            f"one is {max(config.checkpoints)}"
        )
    read_output(job, *try_rows(module, job.pool))


@contextmanager
def _isolated(job: Job) -> Iterator[None]:
    """Train the same whatever mode the caller is in, and leave its generators and settings as they were."""
    with ExitStack() as stack:
        if job.device.type == "cuda":
            stack.enter_context(torch.cuda.device(job.device))
        stack.enter_context(seeds.fork_rng(job.device))
        stack.enter_context(float32_arithmetic(job))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(job.device.type, enabled=False))
        yield
