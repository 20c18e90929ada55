"""A short trial that holds whole steps of an engine to those of the loop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..._utils import seeds
from ..._utils.refusal import UnsupportedByEngine
from ...identity import MutationWatch
from ...plans import TrainingSets
from ..device_dataset import DeviceDataset
from ..job import Block, Job
from ..precision import float32_arithmetic
from .guards import check_unchanged, distance, norm
from .loop import LoopRunner
from .protocol import Runner

_RECURRENT = (torch.gru, torch.lstm, torch.rnn_tanh, torch.rnn_relu)
# The functions that drop out within, and which of their arguments is the rate.
_RATE_POSITIONS = {F.multi_head_attention_forward: 10, F.scaled_dot_product_attention: 4} | dict.fromkeys(_RECURRENT, 5)


class TrialRunner(Runner, Protocol):
    """A runner that can be held to the loop."""

    def last_gradients(self) -> dict[str, Tensor | None]:
        """Return the last step's gradients ``(members, ...)`` by name, before any clipping."""


class Mismatch(UnsupportedByEngine):
    """Values differ from the loop's, which rounding may explain."""


def check_against_loop(
    job: Job, start: Callable[[Block], TrialRunner], *, members: int = 3, batch_size: int | None = None, short: int = 0
) -> None:
    """Raise ``UnsupportedByEngine`` unless losses, gradients, weights, buffers and predictions are the loop's.

    Probe models train on real batches with the user's loss, optimizer and scheduler, on the job's device. They run at
    full precision, as bfloat16 would hide a fault. The caller puts back the Python state that this may change.

    They take an epoch and one more step, so that the scheduler acts. An epoch is one batch, of the job's size by
    default, and then one of ``short`` rows.
    """
    trial_job = partial(_trial_job, job, members, batch_size or job.timeline.batch_size, short)
    dtype = job.pool.dtype if job.pool.dtype.itemsize >= 4 else torch.float64
    try:
        _trial(trial_job(dtype), start)
    except Mismatch as difference:
        if dtype == torch.float64:
            raise
        try:  # in a deep net, rounding can flip a ReLU; float64 tells that from a fault
            _trial(trial_job(torch.float64), start)
        except Mismatch:
            raise
        except (RuntimeError, UnsupportedByEngine):  # the module, or the engine, works in float32 alone
            raise difference from None


def _trial(job: Job, start: Callable[[Block], TrialRunner]) -> None:
    block = Block(job, range(job.members))
    with _NoDropout(), float32_arithmetic(job.device, "float32"):
        watch = MutationWatch(job.config.functions())
        expected = [_in_the_loop(Block(job, range(member, member + 1))) for member in block.members]
        check_unchanged(watch)
        with closing(start(block)) as runner:
            for step in range(job.timeline.steps):
                # Each step starts from the loop's weights, as an optimizer may amplify rounding.
                _load(runner, [member.weights[step] for member in expected])
                losses = runner.run(1)
                _compare_step(step, losses, runner, expected)
            _load(runner, [member.weights[-1] for member in expected])
            for outputs, member in zip(runner.predict(job.pool, block.rows), expected, strict=True):
                _compare("outputs in evaluation mode", outputs, member.outputs)


def _trial_job(job: Job, members: int, batch_size: int, short: int, dtype: torch.dtype) -> Job:
    """Make other members than the job's, with some of the first member's rows and the same random draws."""
    seed = job.sets.seeds[0]
    draws = seeds.stream(seed, "trial").integers(job.timeline.size, size=members * (batch_size + short))
    positions = torch.from_numpy(draws)
    steps: dict[str, Any] = {"epochs": None, "steps": 2 + (short > 0), "batch_size": batch_size, "drop_last": False}
    x = job.pool.sample(job.sets.rows[0, positions], job.device, dtype)
    sets = TrainingSets(
        rows=torch.arange(len(positions), device="cpu").view(members, -1),
        labels=job.sets.labels[0, positions].unflatten(0, (members, -1)),
        seeds=tuple(seeds.derive(seed, "trial", member) for member in range(members)),
        private_seeds=(seed,) * members,
    )
    return replace(
        job,
        config=replace(job.config, **steps, checkpoints=(), precision="float32", augment=None),
        pool=DeviceDataset(x, None).on(job.device, dtype),
        sets=sets,
        forward=replace(job.forward, precision="float32"),
        resumable=False,
        trial=True,
    )


@dataclass(frozen=True)
class _Expected:
    """What one member does in the loop, on the host. ``weights`` has those before the first step too."""

    weights: list[dict[str, Tensor]]
    gradients: list[dict[str, Tensor]]
    losses: list[Tensor]
    outputs: Tensor


