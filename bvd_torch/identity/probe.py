"""What a learner is seen to do in a short trial, since reading the user's code can never be complete.

Stored results hold these numbers, so a change to how they are taken needs a new ``fingerprint.METHOD``.
"""

from __future__ import annotations

import inspect
import math
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from numbers import Real
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import functions as bytecode
from . import walker
from .fingerprint import JOB_ID, Behaviour, Observation, agree, digest, observation
from .functions import is_library_file, is_user_code
from .mutation import MutationWatch, restorer

STEPS = 3

_VALUES_KEPT = 48
_VALUES_PROJECTED = 4096
_SCHEDULE_PARTS = 16
_RTOL = 1e-5
# A second member starts from weights that are off by some tens of float32 roundings. What moves it, such as Adam's
# step on a gradient that is only noise, would also differ on another machine.
_NUDGE = 4e-6
_MARGIN = 10
# These choose an implementation, often by the device at hand.
_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "initial_lr"}
_VARIABLE = "fit's variable "
# The limits of what counts as a setting among the variables of ``fit``.
_MOST_ITEMS = 48
_LONGEST_TEXT = 80
_NO_SETTING = re.compile(
    r"""
    [/\\] | ^tmp | [^.]\.[a-z]{2,4}$  # a path, a temporary name or a file's name
    | ^(cpu|cuda|mps|xpu)(:\d+)?$     # a device
    | [A-Za-z]{2}:?\s+-?\d            # a message, such as "loss 0.69"
    """,
    re.VERBOSE,
)
_STAMPS = ("%m%d", "%d%m", "%b%d", "%d%b", "%H%M")


def probe(
    learner: Any, trial: Callable[[bool], Behaviour], on_change: Callable[[], object]
) -> tuple[Behaviour, str | None]:
    """Run ``trial`` two or three times, the last with its argument ``nudged`` set.

    ``on_change`` is called if a trial has changed what the learner's functions read, which is put back afterwards.

    Returns:
        What can be repeated, with tolerances for another machine's rounding; and the path of a value by which one
        member's training changes the next one's, if there is one.
    """
    restore = restorer(learner)
    changed_input = watch_inputs(learner)
    try:
        first = again = trial(False)
        if (changed := changed_input()) is not None:
            on_change()
            again = trial(False)
            restore()
        nudged = trial(True)
    finally:
        restore()
    counters = {name for name in _differing(first, again) if name.startswith(_VARIABLE)}
    repeated = (name for name in first if name in nudged and name not in counters)
    behaviour = {name: widened for name in repeated if (widened := _widen(first[name], nudged[name]))}
    return behaviour, changed if acts_differently(first, again) else None


def watch_inputs(learner: Any) -> Callable[[], str | None]:
    """Return a function that gives the path of a change to what the learner reads, in the user's own names."""
    watch = MutationWatch([("", learner)], parts_of=partial(walker.parts, inputs=True))
    return lambda: (path := watch.first_change()) and re.sub(r"\.\(\w+\)", "", path)


def acts_differently(first: Behaviour, second: Behaviour) -> bool:
    """Tell whether two trials differ, other than in a variable of ``fit``, which may merely count its calls."""
    return any(not name.startswith(_VARIABLE) for name in _differing(first, second))


def _differing(first: Behaviour, second: Behaviour) -> set[str]:
    return {name for name in first.keys() & second.keys() if not agree(first[name], second[name])}


def _widen(seen: Observation, nudged: Observation) -> Observation | None:
    """Add what the nudge did to the tolerance. Return None for what is drawn at random, or hangs on rounding."""
    if not seen["atol"] or len(seen["values"]) != len(nudged["values"]):
        return seen if agree(seen, nudged) else None
    pairs = [(a, b) for a, b in zip(seen["values"], nudged["values"], strict=True) if type(a) is type(b) is float]
    moved = max((abs(a - b) for a, b in pairs), default=0.0)
    if moved > 0.02 * max((abs(a) for a, _ in pairs), default=0.0):
        return None
    return {**seen, "atol": seen["atol"] + _MARGIN * moved}


