"""Holding the compiled kernel's first steps to those of the stacked engine, on the user's own GPU."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...._utils import seeds
from ....fused.spec import Spec, TrainingSets
from ....fused.triton.kernel import TritonKernel
from ....plans import TrainingSets as MemberSets
from ...checks.trial import NoDropout
from ...job import Block, Job
from ...precision import float32_arithmetic
from ..protocol import Runner
from ..stacked.engine import StackedEngine
from .runner import FusedRunner

MEMBERS = 3
# A whole batch, a short one, and the first of the next epoch.
STEPS = 3

# As shares of a tensor's update. Rounding may flip a ReLU of one member, which may then differ by more.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 3e-3}
_WORST_TOLERANCE = 0.5

# The kernel is compiled with its dropout, but no draw is as small as this.
_NEVER = 1e-30

_passed: set[tuple[Spec, torch.device]] = set()


@dataclass(frozen=True)
class _Steps:
    """Each tensor is ``(members, ...)``, in float64 on the host."""

    losses: Tensor
    before: dict[str, Tensor]
    after: dict[str, Tensor]


def check_against_stacked(job: Job, spec: Spec) -> None:
    """Once for each net and device in a process. A mismatch is a fault and no refusal, so ``auto`` warns of it."""
    if (spec, job.device) in _passed:
        return
    block = Block(_trial_job(job), range(MEMBERS))
    with closing(FusedRunner(block, _kernel_that_never_drops)) as runner:
        found = _take_steps(runner, block.job.timeline.steps)
    with NoDropout(), float32_arithmetic(job.device, "float32"), closing(StackedEngine().start(block)) as stacked:
        expected = _take_steps(stacked, block.job.timeline.steps)
    _compare("losses", found.losses, expected.losses, 0.0, spec)
    for name, weights in found.after.items():
        _compare(f"updates of {name!r}", weights, expected.after[name], expected.before[name], spec)
    _passed.add((spec, job.device))


def _trial_job(job: Job) -> Job:
    """Probe members on the first rows of the job's, with its batch size, so that the binary is the job's own."""
    batch_size = job.timeline.batch_size
    size = batch_size + batch_size // 3 + 1
    members = torch.arange(MEMBERS) % job.members
    probe_seeds = tuple(seeds.derive(job.sets.seeds[0], "trial", member) for member in range(MEMBERS))
    sets = MemberSets(job.sets.rows[members, :size], job.sets.labels[members, :size], probe_seeds, probe_seeds)
    steps = min(STEPS, job.timeline.steps)
    config = replace(job.config, epochs=None, steps=steps, checkpoints=(), batch_size=batch_size)
    return replace(job, config=config, sets=sets, resumable=False, trial=True)


def _kernel_that_never_drops(spec: Spec, sets: TrainingSets) -> TritonKernel:
    """Each engine draws its own masks, so only what lies around them can be compared."""
    layers = tuple(replace(layer, dropout=min(layer.dropout, _NEVER)) for layer in spec.layers)
    return TritonKernel(replace(spec, layers=layers, input_dropout=min(spec.input_dropout, _NEVER)), sets)


def _take_steps(runner: Runner, steps: int) -> _Steps:
    before = _weights(runner)
    losses = runner.run(steps)
    return _Steps(losses.cpu().double(), before, _weights(runner))


def _weights(runner: Runner) -> dict[str, Tensor]:
    members = runner.weights()
    return {name: torch.stack([own[name].detach() for own in members]).cpu().double() for name in members[0]}


def _compare(what: str, found: Tensor, expected: Tensor, start: Tensor | float, spec: Spec) -> None:
    def norms(values: Tensor) -> Tensor:
        return torch.linalg.vector_norm(values.flatten(1), dim=1)

    rounding = 8 * torch.finfo(spec.dtype).eps * norms(expected)  # in which a small update is lost
    excess = (norms(found - expected) - rounding).clamp(min=0)
    shares = torch.where(excess == 0, 0.0, excess / norms(expected - start)).nan_to_num(torch.inf, torch.inf)
    shares[~norms(expected).isfinite()] = 0  # the member diverges under any engine
    if shares.median() > _TOLERANCES[spec.dtype] or shares.max() > _WORST_TOLERANCE:
        raise RuntimeError(
            f"in its first steps on this GPU, the kernel's {what} differ from those of 'stacked' "
            f"by up to {float(shares.max()):.2g} of their size"
        )
