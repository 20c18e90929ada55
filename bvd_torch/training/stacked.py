"""The stacked engine: one batched step for a whole block of members."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor, nn

from .. import seeds
from . import graphs
from .batches import batches
from .blocks import block_size
from .dense import DenseStack, is_dense
from .evaluation import evaluate
from .holdings import check_alike, first_difference, holdings
from .job import Finished, Gradients, Job, Unsuited
from .losses import Loss
from .mapped import MappedStack
from .members import Members, equip, floating_type
from .probe import check_stacking
from .stack import Stack
from .updates import Update, clip, make_update


def train_stacked(job: Job, members: Members, spare: nn.Module) -> Iterator[Finished]:
    """``spare`` is a module like the members', on the device."""
    # A dense stack with a built-in loss is right by construction; anything else must be shown to be.
    if not is_dense(spare, job.pool) or callable(job.recipe.loss):
        check_stacking(job, members)
    size = block_size(job, spare)
    everyone = range(len(job.seeds))
    for start in everyone[::size]:
        block = everyone[start : start + size]
        with graphs.own_stream(job.device):
            finished = _train_block(job, [members.build(job.seeds[member]) for member in block], block)
        yield finished


def _train_block(job: Job, modules: Sequence[nn.Module], block: range) -> Finished:
    held, dtype = holdings(modules[0]), floating_type(modules[0])
    check_alike(held, modules)
    stack = Stack(modules, job.device)
    stack.attach()
    dense = is_dense(stack.template, job.pool)
    net = DenseStack(stack.template, stack.tensors) if dense else MappedStack(job, stack.template, stack.tensors)
    trainees = [equip(job.recipe, m, job.seeds[member], job.device) for m, member in zip(modules, block, strict=True)]
    graphed = graphs.available(job.device)
    update = make_update(job, stack, trainees, graphed=graphed)
    rows, labels = job.sets(block, dtype, job.device)
    gradients = _gradients(job, net, update, Loss(job, dtype, job.device), rows.flatten(), labels.flatten(0, 1))
    replay = graphs.GraphedStep(gradients, update, list(stack.tensors.values())) if graphed else None
    seeds.seed_globals(seeds.derive(job.seeds[block.start], "forward"), job.device)
    draws, share = seeds.host_generators_state(), len(block) / (job.steps * len(job.seeds))

    for step, positions in enumerate(batches(job, block), 1):
        if replay is None:
            update.apply(gradients(positions))
        else:
            replay(positions)
        if job.schedules_after(step):
            update.schedule()
        job.advance(share)

    # The trial saw only the first steps.
    if (path := first_difference(held, holdings(stack.template))) is not None:
        raise Unsuited(f"training changed {path!r}, which is not a parameter or buffer")
    if seeds.host_generators_state() != draws:
        raise Unsuited("training drew from Python's or NumPy's generator, so members shared the draw")
    stack.template.eval()
    outputs, error = evaluate(job, net.outputs, rows, labels)
    return Finished(outputs, error, stack.release() if job.keep_modules else [])


def _gradients(
    job: Job, net: DenseStack | MappedStack, update: Update, loss: Loss, rows: Tensor, labels: Tensor
) -> Callable[[Tensor], Gradients]:
    """The forward and backward pass for positions ``(members, batch)``. Nothing in it waits for the host."""

    def compute(positions: Tensor) -> Gradients:
        at = positions.flatten()
        x = job.pool.take(rows.index_select(0, at).view(positions.shape))
        truth = labels.index_select(0, at).view(*positions.shape, *labels.shape[1:])
        gradients = net.gradients(x, truth, loss, update.parameters)
        return gradients if job.recipe.clip_norm is None else clip(gradients, job.recipe.clip_norm)

    return compute