def nudge(module: nn.Module) -> nn.Module:
    """Move a module's trainable weights by about as much as rounding could."""
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        if parameter.requires_grad and parameter.is_floating_point() and not nn.parameter.is_lazy(parameter):
            noise = torch.randn(parameter.shape, generator=generator, device="cpu").to(parameter.device)
            parameter.data.mul_(1 + max(_NUDGE, torch.finfo(parameter.dtype).eps) * noise)
    return module


def sample(values: Tensor, *, rtol: float = _RTOL, room: float = 0.0) -> Observation:
    """Observe a few of the values, to within ``rtol`` of the largest and ``room`` more."""
    values = values.flatten()[:: math.ceil(values.numel() / _VALUES_KEPT)].double()
    return observation(values.tolist(), atol=rtol * largest(values) + room + 1e-30)


def largest(values: Tensor) -> float:
    return float(values.nan_to_num(0.0, 0.0, 0.0).abs().max())


def summary(tensors: Iterable[Tensor], rtol: float = _RTOL) -> Observation:
    """Observe the norm of some tensors and their projection on a fixed direction, to within ``rtol`` of the norm."""
    squares = projection = 0.0
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.numel():
            rtol = max(rtol, torch.finfo(tensor.dtype).eps)
            values = tensor.detach().to_dense().flatten().cpu().double().nan_to_num(0.0, 0.0, 0.0)  # masks hold -inf
            squares += float(values @ values)
            values = values[:: math.ceil(len(values) / _VALUES_PROJECTED)]
            direction = torch.arange(1, len(values) + 1, dtype=torch.float64, device="cpu").square_().fmod_(7919).sin_()
            projection += float(values @ direction)
    return observation([squares**0.5, projection], atol=rtol * squares**0.5 + 1e-30)


def _hyperparameters(optimizer: Optimizer) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield each hyperparameter's name, with its parameter group and its key there."""
    groups = optimizer.param_groups
    for number, group in enumerate(groups):
        for key in group:
            if key not in _NOT_SETTINGS:
                yield (key if len(groups) == 1 else f"group {number}.{key}"), group, key


def _as_list(value: Any) -> list[Any]:
    """Give numbers as floats, and hash text. Other objects are left to the description of the code that makes them."""
    if type(value) is float:
        return [value]
    if isinstance(value, Tensor | np.ndarray):
        value = value.flatten()[:_VALUES_KEPT].tolist()
    if isinstance(value, list | tuple):
        return [part for item in value for part in _as_list(item)]
    if value is None or isinstance(value, bool):
        return [value]
    if isinstance(value, Real):
        return [float(value)]
    return [digest(value if isinstance(value, str) else type(value).__name__)]


