"""What a config is seen to do: its initial weights, its optimizer, its whole schedule and a few real steps.

A stored sweep compares these, since reading the user's code can never be complete. Stored results hold the numbers,
so the probe's rows, seeds and steps must stay as they are.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .._utils import seeds
from .._utils.arguments import resolve_device
from .._utils.python_state import restorer
from ..data import Data
from ..data.lazy import take_rows
from ..fingerprint.behaviour import Behaviour, Observation, observation
from ..fingerprint.trees import digest
from ..plans import TrainingSets
from .config import Timeline, TrainConfig
from .entry import isolated, make_job
from .evaluation import evaluation_mode
from .factory import MemberState, configure_optimizers, tensors_of
from .job import Block, Job
from .lazy_dataset import dataset_of
from .schedules import resolve_schedule

PROBE_FAILED = "no probe member"

_STEPS = 3
_BATCH_SIZE = 16
_OUTPUTS_KEPT = 48
_SCHEDULE_PARTS = 16
_RTOL = 1e-5
# A second member starts from weights that are off by some tens of float32 roundings. What moves it, such as Adam's
# step on a gradient that is only noise, would also differ on another machine.
_NUDGE = 4e-6
_MARGIN = 10
# These choose an implementation, often by the device at hand.
_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "initial_lr"}


@dataclass(frozen=True)
class _Trace:
    outputs_before: Tensor
    losses: Tensor
    outputs_after: Tensor


def observe(config: TrainConfig, data: Data, size: int) -> Behaviour:
    """For members of ``size`` rows. On the CPU where that works, so that every machine draws the same dropout masks.

    An error is left for the training to raise. What was seen until then is returned, with ``PROBE_FAILED``.
    What the user's functions capture is left as the steps changed it, for the caller to look at and to restore.
    """
    behaviour: Behaviour = {}
    failure = ""
    for device in dict.fromkeys([torch.device("cpu"), resolve_device(None)]):
        eager = torch.compiler.set_stance("force_eager")  # compiling would take long, and compute the same
        with isolated(device, "float32"), eager, warnings.catch_warnings(action="ignore"):
            try:
                for part in _observations(config, data, size, device):
                    behaviour |= part
            except Exception as error:
                failure = type(error).__name__
            else:
                return behaviour
    return behaviour | {PROBE_FAILED: observation([failure])}


def _observations(config: TrainConfig, data: Data, size: int, device: torch.device) -> Iterator[Behaviour]:
    job = _probe_job(config, data, device)
    yield _initial_weights(job.probe_model)
    if config.scheduler is not None:
        config = resolve_schedule(config, partial(job.factory.build, 0), config.training_rows(size))
        timeline = Timeline.of(config, config.training_rows(size))
        yield _schedule(configure_optimizers(config, job.probe_model, 0, device), timeline)
    restore = restorer(config.model, config.functions())
    member = job.make_member(0)
    yield _optimizer_settings(member)
    trace = _train(job, member)
    restore()
    nudged = _train(job, _nudge(job.make_member(0)))
    yield _trained_member(trace, nudged, "a probe member" if device.type == "cpu" else "a CUDA probe member")


def _probe_job(config: TrainConfig, data: Data, device: torch.device) -> Job:
    """One member, with a batch for each step from all over the pool. Under a warm-up it would hardly move."""
    count = _STEPS * min(config.batch_size, _BATCH_SIZE)
    rows = torch.from_numpy(seeds.stream(0, "probe rows").integers(len(data.y), size=count))
    pool = dataset_of(take_rows(data.x, rows), data._normalization)
    sets = TrainingSets(torch.arange(count)[None], data.y[rows][None], seeds=(0,), private_seeds=(0,))
    plain = replace(
        config,
        epochs=1,
        steps=None,
        batch_size=count // _STEPS,
        scheduler=None,
        checkpoints=(),
        stop=None,
        precision="float32",
    )
    return make_job(plain, data, pool, sets, device)


def _initial_weights(module: nn.Module) -> Behaviour:
    """Each tensor's norm, and its projection on a fixed direction."""
    behaviour = {}
    for name, tensor in tensors_of(module).items():
        if tensor.is_floating_point():
            values = (
                tensor.detach().to_dense().flatten().cpu().double().nan_to_num(0.0, 0.0, 0.0)
            )  # a mask may hold -inf
            direction = torch.arange(len(values), dtype=torch.float64).square_().fmod_(7919).sin_()
            norm = float(values.norm())
            atol = norm * max(_RTOL, torch.finfo(tensor.dtype).eps) + 1e-30
            behaviour[f"initial {name}"] = observation([norm, float(values @ direction)], atol=atol)
    return behaviour


def _hyperparameters(member: MemberState) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each one's name, with its parameter group and its key there."""
    groups = member.optimizer.param_groups
    for number, group in enumerate(groups):
        for key in group:
            if key not in _NOT_SETTINGS:
                yield (key if len(groups) == 1 else f"group {number}.{key}"), group, key


