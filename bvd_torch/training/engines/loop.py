"""The reference engine: one member at a time, as a user would write it."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..._utils import seeds
from ..batches import Batches, BatchIndices
from ..checkpointer import Checkpointer
from ..evaluation import Recorder, alone
from ..factory import MemberState, ModelFactory, configure_optimizers, place, tensors_of
from ..job import Finished, Job
from ..losses import Loss
from ..train_state import TrainState


def train_block(job: Job, members: ModelFactory, block: range, checkpointer: Checkpointer) -> Finished:
    (seed,) = job.seeds[block.start : block.stop]
    module = place(job, members.build(seed))
    trainee, batches = configure_optimizers(job.config, module, seed, job.device), Batches(job, block)
    loss, recorder = Loss(job, job.pool.dtype, job.device), Recorder(job, module, alone(job, module), batches)
    watched: dict[str, list[tuple[Tensor, int]]] = {"losses": []}
    seeds.seed_everything(seeds.derive(job.private_seeds[block.start], "forward"), job.device)
    holders = module, trainee.optimizer, trainee.scheduler, loss.custom if isinstance(loss.custom, nn.Module) else None
    train_state = TrainState(tensors=partial(tensors_of, module), holders=(*holders, recorder.kept, watched))
    done = checkpointer.resume(job, block, train_state)
    recent = watched["losses"]

    for step, indices in enumerate(batches.tickets(done), done + 1):
        backward = partial(_backward, job, trainee, loss, batches, indices)
        if isinstance(trainee.optimizer, torch.optim.LBFGS):
            value = trainee.optimizer.step(backward)
        else:
            value = backward()
            trainee.optimizer.step()
        if isinstance(trainee.scheduler, ReduceLROnPlateau):  # it watches the mean training loss since its last step
            recent.append((value * indices[0].shape[1], indices[0].shape[1]))
            if job.schedules_after(step):
                trainee.scheduler.step(float(sum(total for total, _ in recent)) / sum(rows for _, rows in recent))
                recent.clear()
        elif trainee.scheduler is not None and job.schedules_after(step):
            trainee.scheduler.step()
        recorder.after(step)
        job.stepped(block)
        checkpointer.after(step, block, train_state)

    module.zero_grad()
    return recorder.finished([module.cpu().eval()] if job.keep_modules else [])


def _backward(job: Job, trainee: MemberState, loss: Loss, batches: Batches, indices: BatchIndices) -> Tensor:
    trainee.optimizer.zero_grad()
    x, labels = batches.open(*indices)
    value = loss.of_member(alone(job, trainee.module)(x)[0], labels[0])
    value.backward()
    if job.config.clip_norm is not None:
        nn.utils.clip_grad_norm_(trainee.parameters(), job.config.clip_norm)
    return value.detach()
