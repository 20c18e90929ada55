"""What an engine is given: a job, and one block of its members at a time; and how large a block should be."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import ceil

import torch
from torch import Tensor, nn

from .._utils import seeds
from ..plans import TrainingSets
from .config import Timeline, TrainConfig, ValidationSets
from .device_dataset import DeviceDataset, free_bytes
from .factory import MemberState, ModelFactory, configure_optimizers, floating_type, tensors_of
from .forward import Forward
from .losses import Loss

# On a CPU a block runs fastest when it about fits the last-level cache. The figure is fixed, never read
# from the machine, so that a run repeats bit for bit.
CPU_BYTES = 48 * 2**20


@dataclass(frozen=True, eq=False, kw_only=True)
class Job:
    """A config with each member's training set. The pool is on its device, in the model's floating type.

    ``probe_model`` is built like a member, and is there to be looked at and called: it is never trained.
    """

    config: TrainConfig
    pool: DeviceDataset
    sets: TrainingSets
    forward: Forward
    factory: ModelFactory
    probe_model: nn.Module
    validation: ValidationSets | None = None  # the rows that early stopping holds out of ``sets``
    resumable: bool = False  # its runners may be asked for their state
    trial: bool = False  # its members draw the same random numbers, so that engines can be compared

    @property
    def device(self) -> torch.device:
        return self.pool.device

    @property
    def members(self) -> int:
        return len(self.sets.seeds)

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline.of(self.config, self.sets.rows.shape[1])

    def make_loss(self) -> Loss:
        return Loss(self.config.loss, self.forward, self.pool.dtype, self.device)

    def make_member(self, member: int, *, channels_last: bool = False, move: bool = True) -> MemberState:
        """Build a member's module on the device, with its optimizer and scheduler.

        Without ``move`` the module stays where the user's function built it.
        """
        seed = self.sets.seeds[member]
        module = self.factory.build(seed)
        if move:
            module.to(self.device)
        if self.trial and floating_type(module) != self.pool.dtype:
            module.to(self.pool.dtype)
        if channels_last:
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return configure_optimizers(self.config, module, seed, self.device)

    def forward_seed(self, member: int) -> int:
        """Return the seed of what a member draws while it trains, such as dropout masks."""
        return seeds.derive(self.sets.private_seeds[member], "forward")


@dataclass(frozen=True, eq=False)
class Block:
    """The members of a job that train together. ``rows`` and ``labels`` are where the pool is stored."""

    job: Job
    members: range

    def __len__(self) -> int:
        return len(self.members)

    def part_of(self, values: Tensor) -> Tensor:
        """Return this block's part of a tensor that has an entry for each of the job's members."""
        return values[self.members.start : self.members.stop]

    @property
    def seeds(self) -> tuple[int, ...]:
        return self.job.sets.seeds[self.members.start : self.members.stop]

    @cached_property
    def rows(self) -> Tensor:
        """The numbers of each member's rows in the pool, ``(members, size)``."""
        return self.part_of(self.job.sets.rows).to(self.job.pool.storage_device)

    @cached_property
    def labels(self) -> Tensor:
        """Each member's labels ``(members, size, ...)``, in the shape that the head takes."""
        labels = self.part_of(self.job.sets.labels).to(self.job.pool.storage_device)
        return self.job.forward.head.shape_labels(labels, self.job.pool.dtype)


@dataclass(frozen=True)
class Footprint:
    """One member's bytes: its tensors, and about what a batch keeps for the backward pass."""

    weights: int
    activations: int

    @property
    def cpu_bytes(self) -> int:
        """The bytes that a step on a CPU works on, with gradients and an optimizer's two moments."""
        return 4 * self.weights + 2 * self.activations

    @property
    def cpu_block(self) -> int:
        """The number of members that fill a CPU's cache. It is even, to split over threads."""
        return max(2, CPU_BYTES // self.cpu_bytes // 2 * 2)

    @property
    def faster_alone(self) -> bool:
        """Whether stacking a member this large would slow it down on a CPU, unless it is dense."""
        return 4 * self.cpu_bytes > CPU_BYTES

    def operations(self, batch_size: int) -> float:
        """Estimate the floating-point operations of one training step."""
        return 1.5 * self.weights * batch_size + 100 * self.activations

    def gpu_block(self, free: int) -> int:
        """Count the members that fit in ``free`` bytes of a GPU."""
        # A graph's check holds the state three times over, each batch shape has a graph with memory of its
        # own, and points are predicted in larger batches.
        return max(1, int(0.8 * free) // (16 * self.weights + 8 * self.activations))


def footprint(job: Job) -> Footprint:
    """Measure a member's memory, by running the probe model on a few rows."""
    module = job.probe_model
    tensors = [tensor for tensor in tensors_of(module).values() if tensor.layout == torch.strided]
    own = {tensor.untyped_storage().data_ptr() for tensor in tensors}

    def saved(rows: int) -> int:
        kept: dict[int, Tensor] = {}

        def note(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() not in own:
                kept[tensor.untyped_storage().data_ptr()] = tensor.detach()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            job.forward(module, job.pool.first_rows(rows))
        return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())

    module.eval()
    per_row = max(0, saved(4) - saved(2)) // 2  # copies of weights cancel
    return Footprint(sum(tensor.nbytes for tensor in tensors), per_row * job.timeline.batch_size)


def block_size(job: Job, most: int | None = None) -> int:
    """Choose how many members train together, up to ``most``."""
    free = free_bytes(job.device)
    most = min(most or job.members, job.members)
    if job.config.block_size is not None:
        return min(job.config.block_size, most)
    member = footprint(job)
    if free is None:
        return min(member.cpu_block, most)
    blocks = ceil(job.members / min(member.gpu_block(free), most))
    return ceil(job.members / blocks)  # of even sizes
