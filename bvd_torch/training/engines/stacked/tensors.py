"""A block of members as stacked tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...factory import tensors_of


class StackedTensors:
    """``tensors`` holds every parameter and buffer as ``(members, ...)``; ``template`` is the first module.

    ``common`` names the frozen parameters that are equal in all members, as a pretrained net's are. They are
    stored once and expanded, unless ``share_frozen`` is false because a member's optimizer might write to them.
    """

    def __init__(self, modules: Sequence[nn.Module], device: torch.device, *, share_frozen: bool = True) -> None:
        self.modules = modules
        self.template = modules[0]
        self._own = [tensors_of(module) for module in modules]
        self.common = {
            name
            for name, first in self.template.named_parameters()
            if share_frozen and not first.requires_grad and all(torch.equal(first, own[name]) for own in self._own[1:])
        }
        self.tensors = {name: self._stack(name, first, device) for name, first in self._own[0].items()}

    def _stack(self, name: str, first: Tensor, device: torch.device) -> Tensor:
        if name in self.common:
            return first.detach().to(device, copy=True).expand(len(self._own), *first.shape)
        stacked = torch.stack([own[name].detach() for own in self._own]).contiguous()
        return stacked.to(device).requires_grad_(first.requires_grad)

    def changing(self) -> list[Tensor]:
        """Return the tensors that a step may write to."""
        return [tensor[0] if name in self.common else tensor for name, tensor in self.tensors.items()]

    def attach(self) -> None:
        """Make each module's tensors views of the stacked ones, so that the modules are trained with them."""
        for name, stacked in self.tensors.items():
            for own, view in zip(self._own, stacked.detach().unbind(), strict=True):
                own[name].data = view

    def release(self) -> list[nn.Module]:
        """Return the modules on the host, each with memory of its own again."""
        for own in self._own:
            for tensor in own.values():
                tensor.data = tensor.data.to("cpu", copy=True)
                tensor.grad = None
        return [module.eval() for module in self.modules]
