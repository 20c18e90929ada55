"""What an engine is given: a job, and one block of its members at a time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from .._utils import seeds
from ..plans import TrainingSets
from .config import Timeline, TrainConfig
from .device_dataset import DeviceDataset
from .factory import MemberState, ModelFactory, configure_optimizers, floating_type
from .forward import Forward
from .losses import Loss, Randomness
from .stopping import ValidationSets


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
