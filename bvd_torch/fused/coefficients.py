"""torch's SGD, Adam and AdamW as the ``Coefficients`` of each step."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import optim

from .._utils.refusal import UnsupportedByEngine

# Below this, squared gradients that the kernels round to zero would show beside it.
_LEAST_EPS = 1e-17


class Coefficients(NamedTuple):
    """One group's update at one step, so that a kernel needs no step count and no optimizer's options.

    With the clipped gradient ``g`` of a parameter ``p``, and moments ``m`` and ``v`` that start at zero::

        g = g + decay * p
        m = beta1 * m + gain1 * g
        p = p - grad_rate * g - moment_rate * m                        # "sgd"

        v = beta2 * v + gain2 * g * g                                  # "adam"
        p = shrink * p - moment_rate * m / (correction * sqrt(v) + eps)
    """

    decay: float
    beta1: float
    gain1: float
    moment_rate: float
    grad_rate: float = 0.0
    beta2: float = 0.0
    gain2: float = 0.0
    correction: float = 1.0
    eps: float = 0.0
    shrink: float = 1.0


def kind_of(optimizer: optim.Optimizer) -> str:
    """Return the optimizer's name in a ``Recipe``, or refuse one that the kernels cannot follow."""
    if type(optimizer) not in (optim.SGD, optim.Adam, optim.AdamW):
        raise UnsupportedByEngine(f"the optimizer is {type(optimizer).__name__}, not SGD, Adam or AdamW")
    for group in optimizer.param_groups:
        for option in ("amsgrad", "maximize", "differentiable"):
            if group.get(option):
                raise UnsupportedByEngine(f"the fused engine does not support an optimizer with {option}=True")
        if group.get("eps", 1) < _LEAST_EPS:
            raise UnsupportedByEngine(f"the fused engine needs the optimizer's eps to be at least {_LEAST_EPS}")
    return "sgd" if type(optimizer) is optim.SGD else "adam"


class OptimizerSteps:
    """Counts the steps of an optimizer that is never stepped itself."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._of_group = _sgd if kind_of(optimizer) == "sgd" else _adam
        self._updates = [0] * len(optimizer.param_groups)  # of each group's moments

    def next(self, groups: list[dict[str, Any]] | None = None) -> list[Coefficients]:
        """Return each group's update from its hyperparameters at this step, which default to the optimizer's own."""
        groups = groups or self._optimizer.param_groups
        found = [self._of_group(group, updates) for group, updates in zip(groups, self._updates, strict=True)]
        self._updates = [
            updates + (group.get("momentum") != 0) for group, updates in zip(groups, self._updates, strict=True)
        ]
        return found


def _sgd(group: dict[str, Any], updates: int) -> Coefficients:
    rate = float(group["lr"])
    decay = float(group["weight_decay"])
    momentum = float(group["momentum"])
    if momentum == 0:  # torch leaves the buffer alone
        return Coefficients(decay, beta1=1.0, gain1=0.0, moment_rate=0.0, grad_rate=rate)
    gain = 1 - float(group["dampening"]) if updates else 1.0
    if group["nesterov"]:
        return Coefficients(decay, momentum, gain, moment_rate=rate * momentum, grad_rate=rate)
    return Coefficients(decay, momentum, gain, moment_rate=rate)


def _adam(group: dict[str, Any], updates: int) -> Coefficients:
    rate = float(group["lr"])
    decay = float(group["weight_decay"])
    beta1, beta2 = map(float, group["betas"])
    decoupled = group["decoupled_weight_decay"]
    return Coefficients(
        decay=0.0 if decoupled else decay,
        shrink=1 - rate * decay if decoupled else 1.0,
        beta1=beta1,
        gain1=1 - beta1,
        beta2=beta2,
        gain2=1 - beta2,
        moment_rate=rate / (1 - beta1 ** (updates + 1)),
        correction=1 / math.sqrt(1 - beta2 ** (updates + 1)),
        eps=float(group["eps"]),
    )
