"""The fused engine: which jobs it takes, in what blocks, and with which kernel."""

from __future__ import annotations

from collections import deque
from functools import partial
from math import ceil, sqrt

import torch
from torch import nn

from ...._utils import limits
from ...._utils.refusal import UnsupportedByEngine
from ....fused import cpu
from ....fused.cpu.planning import Programs, programs_of
from ....fused.cpu.values import native_target
from ...job import Block, Footprint, Job
from ..protocol import Prepared
from ..trial import Mismatch, check_against_loop
from .describe import Description, describe
from .runner import CpuRunner, FusedRunner, GpuRunner

# A member of this many steps or operations repays loading the kernel, which takes about a second in each process.
WORTH_STEPS = 200
WORTH_OPERATIONS = 1e9
# torch gains from about n threads on a step of n² times these operations, and a core of ours does this much more.
_OPERATIONS_FOR_A_THREAD = 2.5e7
_LEAST_GAIN = 1.4
_WIDEST_VECTOR = 16
# On a CPU, the trial takes this many rows of one member, since the instructions are the same for all.
_TRIAL_ROWS = 6

_CPU_BLOCK_BYTES = 2**27
_CUDA_BLOCK_BYTES = 2**30

# The nets that have lately passed a trial on a CPU. A sweep prepares the same one for each of its shards.
_checked: deque[object] = deque(maxlen=8)


def worth_fusing(job: Job, member: Footprint, total_members: int) -> bool:
    """Tell from the settings whether a job on a CPU repays loading the kernel, and keeps it busy enough.

    A member has one thread, and most layers work on whole vectors of rows. So with few members or a tiny batch, a
    large net is faster in torch's operators, which share each step among the threads.
    """
    steps, batch = job.timeline.steps, job.timeline.batch_size
    operations = member.operations(batch)
    threads = torch.get_num_threads()
    busy = total_members / ceil(total_members / threads)
    layers = [layer for layer in job.probe_model.modules() if list(layer.parameters(recurse=False))]
    if not all(type(layer) is nn.Linear for layer in layers):
        busy *= batch / (ceil(batch / _WIDEST_VECTOR) * _WIDEST_VECTOR)
    is_faster = _LEAST_GAIN * busy >= min(threads, sqrt(operations / _OPERATIONS_FOR_A_THREAD))
    return is_faster and (steps >= WORTH_STEPS or steps * operations >= WORTH_OPERATIONS)


def prepare(job: Job) -> Prepared:
    """Trace the job's net, and check its kernel against the loop."""
    description = describe(job)
    if job.device.type == "cuda":
        return _prepare_for_gpu(job, description)
    cpu.check_numba()
    needed = _programs(description).working_bytes * min(job.members, torch.get_num_threads())
    if needed > limits.memory() / 2:
        raise UnsupportedByEngine(f"a member on each thread would need {limits.size(needed)}, over half the memory")
    rows = min(job.timeline.batch_size, _TRIAL_ROWS)
    if (checked := _code_of(job, description)) not in _checked:
        check_against_loop(job, _start_trial, members=1, batch_size=rows)
        _checked.append(checked)
    return Prepared("fused", _block_size(job), partial(_start, description))


def _prepare_for_gpu(job: Job, description: Description) -> Prepared:
    """Try the kernel at the job's batch size, so that the job's own binary runs, and on a short batch too."""
    try:
        check_against_loop(job, _start_trial, short=job.timeline.batch_size // 3)
    except Mismatch as mismatch:  # it is more likely the kernel's fault than the module's, so auto warns
        raise RuntimeError(f"on this GPU, {mismatch}") from mismatch
    return Prepared("fused", _block_size(job), partial(_start, description), description.spec)


def _code_of(job: Job, description: Description) -> object:
    """Give what is equal for two jobs only if the same code has made the same graphs."""
    loss = job.config.loss
    layers = [*description.weights.module.modules(), *(loss.modules() if isinstance(loss, nn.Module) else ())]
    functions = [value for layer in layers for value in vars(layer).values() if callable(value)]
    functions += [] if isinstance(loss, nn.Module) else [loss]
    # A function may hold a module, so it is known by its code. Any other callable is never taken for the same.
    code = [getattr(f, "__code__", object()) if callable(f) else f for f in functions]
    return [type(layer) for layer in layers], code, description.graphs, description.recipe


def _programs(description: Description) -> Programs:
    assert description.graphs is not None
    return programs_of(description.graphs, description.recipe, native_target(description.recipe.dtype.itemsize))


def _start(description: Description, block: Block) -> FusedRunner:
    if block.job.device.type == "cuda":
        return GpuRunner(block, description)
    return CpuRunner(block, description, _programs(description))


def _start_trial(block: Block) -> FusedRunner:
    return _start(describe(block.job), block)


def _block_size(job: Job) -> int:
    """Choose how many members train together. No result depends on it, so it may follow the number of threads."""
    if job.config.block_size is not None:
        return min(job.config.block_size, job.members)
    # The module, the kernel's weights and two moments, and a training set with its labels.
    parameters = sum(parameter.numel() for parameter in job.probe_model.parameters())
    values = 4 * parameters + job.timeline.size * (4 + job.forward.outputs) + job.sets.labels[0].numel()
    member_bytes = values * job.pool.dtype.itemsize
    if job.device.type == "cuda":
        return min(job.members, max(1, _CUDA_BLOCK_BYTES // member_bytes))
    threads = torch.get_num_threads()
    return min(job.members, threads * max(1, _CPU_BLOCK_BYTES // (member_bytes * threads)))
