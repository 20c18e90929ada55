"""A short trial that shows whether stacking gives the loop's outputs, gradients and buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import seeds
from ..describe import Describer
from .holdings import check_alike, first_difference, holdings
from .job import Job, Unsuited
from .losses import Loss, read_output
from .mapped import MappedStack
from .members import CPU, Members, floating_type, tensors_of
from .stack import Stack

MEMBERS, ROWS, STEPS = 3, 8, 2

Observed = dict[str, Tensor | None]


@dataclass(frozen=True)
class _Batch:
    x: Tensor
    labels: Tensor


def check_stacking(job: Job, members: Members) -> None:
    """Raise ``Unsuited`` unless stacked members behave as they do alone.

    The trial runs on spare modules and on the CPU, where vmap can give every member the dropout masks
    that it draws alone from the same seed.
    """
    modules = [members.build(seeds.derive(job.seeds[0], "trial", place)).cpu() for place in range(MEMBERS)]
    dtype = floating_type(modules[0])
    if dtype not in (torch.float32, torch.float64):
        raise Unsuited(f"a {dtype} model rounds too coarsely to be checked")
    held = holdings(modules[0])
    check_alike(held, modules)
    _jitter(modules)
    trial, loss = _batches(job, dtype), Loss(job, dtype, CPU)
    loss_held = Describer()(loss.custom)

    found = _observe_stack(job, Stack(modules, CPU), loss, trial)
    modules[0].train()
    if (path := first_difference(held, holdings(modules[0]))) is not None:
        raise Unsuited(f"forward changes {path!r}, which is not a parameter or buffer")
    if (path := first_difference(loss_held, Describer()(loss.custom))) is not None:
        raise Unsuited(f"the loss changes {path!r}")
    for place, module in enumerate(modules):
        expected = _observe_member(job, module, loss, [_Batch(b.x[place], b.labels[place]) for b in trial])
        _compare({name: None if value is None else value[place] for name, value in found.items()}, expected)


@torch.no_grad()
def _jitter(modules: Sequence[nn.Module]) -> None:
    """Equal or zero weights would hide a member that reads another's, or a gradient that is lost."""
    generator = torch.Generator().manual_seed(0)
    for module in modules:
        for p in module.parameters():
            if p.requires_grad:
                scale = float(p.abs().mean()) or 1.0
                p.add_(torch.rand(p.shape, generator=generator, dtype=p.dtype), alpha=0.05 * scale)


def _batches(job: Job, dtype: torch.dtype) -> list[_Batch]:
    """Real rows ``(MEMBERS, batch, ...)`` for each step and for the evaluation after them."""
    draws, shape = seeds.stream(job.seeds[0], "trial"), (MEMBERS, min(ROWS, job.batch_size))
    rows, labels = job.sets(range(1), dtype, CPU)
    trial = []
    for _ in range(STEPS + 1):
        at = torch.from_numpy(draws.integers(job.size, size=shape))
        feed = job.pool.part(rows[0, at.flatten()]).on(CPU, dtype)
        trial.append(_Batch(feed.take(torch.arange(len(feed)).view(shape)), labels[0, at]))
    return trial


def _observe_stack(job: Job, stack: Stack, loss: Loss, trial: list[_Batch]) -> Observed:
    mapped = MappedStack(job, stack.template, stack.tensors)

    def step(batch: _Batch) -> tuple[Tensor, Tensor]:
        draws = seeds.host_generators_state()
        outputs = mapped.outputs(batch.x.clone(), "same")
        value = loss.of_block(outputs, batch.labels, "same")
        if seeds.host_generators_state() != draws:
            raise Unsuited("a step draws from Python's or NumPy's generator, so members would share the draw")
        return outputs, value

    return _observe(stack.template, stack.tensors, step, trial)


def _observe_member(job: Job, module: nn.Module, loss: Loss, trial: list[_Batch]) -> Observed:
    def step(batch: _Batch) -> tuple[Tensor, Tensor]:
        outputs = read_output(job, module(batch.x.clone()), len(batch.labels))
        return outputs, loss.of_member(outputs, batch.labels)

    return _observe(module, tensors_of(module), step, trial)


def _observe(
    module: nn.Module, tensors: dict[str, Tensor], step: Callable[[_Batch], tuple[Tensor, Tensor]], trial: list[_Batch]
) -> Observed:
    trainable = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    seen: Observed = {}
    for number, batch in enumerate(trial[:-1], 1):
        seeds.seed_globals(number, CPU)
        seen[f"outputs at step {number}"], value = step(batch)
        gradients = torch.autograd.grad(value, list(trainable.values()), allow_unused=True)
        seen |= {f"gradient of {name!r} at step {number}": g for name, g in zip(trainable, gradients, strict=True)}
    module.eval()
    with torch.no_grad():
        seen["outputs in evaluation mode"], _ = step(trial[-1])
    return seen | {f"value of {name!r}": tensor for name, tensor in tensors.items()}


@torch.no_grad()
def _compare(found: Observed, expected: Observed) -> None:
    # A gradient that should be 0 (a bias before BatchNorm) is all rounding, on the scale of the others.
    gradients = [_norm(g) for name, g in expected.items() if name.startswith("gradient") and g is not None]
    floor = 1e-2 * max(gradients, default=0.0)
    for name, theirs in expected.items():
        ours = found[name]
        if ours is None or theirs is None:
            same = ours is theirs
        elif theirs.is_floating_point():
            scale = max(_norm(theirs), floor if name.startswith("gradient") else 0.0)
            same = _norm(ours - theirs) <= 3 * torch.finfo(theirs.dtype).eps ** 0.5 * scale
        else:
            same = torch.equal(ours, theirs)
        if not same:
            raise Unsuited(f"in a trial, stacking changed the {name}")


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values))
