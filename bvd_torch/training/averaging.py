"""The exponential moving average of a member's weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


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
        """Call it after each step of the optimizer."""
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

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "values": self.values}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        for name, average in self.values.items():
            average.copy_(state["values"][name])


def averages_of(decay: float | None, tensors: Callable[[], dict[str, Tensor]]) -> list[WeightAverage]:
    """Return what a runner has as its ``averages``: one, or none without a ``decay``."""
    return [] if decay is None else [WeightAverage(tensors, decay)]
