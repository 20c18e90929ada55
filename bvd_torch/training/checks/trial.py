"""A short trial that shows whether stacking gives the loop's outputs, gradients and buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._utils import seeds
from ...data.features import Inputs, map_inputs
from ..device_dataset import CPU
from ..engines.protocol import UnsupportedByEngine
from ..engines.stacked.tensors import StackedTensors
from ..engines.stacked.vmap import VmapEnsemble
from ..factory import tensors_of
from ..job import Block, Job
from ..losses import Loss
from .python_state import MutationGuard, check_alike

MEMBERS, ROWS, STEPS = 3, 8, 2

Batch = tuple[Inputs, Tensor]
Observed = dict[str, Tensor | None]


class _Differs(UnsupportedByEngine):
    """Values differ, which rounding may explain."""


class _DrawsInOrder(TorchFunctionMode):
    """Dropout fills its mask in memory order, and vmap may lay a tensor out otherwise than the loop."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if "dropout" in getattr(func, "__name__", "") and args and not kwargs.get("inplace"):
            args = (args[0].contiguous(), *args[1:])
        return func(*args, **kwargs)


def check_stacking(job: Job) -> None:
    """Raise ``UnsupportedByEngine`` unless stacked members behave as they do alone.

    The trial runs on spare modules and on the CPU, where vmap can give every member the dropout masks
    that it draws alone from the same seed. It runs at full precision, as bfloat16 would hide a fault.
    """
    job = replace(
        job,
        config=replace(job.config, precision="float32", augment=None),
        forward=replace(job.forward, precision="float32"),
    )
    if job.pool.dtype.itemsize < 4:
        return _trial(job, torch.float64)
    try:
        _trial(job, job.pool.dtype)
    except _Differs as difference:
        if job.pool.dtype == torch.float64:
            raise
        try:  # in a deep net, rounding can flip a ReLU; float64 tells that from a fault
            _trial(job, torch.float64)
        except RuntimeError:
            raise difference from None


def _trial(job: Job, dtype: torch.dtype) -> None:
    modules = [job.factory.build(seeds.derive(job.sets.seeds[0], "trial", place)).cpu() for place in range(MEMBERS)]
    if dtype != job.pool.dtype:
        modules = [module.to(dtype) for module in modules]
    check_alike(modules)
    _jitter(modules)
    batches, loss, stack = (
        _batches(job, dtype),
        Loss(job.config.loss, job.forward.classifies, dtype, CPU),
        StackedTensors(modules, CPU),
    )
    mapped, guard = VmapEnsemble(job, stack), MutationGuard(job, modules[:1])

    def together(x: Inputs, labels: Tensor) -> tuple[Tensor, Tensor]:
        outputs = mapped.outputs(x, "same")
        return outputs, loss.of_block(outputs, labels, "same").sum()

    found = _observe(stack.template, stack.tensors, together, batches)
    guard.check()
    for place, module in enumerate(modules):

        def apart(x: Inputs, labels: Tensor, place: int = place, module: nn.Module = module) -> tuple[Tensor, Tensor]:
            outputs = job.forward(module, map_inputs(lambda tensor: tensor[place], x))
            return outputs, loss.of_member(outputs, labels[place])

        ours = {name: None if value is None else value[place] for name, value in found.items()}
        _compare(ours, _observe(module, tensors_of(module), apart, batches))


@torch.no_grad()
def _jitter(modules: Sequence[nn.Module]) -> None:
    """Equal or zero weights would hide a member that reads another's, or a gradient that is lost."""
    generator = torch.Generator().manual_seed(0)
    for module in modules:
        for p in module.parameters():
            if p.requires_grad:
                scale = float(p.abs().mean()) or 1.0
                p.add_(torch.rand(p.shape, generator=generator, dtype=p.dtype) - 0.5, alpha=0.1 * scale)


def _batches(job: Job, dtype: torch.dtype) -> list[Batch]:
    """Real rows ``(MEMBERS, batch, ...)`` for each step and for the evaluation after them."""
    shape = STEPS + 1, MEMBERS, min(ROWS, job.timeline.batch_size)
    positions = torch.from_numpy(seeds.stream(job.sets.seeds[0], "trial").integers(job.timeline.size, size=shape))
    block = Block(job, range(1))
    rows, labels = block.rows.cpu(), block.labels.to(CPU, None if job.forward.classifies else dtype)
    return [(job.pool.sample(rows[0, at], CPU, dtype), labels[0, at]) for at in positions]


def _observe(
    module: nn.Module,
    tensors: dict[str, Tensor],
    step: Callable[[Inputs, Tensor], tuple[Tensor, Tensor]],
    batches: list[Batch],
) -> Observed:
    trainable = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    seen: Observed = {}
    for number, (x, labels) in enumerate(batches, 1):
        torch.default_generator.manual_seed(number)
        module.train(number <= STEPS)
        with torch.set_grad_enabled(number <= STEPS), _DrawsInOrder():
            outputs, value = step(map_inputs(torch.clone, x), labels)
        when = f"at step {number}" if number <= STEPS else "in evaluation mode"
        seen[f"outputs {when}"] = outputs
        if number <= STEPS:
            gradients = torch.autograd.grad(value, list(trainable.values()), allow_unused=True)
            seen |= {f"gradient of {name!r} {when}": g for name, g in zip(trainable, gradients, strict=True)}
    module.train()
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
            finite = theirs.isfinite()  # a mask may hold -inf
            scale = max(_norm(theirs[finite]), floor if name.startswith("gradient") else 0.0)
            same = _norm((ours - theirs)[finite]) <= 3 * torch.finfo(theirs.dtype).eps ** 0.5 * scale
            same = same and torch.equal(ours[~finite], theirs[~finite])
        else:
            same = torch.equal(ours, theirs)
        if not same:
            raise _Differs(f"in a trial, stacking changed the {name}")


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values))
