"""The fused engine: which jobs it takes, in what blocks, and with which kernel."""

from __future__ import annotations

import torch

from ....fused import cpu, triton
from ....fused.spec import Spec
from ...checks.modules import check_modes
from ...errors import UnsupportedByEngine
from ...job import Block, Job
from ..protocol import Prepared
from .describe import describe, examine, why_not_these_settings
from .runner import FusedRunner

# A member of this many steps or operations repays loading the kernel, which takes about a second in each process.
WORTH_STEPS = 200
WORTH_OPERATIONS = 1e9
# From this many operations in a step, torch shares one member's products well among its threads.
_SHAREABLE_OPERATIONS = 1e8

_CPU_BLOCK_BYTES = 2**27
_CUDA_BLOCK_BYTES = 2**30


def worth_fusing(job: Job, total_members: int) -> bool:
    """Tell from the settings whether the job repays loading the kernel, and keeps enough threads busy."""
    steps = job.timeline.steps
    operations = _operations_per_step(job)
    idle = 3 * total_members < torch.get_num_threads() and operations >= _SHAREABLE_OPERATIONS
    return not idle and (steps >= WORTH_STEPS or steps * operations >= WORTH_OPERATIONS)


def _parameters(job: Job) -> int:
    return sum(parameter.numel() for parameter in job.probe_model.parameters())


def _operations_per_step(job: Job) -> int:
    return 6 * _parameters(job) * job.timeline.batch_size


def spec_of(job: Job) -> Spec:
    """From a probe member. Raises ``UnsupportedByEngine`` if there is none."""
    probe = job.make_member(0)
    examine(job, probe)
    spec, _ = describe(job, [probe])
    return spec


class FusedEngine:
    name = "fused"

    def prepare(self, job: Job) -> Prepared:
        if reason := why_not_these_settings(job):
            raise UnsupportedByEngine(reason)
        check_modes(job.make_member(0).module)
        spec = spec_of(job)
        if reason := _why_not_on_cuda(job, spec) if job.device.type == "cuda" else cpu.why_not():
            raise UnsupportedByEngine(reason)
        return Prepared(self.name, self.block_size(job), self.start, spec)

    def block_size(self, job: Job) -> int:
        """No result depends on it, so on a CPU it may follow the number of threads."""
        if job.config.block_size is not None:
            return min(job.config.block_size, job.members)
        # The module, the kernel's weights and two moments, and a training set with its labels.
        values = 4 * _parameters(job) + job.timeline.size * (4 + job.forward.outputs)
        member_bytes = values * job.pool.dtype.itemsize
        if job.device.type == "cuda":
            return min(job.members, max(1, _CUDA_BLOCK_BYTES // member_bytes))
        threads = torch.get_num_threads()
        return min(job.members, threads * max(1, _CPU_BLOCK_BYTES // (member_bytes * threads)))

    def start(self, block: Block) -> FusedRunner:
        if block.job.device.type == "cuda":
            from .gpu_runner import GpuRunner

            return GpuRunner(block)
        from ....fused.cpu.kernel import CpuKernel

        return FusedRunner(block, CpuKernel)


def _why_not_on_cuda(job: Job, spec: Spec) -> str | None:
    if reason := triton.why_not(spec, job.device):
        return reason
    from . import gpu_trial as trial

    trial.check_against_stacked(job, spec)
    return None