def _in_the_loop(block: Block) -> _Expected:
    runner = LoopRunner(block)
    trainable = {name for name, tensor in runner.weights()[0].items() if tensor.requires_grad}
    weights = [_jittered(_on_host(runner.weights()[0]), trainable, block.seeds[0])]
    losses = []
    _load(runner, weights)
    gradients: list[dict[str, Tensor]] = []

    def note(name: str, gradient: Tensor) -> None:
        gradients[-1][name] = gradient.to_dense().to("cpu", copy=True)

    for name in trainable:
        runner.weights()[0][name].register_hook(partial(note, name))
    for _ in range(block.job.timeline.steps):
        gradients.append({})
        losses.append(runner.run(1)[0])
        weights.append(_on_host(runner.weights()[0]))
    return _Expected(weights, gradients, losses, runner.predict(block.job.pool, block.rows)[0])


def _on_host(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}


def _jittered(weights: dict[str, Tensor], trainable: set[str], seed: int) -> dict[str, Tensor]:
    """Add noise, as equal or zero weights would hide a member that reads another's, or a gradient that is lost."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in weights.items():
        if name in trainable:
            noise = torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype, device="cpu") - 0.5
            tensor += 0.1 * (float(tensor.abs().mean()) or 1.0) * noise
    return weights


@torch.no_grad()
def _load(runner: Runner, weights: list[dict[str, Tensor]]) -> None:
    for own, given in zip(runner.weights(), weights, strict=True):
        if [(name, t.shape) for name, t in own.items()] != [(name, t.shape) for name, t in given.items()]:
            raise UnsupportedByEngine("a training step adds or reshapes a parameter or buffer")
        for name, tensor in own.items():
            tensor.copy_(given[name])


@torch.no_grad()
def _compare_step(step: int, losses: Tensor, runner: TrialRunner, expected: list[_Expected]) -> None:
    when = f"at step {step + 1}"
    gradients = runner.last_gradients()
    for position, (weights, member) in enumerate(zip(runner.weights(), expected, strict=True)):
        _compare(f"loss {when}", losses[position], member.losses[step], floor=1e-2)
        wanted = member.gradients[step]
        # A gradient that should be 0 (a bias before BatchNorm) is all rounding, on the scale of the others.
        largest = max(map(norm, wanted.values()), default=0.0)
        for name, gradient in gradients.items():
            if (gradient is None) != (name not in wanted):
                raise Mismatch(f"in a trial, this engine and the loop differ in whether {name!r} has a gradient")
            if gradient is not None:
                _compare(f"gradient of {name!r} {when}", gradient[position], wanted[name], floor=1e-2 * largest)
        for name, found in _on_host(weights).items():
            before = member.weights[step][name]
            after = member.weights[step + 1][name]
            if not after.is_floating_point() or name not in wanted:
                _compare(f"value of {name!r} {when}", found, after, floor=1e-2)
                continue
            # Adam and its kin turn such rounding into a whole step, so those values are left out.
            sound = torch.ones_like(after, dtype=torch.bool)
            for earlier in member.gradients[: step + 1]:
                if name in earlier:
                    sound &= earlier[name].abs() > _tolerance(after) * largest / after.numel() ** 0.5
            floor = _tolerance(after) * norm(after)  # a small update is lost in the rounding of the weight
            _compare(f"update of {name!r} {when}", (found - before)[sound], (after - before)[sound], floor=floor)


def _compare(what: str, found: Tensor, expected: Tensor, floor: float = 0.0) -> None:
    """Raise ``Mismatch`` if the two differ by more than rounding, on the scale of ``expected`` or of ``floor``."""
    expected = expected.cpu()
    allowed = _tolerance(expected) * max(norm(expected), floor) if expected.is_floating_point() else 0.0
    if distance(found.cpu(), expected) > allowed:
        raise Mismatch(f"in a trial, this engine and the loop differ in the {what}")


def _tolerance(like: Tensor) -> float:
    return float(3 * torch.finfo(like.dtype).eps ** 0.5)


class _NoDropout(TorchFunctionMode):
    """Turns dropout off. Each engine draws its masks in its own way, so only what lies around them can be compared."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "dropout" in getattr(func, "__name__", "") and "native" not in func.__name__:
            return args[0] if args else kwargs["input"]
        position = _RATE_POSITIONS.get(func)
        if position is None or (func in _RECURRENT and not isinstance(args[3], bool)):  # packed, with other arguments
            return func(*args, **kwargs)
        if len(args) > position:
            return func(*args[:position], 0.0, *args[position + 1 :], **kwargs)
        return func(*args, **kwargs | {"dropout_p": 0.0})
