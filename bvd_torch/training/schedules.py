"""The built-in schedule, and deciding whether a scheduler is stepped after each epoch or after each batch."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import cos, pi
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from .._utils.arguments import check_positive
from ..identity import preserved
from .config import Timeline, TrainConfig
from .factory import MemberState, configure_optimizers

# What torch and Hugging Face call the length of a schedule.
_LENGTHS = ("T_max", "total_iters", "total_steps", "num_training_steps")


@dataclass(frozen=True)
class WarmupCosine:
    """A ``scheduler`` that raises the rate linearly over a share ``warmup`` of the steps, then decays by a cosine."""

    warmup: float = 0.05

    def __post_init__(self) -> None:
        object.__setattr__(self, "warmup", check_positive(self.warmup, "warmup", or_zero=True))
        if self.warmup >= 1:
            raise ValueError(f"warmup must be a share of the training, below 1, not {self.warmup:g}")

    def __call__(self, optimizer: Optimizer, steps: int) -> lr_scheduler.LRScheduler:
        return lr_scheduler.LambdaLR(optimizer, partial(_warmup_cosine, int(self.warmup * steps), steps))


def _warmup_cosine(warm: int, steps: int, step: int) -> float:
    return (step + 1) / warm if step < warm else (1 + cos(pi * (step - warm) / (steps - warm))) / 2


def takes_steps(scheduler: Callable[..., Any]) -> bool:
    """Tell whether the function needs the number of steps after the optimizer. Refuse one that needs anything else."""
    if scheduler is WarmupCosine:
        raise ValueError("scheduler must be an instance, such as bvd.WarmupCosine(), not the class")
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = inspect.signature(scheduler).parameters.values()
    needed = [p.name for p in parameters if p.kind in positional and p.default is p.empty]
    is_class = isinstance(getattr(scheduler, "func", scheduler), type)
    if len(needed) > 2 or (len(needed) == 2 and is_class and needed[1] not in (*_LENGTHS, "steps")):
        raise ValueError(
            f"scheduler must be a function of (optimizer) or of (optimizer, steps), but needs ({', '.join(needed)})"
        )
    return len(needed) == 2


def resolve_schedule(config: TrainConfig, build: Callable[[], nn.Module], size: int) -> TrainConfig:
    """Return a config whose scheduler takes only the optimizer, and whose ``scheduler_step`` is set.

    ``build`` makes a module to try the schedule on, and ``size`` is the number of rows that a member trains on.
    """
    if config.scheduler is None:
        return config
    timeline = Timeline.of(config, size)
    epochs = timeline.epochs
    if takes_steps(config.scheduler):
        length = epochs if config.scheduler_step == "epoch" else timeline.steps
        scheduler = partial(_with_length, config.scheduler, length)
        return replace(config, scheduler=scheduler, scheduler_step=config.scheduler_step or "step")
    if config.scheduler_step is not None or epochs == timeline.steps:
        return replace(config, scheduler_step=config.scheduler_step or "epoch")
    with preserved(config.model, config.functions()), warnings.catch_warnings(action="ignore"):
        unit = _unit_of_schedule(configure_optimizers(config, build(), 0, torch.device("cpu")), epochs, timeline.steps)
    if unit is None:
        raise ValueError(
            f"the schedule fits neither the {epochs} epoch(s) nor the {timeline.steps} steps of training, so it is "
            "unclear when to step it; give scheduler_step='epoch' or 'step', or a scheduler that takes "
            "(optimizer, steps)"
        )
    return replace(config, scheduler_step=unit)


def _with_length(scheduler: Callable[..., Any], length: int, optimizer: Optimizer) -> Any:
    return scheduler(optimizer, length)


def _unit_of_schedule(member: MemberState, epochs: int, steps: int) -> str | None:
    """Return "epoch" or "step", or None if it is unclear. The rates decide, as a schedule may be any function."""
    scheduler = member.scheduler
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return "epoch"
    if isinstance(scheduler, lr_scheduler.CyclicLR):  # torch says that these two are for batches
        return "step"
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        return "step" if scheduler.total_steps >= steps else "epoch" if scheduler.total_steps == epochs else None

    rates = _rates(member, epochs)
    falling = rates[_peak(rates) :]
    if len(rates) <= epochs or falling.min() < 0.05 * rates.max() or (np.diff(falling) > 0).any():
        return "epoch"  # it has run its course, or has begun again
    rates = np.concatenate([rates, _rates(member, 2 * steps - epochs)[1:]])
    peak = _peak(rates)
    # After ``end``, the rate reaches no new low.
    end = peak + int((rates[peak:] <= rates[peak:].min() * (1 + 1e-6)).argmax())
    nearly_down = peak < epochs and rates[epochs] - rates[end] < 0.05 * (rates[peak] - rates[end])
    if end <= epochs + 1 or nearly_down:
        return "epoch"
    underflows = rates[end - 1] < 1e-30
    if 0.9 * steps - 1 <= end <= 1.1 * steps and not underflows:
        return "step"
    # A decay that has no end, such as an exponential one, is for epochs if it acts within them.
    middle = rates[len(rates) // 2]
    endless = underflows or (end > 1.5 * steps and rates[peak] - middle > 1.05 * (middle - rates[-1]))
    acts = peak < epochs and rates[epochs] <= rates[peak] * max(0.75, 1 - 0.005 * epochs)
    return "epoch" if endless and acts else None


def _peak(rates: np.ndarray) -> int:
    """Return the first step at the highest rate, to which a periodic schedule returns but for rounding."""
    return int((rates >= rates.max() * (1 - 1e-6)).argmax())


def _rates(member: MemberState, count: int) -> np.ndarray:
    """Step the scheduler ``count`` times, or until it raises, and return the rate before and after each step."""

    def rate() -> float:
        return max(0.0, sum(float(group.get("lr") or 0) for group in member.optimizer.param_groups))

    assert member.scheduler is not None
    rates = [rate()]
    with suppress(Exception):  # a table of rates has an end, and any other error is raised again in training
        for _ in range(count):
            member.scheduler.step()
            rates.append(rate())
    return np.array(rates)
