"""Whether a job goes to worker processes, and to how many."""

from __future__ import annotations

import io
import logging
import math
import multiprocessing
import sys
import threading
from dataclasses import dataclass

import torch
from tqdm import tqdm

from ..._utils import limits, reachable, torch_compat
from ..blocks import footprint
from ..fit import FitContext
from ..job import Job
from ..lazy_dataset import LazyDataset

# Forking, and a worker's first step, cost about a tenth of a second. These figures are estimates of one core's time.
WORTH_FORKING_SECONDS = 2.0
_SECONDS_PER_FORK = 10.0
_OPERATIONS_PER_SECOND = 3e10
_SECONDS_PER_STEP = 5e-4
# The share of a step that keeps one more thread of the plain loop busy. Workers must use over half as many cores.
_OPERATIONS_PER_THREAD = 1e9
# Members are built before their worker is forked, so a worker gets no more of them than this.
_MOST_PER_FORK = 8


@dataclass(frozen=True)
class Workers:
    """How many train at once, and the most members that each is given."""

    count: int
    members_each: int


def plan_workers(job: Job, context: FitContext) -> Workers | None:
    """None where the job does not repay them. But for the count, it follows from the settings and torch's threads."""
    if job.device.type != "cpu" or job.config.engine != "auto" or isinstance(job.pool, LazyDataset):
        return None
    # Every shard of a serial sweep decides as the whole run would, and so rounds alike.
    members = (context.serial and context.total_members) or job.members
    threads = torch.get_num_threads()
    member = footprint(job)
    operations = member.operations(job.timeline.batch_size)
    seconds = job.timeline.steps * (_SECONDS_PER_STEP + operations / _OPERATIONS_PER_SECOND)
    if members * seconds < WORTH_FORKING_SECONDS:
        return None
    if threads == 1 and not member.faster_alone:  # it would gain only from keeping freed memory, and frees little
        return None
    # Beside training, a member predicts in larger batches.
    fitting = limits.memory() / 2 / (2 * member.on_cpu + _MOST_PER_FORK * member.weights)
    count = int(min(threads, members, fitting))
    if count < min(2, threads) or 2 * count <= min(threads, operations / _OPERATIONS_PER_THREAD):
        return None
    return Workers(count, min(math.ceil(_SECONDS_PER_FORK / seconds), _MOST_PER_FORK))


def user_code(job: Job) -> reachable.Parts:
    """By name, what all members share."""
    kinds = {type(layer) for layer in job.probe_model.modules()}
    return [("model", job.config.model), *job.config.functions(), *((kind.__name__, kind) for kind in kinds)]


def why_not_fork(job: Job) -> str | None:
    if sys.platform != "linux":
        return "forking is safe only on Linux"
    if multiprocessing.current_process().daemon or threading.current_thread() is not threading.main_thread():
        return "this is a worker already, or not the main thread"
    if torch.accelerator.device_count():
        return "autograd refuses to run after a fork where a GPU is visible; set CUDA_VISIBLE_DEVICES to nothing"
    if any(torch_compat.uncompiled(layer) is not layer for layer in job.probe_model.modules()):
        return "each worker would compile the module again"
    unhooked = torch.nn.Identity()
    if (
        torch_compat.has_forward_hooks(unhooked)
        or torch_compat.has_backward_hooks(unhooked)
        or torch_compat.has_global_step_hooks()
    ):
        return "a global hook would run outside this process"
    for path, value, _ in reachable.walk(user_code(job)):
        if isinstance(value, io.IOBase | logging.Logger | tqdm):
            return f"{path!r} is a file, logger or progress bar of this process"
    return None
