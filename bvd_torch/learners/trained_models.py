"""What the user's ``fit`` returns, as a module."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

# The sum of each trainable tensor that a fit has returned, for as long as it lives.
_RETURNED = WeakIdKeyDictionary()


class BatchFunction(nn.Module):
    """A function of a batch. The modules that it refers to follow this one's mode, but stay where they are."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function = function
        self.used = tuple(_modules_used_by(function))

    def train(self, mode: bool = True) -> BatchFunction:
        for module in self.used:
            module.train(mode)
        return super().train(mode)

    def forward(self, batch: Any, /) -> Any:
        outputs = self.function(batch)
        return torch.tensor(outputs, device="cpu") if isinstance(outputs, np.ndarray) else outputs


def _modules_used_by(function: Any) -> list[nn.Module]:
    values: list[Any] = []
    if isinstance(function, partial):
        values = [function.func, *function.args, *function.keywords.values(), *_modules_used_by(function.func)]
    elif inspect.isfunction(function):
        referred = inspect.getclosurevars(function)
        values = [*referred.nonlocals.values(), *referred.globals.values(), *(function.__defaults__ or ())]
    else:  # a method, or an object that can be called
        owner = getattr(function, "__self__", function)
        values = [owner, *getattr(owner, "__dict__", {}).values()]
    values += [item for value in values if isinstance(value, list | tuple) for item in value]
    return [value for value in values if isinstance(value, nn.Module)]


def as_module(model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, type) or not callable(model):
        found = "nothing" if model is None else f"a {type(model).__name__}"
        advice = "; return its predict_proba or predict, or use bvd.Estimator" if hasattr(model, "predict") else ""
        raise ValueError(f"fit must return the trained module, or a function of a batch, but returns {found}{advice}")
    return BatchFunction(model)


def parameters_of(module: nn.Module) -> list[nn.Parameter]:
    return list(nn.ModuleList(module.used if isinstance(module, BatchFunction) else [module]).parameters())


def count_parameters(module: nn.Module) -> int:
    """The trainable ones or, for a frozen copy such as a moving average, all."""
    parameters = parameters_of(module)
    return sum(p.numel() for p in parameters if p.requires_grad) or sum(p.numel() for p in parameters)


def floating_type_or(module: nn.Module, default: torch.dtype) -> torch.dtype:
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), default)


def check_not_trained_on(module: nn.Module) -> None:
    """Refuse weights that an earlier ``fit`` returned and that have been trained since."""
    for parameter in parameters_of(module):
        if not parameter.requires_grad:
            continue
        total = parameter.detach().cpu().abs().nan_to_num().sum().item()
        if _RETURNED.setdefault(parameter, total) != total:
            raise ValueError(
                "members must not share trainable weights, but fit went on training those of an earlier member; "
                "build the model inside fit, or copy.deepcopy it"
            )
