"""The reference engine: one member at a time, as a user would write it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .. import seeds
from .batches import batches
from .evaluation import evaluate
from .job import Finished, Job
from .losses import Loss, read_output
from .members import Members, Trainee, equip, floating_type


def train_loop(job: Job, members: Members) -> Iterator[Finished]:
    for member in range(len(job.seeds)):
        yield _train_member(job, members.build(job.seeds[member]).to(job.device), member)


def _train_member(job: Job, module: nn.Module, member: int) -> Finished:
    block, dtype = range(member, member + 1), floating_type(module)
    trainee = equip(job.recipe, module, job.seeds[member], job.device)
    loss = Loss(job, dtype, job.device)
    rows, labels = job.sets(block, dtype, job.device)
    plateau = trainee.scheduler if isinstance(trainee.scheduler, ReduceLROnPlateau) else None
    recent: list[tuple[Tensor, int]] = []
    seeds.seed_globals(seeds.derive(job.seeds[member], "forward"), job.device)

    for step, (positions,) in enumerate(batches(job, block), 1):
        backward = partial(_backward, job, trainee, loss, rows[0, positions], labels[0, positions])
        if isinstance(trainee.optimizer, torch.optim.LBFGS):
            value = trainee.optimizer.step(backward)
        else:
            value = backward()
            trainee.optimizer.step()
        if plateau is not None:
            recent.append((value * len(positions), len(positions)))
        if trainee.scheduler is not None and job.schedules_after(step):
            if plateau is None:
                trainee.scheduler.step()
            else:  # it watches the mean training loss since its last step
                plateau.step(float(sum(total for total, _ in recent)) / sum(count for _, count in recent))
                recent.clear()
        job.advance(1 / (job.steps * len(job.seeds)))

    module.zero_grad()
    module.eval()
    outputs, error = evaluate(job, lambda x: read_output(job, module(x[0]), x.shape[1])[None], rows, labels)
    return Finished(outputs, error, [module.cpu()] if job.keep_modules else [])


def _backward(job: Job, trainee: Trainee, loss: Loss, rows: Tensor, labels: Tensor) -> Tensor:
    trainee.optimizer.zero_grad()
    value = loss.of_member(read_output(job, trainee.module(job.pool.take(rows)), len(rows)), labels)
    value.backward()
    if job.recipe.clip_norm is not None:
        nn.utils.clip_grad_norm_(trainee.parameters(), job.recipe.clip_norm)
    return value.detach()