def _as_list(value: Any) -> list[Any]:
    """Numbers as floats. Text is hashed, and other objects count by their type."""
    if type(value) is float:
        return [value]
    if isinstance(value, Tensor | np.ndarray):
        value = value.flatten()[:_OUTPUTS_KEPT].tolist()
    if isinstance(value, list | tuple):
        return [part for item in value for part in _as_list(item)]
    if value is None or isinstance(value, bool):
        return [value]
    if isinstance(value, Real):
        return [float(value)]
    return [digest(value) if isinstance(value, str) else type(value).__name__]


def _optimizer_settings(member: MemberState) -> Behaviour:
    names = {id(parameter): name for name, parameter in member.module.named_parameters()}
    groups = [[names[id(parameter)] for parameter in group["params"]] for group in member.optimizer.param_groups]
    behaviour = {"optimizer's parameter groups": observation([digest(groups)])}
    for name, group, key in _hyperparameters(member):
        behaviour[f"optimizer.{name}"] = observation(_as_list(group[key]), rtol=1e-7)
    return behaviour


def _schedule(member: MemberState, timeline: Timeline) -> Behaviour:
    """Each numeric hyperparameter, summed over equal parts of the training."""
    assert member.scheduler is not None
    intervals = timeline.scheduler_steps(timeline.steps) + 1
    watched = [(name, group, key) for name, group, key in _hyperparameters(member) if _total(group[key]) is not None]
    sums = {name: [0.0] * _SCHEDULE_PARTS for name, _, _ in watched}
    for interval in range(intervals):
        if interval and isinstance(member.scheduler, ReduceLROnPlateau):
            member.scheduler.step(1.0 + 0.01**interval)  # a loss that levels off
        elif interval:
            member.scheduler.step()
        part = interval * _SCHEDULE_PARTS // intervals
        for name, group, key in watched:
            sums[name][part] += _total(group[key]) or 0.0
    return {
        f"the schedule of {name}": observation(values, rtol=1e-6, atol=1e-12 * _largest(torch.tensor(values)))
        for name, values in sums.items()
    }


def _total(value: Any) -> float | None:
    """Of the numbers in a hyperparameter, such as Adam's betas; None if it has none."""
    numbers = [item for item in _as_list(value) if isinstance(item, float)]
    return sum(numbers) if numbers else None


def _nudge(member: MemberState) -> MemberState:
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in member.module.parameters():
            if parameter.is_floating_point():
                size = max(_NUDGE, torch.finfo(parameter.dtype).eps)
                parameter.mul_(1 + size * torch.randn(parameter.shape, generator=generator).to(parameter.device))
    return member


def _train(job: Job, member: MemberState) -> _Trace:
    block = Block(job, range(1))
    batches = block.rows[0].chunk(_STEPS)
    loss_function = job.make_loss()
    augment = job.config.augment if callable(job.config.augment) else lambda x: x
    seeds.seed_everything(job.forward_seed(0), job.device)

    def predict() -> Tensor:
        with torch.no_grad(), evaluation_mode(member.module):
            outputs = job.forward(member.module, job.pool.take(batches[0])).flatten()
        return outputs[:: -(-len(outputs) // _OUTPUTS_KEPT)].double()

    def backward(rows: Tensor) -> Tensor:
        member.optimizer.zero_grad()
        outputs = job.forward(member.module, augment(job.pool.take(rows)))
        loss = loss_function.of_member(outputs, block.labels[0, rows])
        loss.backward()
        member.clip_gradients(job.config.clip_norm)
        return loss.detach()

    outputs_before = predict()
    losses = []
    for rows in batches:
        if isinstance(member.optimizer, torch.optim.LBFGS):
            losses.append(member.optimizer.step(partial(backward, rows)))
        else:
            losses.append(backward(rows))
            member.optimizer.step()
    return _Trace(outputs_before, torch.stack(losses).double(), predict())


def _trained_member(trace: _Trace, nudged: _Trace, name: str) -> Behaviour:
    def within(ours: Tensor, theirs: Tensor, room: float = 0.0) -> Observation:
        atol = _RTOL * _largest(ours) + _MARGIN * _largest(ours - theirs) + room
        return observation(ours.tolist(), atol=atol + 1e-30)

    # A ReLU that rounding switches within a step can do more than the nudge happened to show.
    room = 0.01 * _largest(trace.outputs_after - trace.outputs_before)
    return {
        f"the initial output of {name}": within(trace.outputs_before, nudged.outputs_before),
        f"the first loss of {name}": within(trace.losses[:1], nudged.losses[:1]),
        # Unlike the output, these do not feel a drifting bias before BatchNorm.
        f"a later loss of {name}": within(trace.losses[1:], nudged.losses[1:], 1e-3 * _largest(trace.losses)),
        f"the output of {name} after {_STEPS} steps": within(trace.outputs_after, nudged.outputs_after, room),
    }


def _largest(values: Tensor) -> float:
    return float(values.nan_to_num(0.0, 0.0, 0.0).abs().max())
