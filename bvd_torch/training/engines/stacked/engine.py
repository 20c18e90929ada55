"""The stacked engine: one batched step for a whole block of members."""

from __future__ import annotations

from torch import Tensor

from ...._utils import seeds
from ...batches import Batches
from ...checkpointer import Checkpointer
from ...checks.python_state import MutationGuard, check_alike
from ...evaluation import Recorder
from ...factory import ModelFactory, configure_optimizers
from ...job import Finished, Gradients, Job
from ...losses import Loss
from ...train_state import TrainState
from .. import cuda_graphs
from ..optimizers import clip, make_update
from .dense import DenseEnsemble, is_dense
from .tensors import StackedTensors
from .vmap import VmapEnsemble


def train_block(job: Job, members: ModelFactory, block: range, checkpointer: Checkpointer) -> Finished:
    stream = cuda_graphs.SideStream(job.device)
    try:
        with stream.use():
            return _train(job, members, block, checkpointer)
    finally:
        stream.finish()


def _train(job: Job, members: ModelFactory, block: range, checkpointer: Checkpointer) -> Finished:
    own_seeds = job.seeds[block.start : block.stop]
    modules = [members.build(seed) for seed in own_seeds]
    check_alike(modules)
    stack = StackedTensors(modules, job.device)
    stack.attach()
    net = DenseEnsemble(job, stack) if is_dense(stack.template, job.pool) else VmapEnsemble(job, stack)
    trainees = [
        configure_optimizers(job.config, module, seed, job.device)
        for module, seed in zip(modules, own_seeds, strict=True)
    ]
    update = make_update(job, stack.tensors, trainees, stacked=True)
    batches, loss = Batches(job, block), Loss(job, job.pool.dtype, job.device)
    recorder = Recorder(job, stack.template, net.outputs, batches)

    def gradients(*indices: Tensor) -> Gradients:
        """Nothing in here waits for the host."""
        found = net.gradients(*batches.open(*indices), loss, update.parameters)
        return found if job.config.clip_norm is None else clip(found, job.config.clip_norm)

    replay = cuda_graphs.GraphedStep(gradients, update, stack.changing()) if cuda_graphs.available(job.device) else None
    seeds.seed_everything(seeds.derive(job.private_seeds[block.start], "forward"), job.device)
    train_state = TrainState(
        tensors=lambda: dict(zip(stack.tensors, stack.changing(), strict=True)),
        holders=[*update.holders(), recorder.kept],
        check=lambda: guard.check(),
    )
    done = checkpointer.resume(job, block, train_state)
    guard = MutationGuard(job, [stack.template], dense=isinstance(net, DenseEnsemble))
    for step, indices in enumerate(batches.tickets(done), done + 1):
        if replay is None:
            update.apply(gradients(*indices))
        else:
            replay(*indices)
        if job.schedules_after(step):
            update.schedule()
        recorder.after(step)
        job.stepped(block)
        checkpointer.after(step, block, train_state)
    guard.check()  # the trial saw only the first steps
    return recorder.finished(stack.release() if job.keep_modules else [])
