"""What an engine is given: a job, and one block of its members at a time."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from .._utils import seeds
from ..plans import TrainingSets
from .config import Timeline, TrainConfig, held_out_rows
from .device_dataset import DeviceDataset, free_bytes
from .factory import MemberState, ModelFactory, configure_optimizers, floating_type, tensors_of
from .forward import Forward
from .losses import Loss, Randomness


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
    channels_last: bool = False
    resumable: bool = False  # its runners may be asked for their state
    trial: bool = False  # its members draw the same random numbers, so that engines can be compared

    @property
    def device(self) -> torch.device:
        return self.pool.device

    @property
    def members(self) -> int:
        return len(self.sets.seeds)

    @property
    def randomness(self) -> Randomness:
        """As ``vmap`` takes it."""
        return "same" if self.trial else "different"

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline.of(self.config, self.sets.rows.shape[1])

    def make_loss(self) -> Loss:
        return Loss(self.config.loss, self.forward, self.pool.dtype, self.device, self.randomness)

    def make_member(self, member: int, *, stacked: bool = False, move: bool = True) -> MemberState:
        """Build a member's module on the device, with its optimizer and scheduler. Stacking has its own memory format.

        Without ``move`` the module stays where the user's function built it.
        """
        seed = self.sets.seeds[member]
        module = self.factory.build(seed)
        if move:
            module.to(self.device)
        if self.trial and floating_type(module) != self.pool.dtype:
            module.to(self.pool.dtype)
        if self.channels_last and not stacked:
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

    @property
    def seeds(self) -> tuple[int, ...]:
        return self.job.sets.seeds[self.members.start : self.members.stop]

    @cached_property
    def rows(self) -> Tensor:
        """``(members, size)``."""
        return self.job.sets.rows[self.members.start : self.members.stop].to(self.job.pool.storage_device)

    @cached_property
    def labels(self) -> Tensor:
        """``(members, size, ...)``, as the head takes them."""
        labels = self.job.sets.labels[self.members.start : self.members.stop].to(self.job.pool.storage_device)
        return self.job.forward.head.shape_labels(labels, self.job.pool.dtype)


# On a CPU a block runs fastest when it about fits the last-level cache. The figure is fixed, never read
# from the machine, so that a run repeats bit for bit.
CPU_BYTES = 48 * 2**20


@dataclass(frozen=True)
class Footprint:
    """One member's bytes: its tensors, and about what a batch keeps for the backward pass."""

    weights: int
    activations: int

    @property
    def on_cpu(self) -> int:
        """With gradients, and an optimizer's two moments."""
        return 4 * self.weights + 2 * self.activations

    @property
    def cpu_block(self) -> int:
        return max(2, CPU_BYTES // self.on_cpu // 2 * 2)  # even, to split over threads

    @property
    def faster_alone(self) -> bool:
        """On a CPU, and unless it is dense."""
        return 4 * self.on_cpu > CPU_BYTES

    def operations(self, batch_size: int) -> float:
        """Of a step, roughly."""
        return 1.5 * self.weights * batch_size + 100 * self.activations

    def gpu_block(self, free: int) -> int:
        # A graph's check holds the state three times over, each batch shape has a graph with memory of its
        # own, and points are predicted in larger batches.
        return max(1, int(0.8 * free) // (16 * self.weights + 8 * self.activations))


def footprint(job: Job) -> Footprint:
    """Measured on the probe model and a few rows."""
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
            job.forward(module, job.pool.take(torch.arange(rows, device=job.pool.storage_device) % len(job.pool)))
        return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())

    module.eval()
    per_row = max(0, saved(4) - saved(2)) // 2  # copies of weights cancel
    return Footprint(sum(tensor.nbytes for tensor in tensors), per_row * job.timeline.batch_size)


def block_size(job: Job, most: int | None = None) -> int:
    free = free_bytes(job.device)
    members = job.members
    most = min(most or members, members)
    if job.config.block_size is not None:
        return min(job.config.block_size, most)
    member = footprint(job)
    if free is None:
        return min(member.cpu_block, most)
    fitting = min(member.gpu_block(free), most)
    return -(-members // -(-members // fitting))  # the same number of blocks, of even sizes


@dataclass(frozen=True, eq=False)
class ValidationSets:
    """``(members, rows, ...)`` on the host. ``counted`` is false for a row that training sees a copy or a part of."""

    rows: Tensor
    labels: Tensor
    counted: Tensor


def hold_out(sets: TrainingSets, fraction: float, clusters: Tensor | None) -> tuple[TrainingSets, ValidationSets]:
    """Split each member's rows by its own seed, keeping a cluster, or a bootstrap's copies of a row, together.

    All members hold out equally many rows. Where that cuts through a cluster, its held-out rows do not count.
    """
    size = sets.rows.shape[1]
    held = held_out_rows(fraction, size)
    if held >= size:
        raise ValueError(f"validation={fraction:g} holds out all of a member's {size} row(s); use a larger size")
    units = (sets.rows if clusters is None else clusters[sets.rows]).numpy()
    orders = []
    counted = []
    for own, seed in zip(units, sets.seeds, strict=True):
        distinct, positions = np.unique(own, return_inverse=True)
        ranks = seeds.stream(seed, "validation").permutation(len(distinct))[positions]
        order = np.argsort(ranks, kind="stable")
        if ranks[order[0]] == ranks[order[held]]:
            raise ValueError(
                f"validation={fraction:g} holds out {held} of a member's {size} rows, which is less than one cluster "
                "or the copies of one row; hold out more"
            )
        orders.append(np.concatenate([order[:held], np.sort(order[held:])]))
        counted.append(ranks[order[:held]] != ranks[order[held]])
    at = torch.arange(len(orders), device="cpu")[:, None], torch.from_numpy(np.stack(orders))
    rows = sets.rows[at]
    labels = sets.labels[at]
    validation = ValidationSets(rows[:, :held], labels[:, :held], torch.from_numpy(np.stack(counted)))
    return replace(sets, rows=rows[:, held:].contiguous(), labels=labels[:, held:].contiguous()), validation
