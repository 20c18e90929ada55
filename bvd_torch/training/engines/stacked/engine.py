"""The stacked engine: one batched step for a whole block of members."""

from __future__ import annotations

from torch import Tensor

from ...._utils import seeds
from ...batches import Batches
from ...checkpointer import Journal
from ...checks.python_state import Watch, check_alike
from ...evaluation import Recorder
from ...factory import Members, equip
from ...job import Finished, Gradients, Job
from ...losses import Loss
from ...train_state import Moving
from .. import cuda_graphs
from ..optimizers import clip, make_update
from .dense import DenseStack, is_dense
from .tensors import Stack
from .vmap import MappedStack


def train_block(job: Job, members: Members, block: range, journal: Journal) -> Finished:
    stream = cuda_graphs.SideStream(job.device)
    try:
        with stream.use():
            return _train(job, members, block, journal)
    finally:
        stream.finish()


def _train(job: Job, members: Members, block: range, journal: Journal) -> Finished:
    own_seeds = job.seeds[block.start : block.stop]
    modules = [members.build(seed) for seed in own_seeds]
    check_alike(modules)
    stack = Stack(modules, job.device)
    stack.attach()
    net = DenseStack(job, stack) if is_dense(stack.template, job.pool) else MappedStack(job, stack)
    trainees = [equip(job.recipe, module, seed, job.device) for module, seed in zip(modules, own_seeds, strict=True)]
    update = make_update(job, stack.tensors, trainees, stacked=True)
    batches, loss = Batches(job, block), Loss(job, job.pool.dtype, job.device)
    recorder = Recorder(job, stack.template, net.outputs, batches)

    def gradients(*ticket: Tensor) -> Gradients:
        """Nothing in here waits for the host."""
        found = net.gradients(*batches.open(*ticket), loss, update.parameters)
        return found if job.recipe.clip_norm is None else clip(found, job.recipe.clip_norm)

    replay = cuda_graphs.GraphedStep(gradients, update, stack.changing()) if cuda_graphs.available(job.device) else None
    seeds.seed_globals(seeds.derive(job.private_seeds[block.start], "forward"), job.device)
    moving = Moving(
        tensors=lambda: dict(zip(stack.tensors, stack.changing(), strict=True)),
        holders=[*update.holders(), recorder.kept],
        check=lambda: watch.check(),
    )
    done = journal.resume(job, block, moving)
    watch = Watch(job, [stack.template], dense=isinstance(net, DenseStack))
    for step, ticket in enumerate(batches.tickets(done), done + 1):
        if replay is None:
            update.apply(gradients(*ticket))
        else:
            replay(*ticket)
        if job.schedules_after(step):
            update.schedule()
        recorder.after(step)
        job.stepped(block)
        journal.after(step, block, moving)
    watch.check()  # the trial saw only the first steps
    return recorder.finished(stack.release() if job.keep_modules else [])
