"""What the trainer needs of an engine.

An engine is a function ``prepare(job)``. It returns a ``Prepared``, or raises ``UnsupportedByEngine`` for whatever
it cannot show to give the loop's result.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..device_dataset import DeviceDataset
from ..job import Block


@dataclass(frozen=True)
class Prepared:
    """What an engine has learned of a job: how many members to train together, and how to start a block of them."""

    name: str
    block_size: int
    start: Callable[[Block], Runner]
    kind: Hashable = None  # equal for jobs whose steps take the same time, if the engine can tell


class Runner(Protocol):
    """A block of members in training. Any method may raise ``UnsupportedByEngine``."""

    # The most steps that ``run`` is asked for. Progress, Ctrl-C and saving wait for a call to end.
    steps_per_call: int
    # The most rows that ``predict`` is asked for.
    eval_batch_size: int
    # Under ``ema``, these cover all its weights. It updates them after each step, and the trainer swaps them in.
    averages: list[WeightAverage]

    def run(self, n_steps: int) -> Tensor:
        """Take the next steps, the scheduler's too. Return each batch's loss, ``(members, n_steps)``."""

    def predict(self, dataset: DeviceDataset, rows: Tensor) -> Tensor:
        """Return outputs ``(members, batch, outputs)`` in evaluation mode.

        ``rows`` is ``(batch,)``, the same for all members, or ``(members, batch)``.
        """

    def weights(self) -> list[dict[str, Tensor]]:
        """Return each member's parameters and buffers by name. Writing to them changes the member."""

    def stop(self, member: int) -> None:
        """Note that the member at this position in the block needs no more steps. It may still be given some."""

    def state_dict(self) -> dict[str, Any]:
        """Return all that the steps so far have changed, as values that a ``Snapshot`` can pack."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume a runner that was just started. Raise ``NotResumable`` if ``state`` lacks something."""

    def modules(self) -> list[nn.Module]:
        """Return the trained modules, on the host and in evaluation mode. It is the last call before ``close``."""

    def close(self) -> None:
        """Wait for the device, and free what the block holds."""


class WeightAverage:
    """Follows the floating tensors that ``tensors`` returns, as torch's ``AveragedModel(use_buffers=True)`` does.

    The first update copies them, and each later one moves ``values`` by ``1 - decay`` of the way to them.
    """

    def __init__(self, tensors: Callable[[], dict[str, Tensor]], decay: float) -> None:
        self._tensors = tensors
        self.decay = decay
        self.updates = 0
        self.values = {
            name: tensor.detach().clone()
            for name, tensor in tensors().items()
            if (tensor.is_floating_point() or tensor.is_complex())
            and not tensor.is_sparse
            and tensor.isfinite().all()  # a mask may hold -inf
        }

    @torch.no_grad()
    def update(self) -> None:
        """Move the averages, after a step of the optimizer."""
        tensors = self._tensors()
        for name, average in self.values.items():
            average.lerp_(tensors[name], 1 - self.decay if self.updates else 1.0)
        self.updates += 1

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the weights with their averages, in place."""
        tensors = self._tensors()
        for name, average in self.values.items():
            weights = tensors[name].clone()
            tensors[name].copy_(average)
            average.copy_(weights)


def averages_of(decay: float | None, tensors: Callable[[], dict[str, Tensor]]) -> list[WeightAverage]:
    """Return what a runner has as its ``averages``: one, or none without a ``decay``."""
    return [] if decay is None else [WeightAverage(tensors, decay)]
