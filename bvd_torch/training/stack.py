"""A block of members as stacked tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from .members import tensors_of


class Stack:
    """``tensors`` holds every parameter and buffer as ``(members, ...)``; ``template`` is the first module."""

    def __init__(self, modules: Sequence[nn.Module], device: torch.device) -> None:
        self.modules, self.template = modules, modules[0]
        self._own = [tensors_of(module) for module in modules]
        self.tensors = {
            name: torch.stack([own[name].detach() for own in self._own]).to(device).requires_grad_(first.requires_grad)
            for name, first in self._own[0].items()
        }

    def attach(self) -> None:
        """Make each module's tensors views of the stacked ones, so that the modules are trained with them."""
        for name, stacked in self.tensors.items():
            for own, view in zip(self._own, stacked.detach().unbind(), strict=True):
                own[name].data = view

    def release(self) -> list[nn.Module]:
        """The modules on the host, each with memory of its own again."""
        for own in self._own:
            for tensor in own.values():
                tensor.data, tensor.grad = tensor.data.to("cpu", copy=True), None
        return [module.eval() for module in self.modules]
