"""What a module holds besides its parameters and buffers, which stacking would take from one member."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from ..describe import Describer, Tree, differences
from .job import Unsuited
from .members import tensors_of


def holdings(module: nn.Module) -> Tree:
    """Everything reachable from the module and its code, with parameters and buffers by name alone."""
    known = {
        id(tensor): f"{name} {tensor.dtype}{list(tensor.shape)} {'trainable' if tensor.requires_grad else 'fixed'}"
        for name, tensor in tensors_of(module).items()
    }
    return Describer(known)(module)


def first_difference(first: Tree, second: Tree) -> str | None:
    return next((path for path, _, _ in differences(first, second)), None)


def check_alike(expected: Tree, modules: Sequence[nn.Module]) -> None:
    for module in modules:
        _check_tensors(module)
        if (path := first_difference(expected, holdings(module))) is not None:
            raise Unsuited(f"members differ in {path!r}, which is not the value of a parameter or buffer")


def _check_tensors(module: nn.Module) -> None:
    for name, tensor in tensors_of(module).items():
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise Unsuited(f"{name!r} has a gradient hook")
        if tensor.is_complex() or tensor.layout != torch.strided or type(tensor) not in (nn.Parameter, torch.Tensor):
            raise Unsuited(f"{name!r} is not a plain, dense, real tensor")
    for name, layer in module.named_modules():
        if layer._backward_hooks or layer._backward_pre_hooks:
            raise Unsuited(f"{name or 'the module'!r} has a backward hook")
