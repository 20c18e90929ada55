"""The streams engine: each member's own step in a CUDA graph, several members side by side.

A small net leaves most of a GPU idle. Stacking fills it, but turns convolutions into grouped ones and cannot
take recurrent layers; streams fill it with the module's usual kernels.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .. import seeds
from . import graphs
from .batches import Batches
from .evaluation import Recorder, alone
from .holdings import Watch, check_no_hooks
from .job import Finished, Gradients, Job, join
from .losses import Loss
from .members import Members, equip, place, tensors_of
from .updates import make_update

# torch hands out streams from a pool of 32, and two members on one stream would take turns.
MOST_MEMBERS = 24


def train_block(job: Job, members: Members, block: range) -> Finished:
    lanes = [_Lane(job, members, member) for member in block]
    watch = Watch(job, [lane.module for lane in lanes])
    try:
        for step in range(1, job.steps + 1):
            for lane in lanes:
                lane.take(step)
            if step in (1, job.steps):  # before a capture would freeze it, and for what came later
                watch.check()
            job.stepped(block)
    finally:
        for lane in lanes:
            lane.stream.finish()
    return join([lane.finished() for lane in lanes], len(block))


class _Lane:
    """One member, with a stream and a generator of its own."""

    def __init__(self, job: Job, members: Members, member: int) -> None:
        self._job, seed = job, job.seeds[member]
        self.stream = graphs.SideStream(job.device)
        self._generator = torch.Generator(job.device).manual_seed(seeds.derive(job.private_seeds[member], "forward"))
        with self.stream.use():
            self.module = place(job, members.build(seed))
            check_no_hooks(self.module)
            tensors = tensors_of(self.module)
            self._update = make_update(job, tensors, [equip(job.recipe, self.module, seed, job.device)], stacked=False)
            self._batches = Batches(job, range(member, member + 1))
            self._loss = Loss(job, job.pool.dtype, job.device)
        self._tickets, self._forward = iter(self._batches), alone(job, self.module)
        self._recorder = Recorder(job, self.module, self._forward, self._batches)
        self._step = graphs.GraphedStep(self._gradients, self._update, list(tensors.values()))

    def _gradients(self, *ticket: Tensor) -> Gradients:
        x, labels = self._batches.open(*ticket)
        value = self._loss.of_member(self._forward(x)[0], labels[0])
        gradients = torch.autograd.grad(value, self._update.parameters, allow_unused=True)
        if (limit := self._job.recipe.clip_norm) is None:
            return gradients
        norm = torch.nn.utils.get_total_norm([g for g in gradients if g is not None])
        scale = (limit / (norm + 1e-6)).clamp(max=1.0)
        return [None if g is None else g * scale for g in gradients]

    def take(self, step: int) -> None:
        with self.stream.use():
            ticket = next(self._tickets)
            with _drawing_from(self._generator):
                self._step(*ticket)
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