def schedule(optimizer: Optimizer, scheduler: LRScheduler, steps: int) -> Behaviour:
    """Step a scheduler to the end, and sum each numeric hyperparameter over equal parts of the training."""

    def total(value: Any) -> float:
        return sum(item for item in _as_list(value) if isinstance(item, float))

    watched = list(_hyperparameters(optimizer))
    sums = {name: [0.0] * _SCHEDULE_PARTS for name, _, _ in watched}
    for step in range(steps + 1):
        if step and isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step(1.0 + 0.01**step)  # a loss that levels off
        elif step:
            scheduler.step()
        for name, group, key in watched:
            sums[name][step * _SCHEDULE_PARTS // (steps + 1)] += total(group[key])
    return {
        f"the schedule of {name}": observation(values, rtol=1e-6, atol=1e-12 * max(map(abs, values)))
        for name, values in sums.items()
        if name.endswith("lr") or any(values)
    }


class _ThirdStep(BaseException):
    """The end of a trial of the user's own training function, whose ``except Exception`` must not catch it."""


@contextmanager
def watching_optimizers(*, own_loop: Callable[..., Any] | None) -> Iterator[Behaviour]:
    """Observe the settings of the first optimizer that steps in the body.

    In the user's ``own_loop``, also observe the weights, gradients and variables, and end it at its third step.
    """
    seen: Behaviour = {}
    optimizers: list[Optimizer] = []

    def before_step(optimizer: Optimizer, *_: Any) -> None:
        optimizers.append(optimizer)
        step = len(optimizers)
        if step > (1 if own_loop is None else STEPS):
            return
        when = f" at step {step}" * (step > 1)
        groups = [group["params"] for group in optimizer.param_groups]
        parameters = [parameter for group in groups for parameter in group]
        kind = digest([type(optimizer).__name__, [[list(parameter.shape) for parameter in group] for group in groups]])
        seen[f"the optimizer's class or parameter groups{when}"] = observation([kind])
        for name, group, key in _hyperparameters(optimizer):
            seen[f"optimizer.{name}{when}"] = observation(_as_list(group[key]), rtol=1e-7)
        if own_loop is not None:
            # A ReLU that rounding switches moves the later ones, and Adam magnifies a gradient that is only noise.
            seen[f"the weights before step {step}"] = summary(parameters, _RTOL if step == 1 else 1e-2)
            gradients = (parameter.grad for parameter in parameters if parameter.grad is not None)
            seen[f"the gradient of step {step}"] = summary(gradients, 1e-3 if step == 1 else 2e-2)
            if step == 1:
                settings = running_settings(own_loop)
                seen.update({_VARIABLE + name: observation([digest(value)]) for name, value in settings.items()})
            if step == STEPS:
                raise _ThirdStep

    with register_optimizer_step_pre_hook(before_step), suppress(_ThirdStep):
        yield seen
    seen["the number of optimizer steps"] = observation([min(len(optimizers), STEPS)])


def running_settings(fit: Callable[..., Any]) -> dict[str, Any]:
    """Return the settings that ``fit`` and the functions that it has called now hold, by their paths.

    Of a dict or an object, only the entries that the user's code names count.
    """
    frames = []
    frame = inspect.currentframe()
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith("bvd_torch.learners"):
        frames += [] if is_library_file(frame.f_code.co_filename) else [frame]
        frame = frame.f_back
    reached = (value for _, value, _ in walker.walk([("", fit)], walker.parts_unless_long))
    codes = [value.__code__ for value in reached if isinstance(value, FunctionType) and is_user_code(value)]
    words = {word for code in (*codes, *(frame.f_code for frame in frames)) for word in bytecode.words(code)}

    def named_parts(value: Any) -> walker.Parts:
        if type(value) is list and value and isinstance(value[0], LRScheduler):  # those of a SequentialLR
            return walker.parts(value)
        if isinstance(value, list | tuple | nn.Module | type) or inspect.ismodule(value) or inspect.isroutine(value):
            return []
        return [part for part in walker.parts(value) if isinstance(value, LRScheduler) or part[0] in words]

    found: dict[str, Any] = {}
    for frame in frames:
        variables = list(frame.f_locals.items())
        found |= variables
        for path, _, held in walker.walk(variables, named_parts):
            found |= {walker.join(path, name): part for name, part in held}
    return {path: listed for path, value in found.items() if _is_setting(listed := _listed(value))}


def _listed(value: Any) -> Any:
    """Turn a set of numbers or a table by number, such as a scheduler's milestones, into a list."""
    if not isinstance(value, dict | set | frozenset) or not 0 < len(value) <= _MOST_ITEMS:
        return value
    if not all(type(key) in (int, float) or (type(key) is str and key.isdigit()) for key in value):
        return value
    return sorted(value.items() if isinstance(value, dict) else value, key=repr)


def _is_setting(value: Any) -> bool:
    """Tell whether a person could have typed a value. A loss or a time has many more digits."""
    if type(value) in (list, tuple):
        return len(value) <= _MOST_ITEMS and all(map(_is_setting, value))
    if type(value) is str:
        return len(value) <= _LONGEST_TEXT and not _NO_SETTING.search(value) and not _names_this_run(value)
    return value is None or (type(value) in (bool, int, float) and abs(value) < 1e9 and value == float(f"{value:.6g}"))


def _names_this_run(text: str) -> bool:
    """Recognise text that holds the present date or time, or the name of this machine, process or job."""
    jobs = (value for name, value in os.environ.items() if JOB_ID.search(name))
    names = (name for name in (platform.node().partition(".")[0], str(os.getpid()), *jobs) if len(name) > 2)
    if any(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", text) for name in names):
        return True
    bare = re.sub(r"[\W_]", "", text)
    return any(stamp in bare and stamp != text for stamp in _recent_stamps())  # "1000" is a number, also at ten


def _recent_stamps() -> Iterator[str]:
    for moment in (time.time() - 60, time.time()):
        yield str(int(moment))[:7]
        yield from (time.strftime(form, zone(moment)) for form in _STAMPS for zone in (time.localtime, time.gmtime))
