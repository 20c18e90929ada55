"""The streams engine: each member's own step in a CUDA graph, several members side by side.

A small net leaves most of a GPU idle. Stacking fills it, but turns convolutions into grouped ones and cannot
take recurrent layers; streams fill it with the module's usual kernels.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...data.features import map_inputs
from .. import blocks
from ..batches import Batches
from ..checks.python_state import MutationGuard, check_no_hooks
from ..device_dataset import DeviceDataset
from ..evaluation import evaluation_mode
from ..factory import tensors_of
from ..job import Block, Job
from ..train_state import TrainState
from . import cuda_graphs
from .optimizers import clip_gradients, make_update
from .protocol import Gradients

# torch hands out streams from a pool of 32, and two members on one stream would take turns.
MOST_MEMBERS = 24


class StreamsEngine:
    name = "streams"

    def supports(self, job: Job) -> str | None:
        return None if cuda_graphs.available(job.device) else f"it needs CUDA, but the device is {job.device}"

    def block_size(self, job: Job) -> int:
        return blocks.block_size(job, MOST_MEMBERS)

    def start(self, block: Block) -> StreamsRunner:
        return StreamsRunner(block)


class StreamsRunner:
    steps_per_call = 1

    def __init__(self, block: Block) -> None:
        self._job = job = block.job
        self._lanes = lanes = [_Lane(job, number) for number in block.members]
        self._state = TrainState(
            job=job,
            tensors=lambda: {
                f"{position}.{name}": tensor
                for position, lane in enumerate(lanes)
                for name, tensor in tensors_of(lane.module).items()
            },
            holders=[holder for lane in lanes for holder in lane.update.holders()],
            generators=[lane.generator for lane in lanes],
        )
        self.eval_batch_size = job.config.eval_batch_size
        cuda_graphs.wait(job.device)  # the lanes' own streams may still be moving their weights
        self._watch()

    def _watch(self) -> None:
        self._guard = MutationGuard(self._job, [lane.module for lane in self._lanes])
        self._first_step = self._lanes[0].batches.step + 1

    def run(self, n_steps: int) -> Tensor:
        losses = torch.empty(len(self._lanes), n_steps, dtype=self._job.pool.dtype, device=self._job.device)
        for lane in self._lanes:
            lane.stream.follow()
        for step in range(n_steps):
            for position, lane in enumerate(self._lanes):
                lane.step(out=losses[position, step])
            # Before a capture would freeze a change, and for what came later.
            if self._lanes[0].batches.step in (self._first_step, self._job.timeline.steps):
                self._guard.check()
        for lane in self._lanes:
            lane.stream.lead()
        return losses

    def predict(self, dataset: DeviceDataset, rows: Tensor) -> Tensor:
        rows = rows.expand(len(self._lanes), -1)
        return torch.stack([lane.predict(dataset, own) for lane, own in zip(self._lanes, rows, strict=True)])

    def weights(self) -> list[dict[str, Tensor]]:
        return [tensors_of(lane.module) for lane in self._lanes]

    def stop(self, member: int) -> None:
        """Its lane goes on."""

    def state_dict(self) -> dict[str, Any]:
        self._guard.check()
        return {"step": self._lanes[0].batches.step, "train_state": self._state.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.load_state_dict(state["train_state"])
        for lane in self._lanes:
            lane.batches.seek(state["step"])
        self._watch()

    def modules(self) -> list[nn.Module]:
        return [lane.module.cpu().eval() for lane in self._lanes]

    def close(self) -> None:
        for lane in self._lanes:
            lane.stream.finish()


class _Lane:
    """One member, with a stream and a generator of its own."""

    def __init__(self, job: Job, number: int) -> None:
        self._job = job
        self.stream = cuda_graphs.SideStream(job.device)
        self.generator = torch.Generator(job.device).manual_seed(job.forward_seed(number))
        with self.stream.use():
            member = job.make_member(number)
            self.module = member.module
            check_no_hooks(self.module)
            tensors = tensors_of(self.module)
            self.update = make_update(job, tensors, [member], stacked=False)
            self.batches = Batches(Block(job, range(number, number + 1)))
            self._loss = job.make_loss()
            self._last_loss = torch.zeros((), dtype=job.pool.dtype, device=job.device)
        self._graphed = cuda_graphs.GraphedStep(self._gradients, self.update, list(tensors.values()))

    def _gradients(self, *indices: Tensor) -> Gradients:
        x, labels = self.batches.load(*indices)
        outputs = self._job.forward(self.module, map_inputs(lambda tensor: tensor[0], x))
        loss = self._loss.of_member(outputs, labels[0])
        self._last_loss.copy_(loss.detach())
        gradients = torch.autograd.grad(loss, self.update.parameters, allow_unused=True)
        return clip_gradients(gradients, self._job.config.clip_norm, stacked=False)

    def step(self, out: Tensor) -> None:
        with self.stream.use():
            indices = self.batches.next_indices()
            with _drawing_from(self.generator):
                self._graphed(*indices)
                if self._job.timeline.schedules_after(self.batches.step):
                    self.update.schedule()
            out.copy_(self._last_loss)

    def predict(self, dataset: DeviceDataset, rows: Tensor) -> Tensor:
        with evaluation_mode(self.module):
            return self._job.forward(self.module, dataset.take(rows))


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
