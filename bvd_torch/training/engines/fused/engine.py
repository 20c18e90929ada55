"""The fused engine: which jobs it takes, in what blocks, and with which kernel."""

from __future__ import annotations

from functools import partial

import torch

from ...errors import UnsupportedByEngine
from ...job import Block, Job
from . import cpu, triton
from .describe import describe, examine, why_not_these_settings
from .runner import FusedRunner
from .spec import Kernel, Spec, TrainingSets

# A member of this many steps or operations repays loading the kernel, which takes about a second in each process.
WORTH_STEPS = 200
WORTH_OPERATIONS = 1e9

_CPU_BLOCK_BYTES = 2**27
_CUDA_BLOCK_BYTES = 2**30


def repays(job: Job) -> bool:
    """From one member's settings, so that the answer is the same for each part of a run, and in every process."""
    parameters = sum(p.numel() for p in job.probe_model.parameters())
    steps = job.timeline.steps
    return steps >= WORTH_STEPS or 6 * parameters * job.timeline.batch_size * steps >= WORTH_OPERATIONS


class FusedEngine:
    name = "fused"

    def supports(self, job: Job) -> str | None:
        if reason := why_not_these_settings(job):
            return reason
        try:
            probe = job.make_member(0)
            examine(job, probe)
            spec, _ = describe(job, [probe])
        except UnsupportedByEngine as refusal:
            return str(refusal)
        return triton.why_not(spec, job.device) if job.device.type == "cuda" else cpu.why_not()

    def block_size(self, job: Job) -> int:
        """No result depends on it, so on a CPU it may follow the number of threads."""
        if job.config.block_size is not None:
            return min(job.config.block_size, job.members)
        # The module, the kernel's weights and two moments, and a training set with its labels.
        values = 4 * sum(p.numel() for p in job.probe_model.parameters()) + job.timeline.size * (
            4 + job.forward.outputs
        )
        member_bytes = values * job.pool.dtype.itemsize
        if job.device.type == "cuda":
            return min(job.members, max(1, _CUDA_BLOCK_BYTES // member_bytes))
        threads = torch.get_num_threads()
        return min(job.members, threads * max(1, _CPU_BLOCK_BYTES // (member_bytes * threads)))

    def start(self, block: Block) -> FusedRunner:
        return FusedRunner(block, partial(_make_kernel, block.job.device))


def _make_kernel(device: torch.device, spec: Spec, sets: TrainingSets) -> Kernel:
    if device.type == "cuda":
        from .triton.kernel import TritonKernel

        return TritonKernel(spec, sets)
    from .cpu.kernel import CpuKernel

    return CpuKernel(spec, sets)
