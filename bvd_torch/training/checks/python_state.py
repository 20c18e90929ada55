"""What a module holds and changes besides its parameters and buffers.

Stacking would take that from one member, and a CUDA graph would freeze it.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from ..._utils import seeds
from ...fingerprint import Describer, Tree, differences
from ..engines.protocol import UnsupportedByEngine
from ..factory import tensors_of
from ..job import Job


def holdings(module: nn.Module) -> Tree:
    """Everything reachable from the module and its code, with parameters and buffers by name alone."""
    known = {
        id(tensor): f"{name} {tensor.dtype}{list(tensor.shape)} {'trainable' if tensor.requires_grad else 'fixed'}"
        for name, tensor in tensors_of(module).items()
    }
    return Describer(known)(module)


def _first_difference(first: Tree, second: Tree) -> str | None:
    return next((path for path, _, _ in differences(first, second)), None)


def check_alike(modules: Sequence[nn.Module]) -> None:
    first = holdings(modules[0])
    for place, module in enumerate(modules):
        check_no_hooks(module)
        if place and (path := _first_difference(first, holdings(module))) is not None:
            raise UnsupportedByEngine(f"members differ in {path!r}, which is not the value of a parameter or buffer")


def check_no_hooks(module: nn.Module) -> None:
    for name, tensor in tensors_of(module).items():
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise UnsupportedByEngine(f"{name!r} has a gradient hook")
        if tensor.is_complex() or tensor.layout != torch.strided or type(tensor) not in (nn.Parameter, torch.Tensor):
            raise UnsupportedByEngine(f"{name!r} is not a plain, dense, real tensor")
    for name, layer in module.named_modules():
        if layer._backward_hooks or layer._backward_pre_hooks:
            raise UnsupportedByEngine(f"{name or 'the module'!r} has a backward hook")


class MutationGuard:
    """Notes the Python-side state of modules in training mode and of the loss, to see if steps change it.

    Dense layers and a built-in loss cannot draw from the host's generators, so a draw is then another thread's.
    """

    def __init__(self, job: Job, modules: Sequence[nn.Module], *, dense: bool = False) -> None:
        self._job, self._modules = job, modules
        # The user's own augmentation reseeds these generators for each member, and may draw from them freely.
        self._may_draw = not callable(job.config.augment) and (not dense or callable(job.config.loss))
        self._tensors = [tensors_of(module) for module in modules]
        self._held, self._draws = self._describe(), seeds.host_generators_state()

    def _describe(self) -> list[Tree]:
        return [{"the loss": Describer()(self._job.config.loss)}, *map(holdings, self._modules)]

    def check(self) -> None:
        if self._may_draw and seeds.host_generators_state() != self._draws:
            raise UnsupportedByEngine("a step draws from Python's or NumPy's generator")
        for before, now in zip(self._held, self._describe(), strict=True):
            if (path := _first_difference(before, now)) is not None:
                raise UnsupportedByEngine(f"a step changes {path!r}, which is not a parameter or buffer")
        for module, tensors in zip(self._modules, self._tensors, strict=True):
            for name, tensor in tensors_of(module).items():
                if tensor is not tensors.get(name):
                    raise UnsupportedByEngine(reassigned(name))


def reassigned(name: str) -> str:
    return f"forward assigns a new tensor to {name!r} and does not update it in place"
