"""The streams engine: each member's own step in a CUDA graph, several members side by side.

A small net leaves most of a GPU idle. Stacking fills it, but turns convolutions into grouped ones and cannot
take recurrent layers; streams fill it with the module's usual kernels.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._utils import seeds
from ..batches import Batches, BatchIndices
from ..checkpointer import Checkpointer
from ..checks.python_state import MutationGuard, check_no_hooks
from ..evaluation import Recorder, alone
from ..factory import ModelFactory, configure_optimizers, place, tensors_of
from ..job import Finished, Gathered, Gradients, Job
from ..losses import Loss
from ..train_state import TrainState
from . import cuda_graphs
from .optimizers import make_update

# torch hands out streams from a pool of 32, and two members on one stream would take turns.
MOST_MEMBERS = 24


def train_block(job: Job, members: ModelFactory, block: range, checkpointer: Checkpointer) -> Finished:
    lanes = [_Lane(job, members, member) for member in block]
    train_state = TrainState(
        tensors=lambda: {f"{at}.{n}": t for at, lane in enumerate(lanes) for n, t in tensors_of(lane.module).items()},
        holders=[holder for lane in lanes for holder in lane.holders()],
        generators=[lane.generator for lane in lanes],
        check=lambda: guard.check(),
    )
    cuda_graphs.wait(job.device)  # the lanes' own streams may still be moving their weights
    done = checkpointer.resume(job, block, train_state)
    guard, tickets = MutationGuard(job, [lane.module for lane in lanes]), [lane.batches.tickets(done) for lane in lanes]
    try:
        for step in range(done + 1, job.steps + 1):
            for lane, own in zip(lanes, tickets, strict=True):
                lane.take(step, own)
            if step in (done + 1, job.steps):  # before a capture would freeze it, and for what came later
                guard.check()
            job.stepped(block)
            checkpointer.after(step, block, train_state)
    finally:
        for lane in lanes:
            lane.stream.finish()
    gathered = Gathered(len(block))
    for lane in lanes:
        gathered.add(lane.finished())
    return gathered.finished()


class _Lane:
    """One member, with a stream and a generator of its own."""

    def __init__(self, job: Job, members: ModelFactory, member: int) -> None:
        self._job, seed = job, job.seeds[member]
        self.stream = cuda_graphs.SideStream(job.device)
        self.generator = torch.Generator(job.device).manual_seed(seeds.derive(job.private_seeds[member], "forward"))
        with self.stream.use():
            self.module = place(job, members.build(seed))
            check_no_hooks(self.module)
            tensors = tensors_of(self.module)
            self._update = make_update(
                job, tensors, [configure_optimizers(job.config, self.module, seed, job.device)], stacked=False
            )
            self.batches = Batches(job, range(member, member + 1))
            self._loss = Loss(job, job.pool.dtype, job.device)
        self._forward = alone(job, self.module)
        self._recorder = Recorder(job, self.module, self._forward, self.batches)
        self._step = cuda_graphs.GraphedStep(self._gradients, self._update, list(tensors.values()))

    def _gradients(self, *indices: Tensor) -> Gradients:
        x, labels = self.batches.open(*indices)
        value = self._loss.of_member(self._forward(x)[0], labels[0])
        gradients = torch.autograd.grad(value, self._update.parameters, allow_unused=True)
        if (limit := self._job.config.clip_norm) is None:
            return gradients
        norm = torch.nn.utils.get_total_norm([g for g in gradients if g is not None])
        scale = (limit / (norm + 1e-6)).clamp(max=1.0)
        return [None if g is None else g * scale for g in gradients]

    def holders(self) -> list[Any]:
        return [*self._update.holders(), self._recorder.kept]

    def take(self, step: int, tickets: Iterator[BatchIndices]) -> None:
        with self.stream.use():
            indices = next(tickets)
            with _drawing_from(self.generator):
                self._step(*indices)
                if self._job.schedules_after(step):
                    self._update.schedule()
                self._recorder.after(step)

    def finished(self) -> Finished:
        return self._recorder.finished([self.module.cpu().eval()] if self._job.keep_modules else [])


@contextmanager
def _drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Graphs that run at once must not share a generator's state, or members could draw the same dropout."""
    if generator.device.type != "cuda":
        yield
        return
    default = torch.cuda.default_generators[generator.device.index]
    own = default.graphsafe_get_state()
    default.graphsafe_set_state(generator)
    try:
        yield
    finally:
        default.graphsafe_set_state(own)
