"""The streams engine: each member's own step in a CUDA graph, several members side by side.

A small net leaves most of a GPU idle. Stacking fills it, but turns convolutions into grouped ones and cannot
take recurrent layers; streams fill it with the module's usual kernels.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..._utils.refusal import UnsupportedByEngine
from ...data.features import map_inputs
from .. import job as blocks
from ..batches import Batches
from ..device_dataset import DeviceDataset
from ..errors import refused_by_torch
from ..factory import evaluation_mode, tensors_of
from ..job import Block, Job
from ..train_state import TrainState
from . import cuda_graphs
from .guards import MutationGuard, check_plain
from .protocol import Gradients, Prepared, averages_of
from .updates import is_joint, make_update

# torch hands out streams from a pool of 32, and two members on one stream would take turns.
MOST_MEMBERS = 24


class StreamsEngine:
    name = "streams"

    def prepare(self, job: Job) -> Prepared:
        if not cuda_graphs.available(job.device):
            raise UnsupportedByEngine(f"it needs CUDA, but the device is {job.device}")
        return Prepared(self.name, blocks.block_size(job, MOST_MEMBERS), self.start)

    def start(self, block: Block) -> StreamsRunner:
        return StreamsRunner(block)


class StreamsRunner:
    def __init__(self, block: Block) -> None:
        self._job = job = block.job
        self._lanes = lanes = [_Lane(job, number) for number in block.members]
        self._running = dict(enumerate(lanes))
        self._step = 0
        self.steps_per_call = cuda_graphs.STEPS_PER_CALL  # the lanes wait for each other only between calls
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
        self.averages = [average for lane in lanes for average in lane.averages]
        self.eval_batch_size = job.config.eval_batch_size
        self._watch()

    def _watch(self) -> None:
        copies = [copy for lane in self._lanes for copy in lane.copies]
        self._guard = MutationGuard(self._job, [lane.member for lane in self._lanes], copies)
        self._first_step = self._step + 1

    def run(self, n_steps: int) -> Tensor:
        """Take the next steps. A member that has stopped has a loss of NaN."""
        job = self._job
        found: dict[int, list[Tensor]] = {position: [] for position in self._running}
        with self._side_by_side():
            for _ in range(n_steps):
                for position, lane in self._running.items():
                    found[position].append(lane.step(self._guard))
                self._step += 1
                # Before a capture would freeze a change, and for what came later.
                if self._step in (self._first_step, job.timeline.steps):
                    cuda_graphs.wait(job.device)
                    self._guard.check()
        losses = torch.full((len(self._lanes), n_steps), torch.nan, dtype=job.pool.dtype, device=job.device)
        for position, own in found.items():
            torch.stack(own, out=losses[position])
        return losses

    @contextmanager
    def _side_by_side(self) -> Iterator[None]:
        """Run the lanes side by side.

        The current stream is idle meanwhile, so tensors can pass to and from it without ``record_stream``.
        """
        for lane in self._running.values():
            lane.stream.follow()
        try:
            yield
        finally:
            for lane in self._running.values():
                lane.stream.lead()

    def predict(self, dataset: DeviceDataset, rows: Tensor) -> Tensor:
        rows = rows.expand(len(self._lanes), -1)
        return torch.stack([lane.predict(dataset, own) for lane, own in zip(self._lanes, rows, strict=True)])

    def weights(self) -> list[dict[str, Tensor]]:
        return [tensors_of(lane.module) for lane in self._lanes]

    def stop(self, member: int) -> None:
        self._running.pop(member, None)
        if not self._running:  # the last step, which is checked, will not come
            self._guard.check()

    def state_dict(self) -> dict[str, Any]:
        self._guard.check()
        return {"step": self._step, "train_state": self._state.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.load_state_dict(state["train_state"])
        self._step = state["step"]
        for lane in self._lanes:
            lane.batches.seek(self._step)
        self._watch()

    def modules(self) -> list[nn.Module]:
        return [lane.module.cpu().eval() for lane in self._lanes]

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()


class _Lane:
    """One member, with a stream and a generator of its own."""

    def __init__(self, job: Job, number: int) -> None:
        self._job = job
        self.stream = cuda_graphs.SideStream(job.device)
        self.generator = torch.Generator(job.device).manual_seed(job.forward_seed(number))
        with self.stream.between():
            self.member = member = job.make_member(number)
            self.module = member.module
            check_plain(self.module)
            tensors = tensors_of(self.module)
            self.update = make_update(job, tensors, [member], joint=is_joint([member]), stacked=False)
            self.batches = Batches(Block(job, range(number, number + 1)))
            self._backward = _Backward(job, self.module, self.batches, self.update.parameters)
            self.averages = averages_of(job.config.ema, tensors.copy)
        self.copies = [("loss", self._backward.loss.custom), ("augment", self.batches.functions)]
        self._graphed = cuda_graphs.GraphedStep(self._backward, self.update, list(tensors.values()))
        self._avoids_cudnn = _has_recurrent_dropout(self.module)

    def step(self, guard: MutationGuard) -> Tensor:
        with self.stream.use():
            with guard.allowing_draws() if self.batches.functions else nullcontext():
                indices = self.batches.next_indices()
            with _drawing_from(self.generator), _without_cudnn() if self._avoids_cudnn else nullcontext():
                self.update.zero_grad()
                self._graphed(*indices)
                for average in self.averages:
                    average.update()
                if self._job.timeline.schedules_after(self.batches.step):
                    self.update.schedule(self._job.timeline.scheduler_steps(self.batches.step + 1))
            return self._backward.last_loss.clone()

    def predict(self, dataset: DeviceDataset, rows: Tensor) -> Tensor:
        with evaluation_mode(self.module):
            return self._job.forward(self.module, dataset.take(rows))

    def close(self) -> None:
        self.stream.finish()
        self._graphed.close()


class _Backward:
    """A batch's gradients. It is apart from its lane, as a reference cycle would keep a finished block's memory."""

    def __init__(self, job: Job, module: nn.Module, batches: Batches, parameters: list[Tensor]) -> None:
        self._job = job
        self._module = module
        self._batches = batches
        self._parameters = parameters
        self.loss = job.make_loss()
        self.last_loss = torch.zeros((), dtype=job.pool.dtype, device=job.device)

    def __call__(self, *indices: Tensor) -> Gradients:
        x, labels = self._batches.load(*indices)
        outputs = self._job.forward(self._module, map_inputs(lambda tensor: tensor[0], x))
        loss = self.loss.of_member(outputs, labels[0])
        self.last_loss.copy_(loss.detach())
        with refused_by_torch():
            return torch.autograd.grad(loss, self._parameters, allow_unused=True)


def _has_recurrent_dropout(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.RNNBase) and layer.dropout and layer.num_layers > 1 for layer in module.modules())


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Turn cuDNN off, as graphs would race for its one state of recurrent dropout, and reseeding frees that.

    torch's own recurrent kernels draw from the lane's generator. ``cudnn.flags`` would reset the TF32 switches.
    """
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


@contextmanager
def _drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Draw from this generator, as graphs that share a generator's state could draw the same dropout."""
    default = torch.cuda.default_generators[generator.device.index]
    own = default.graphsafe_get_state()
    default.graphsafe_set_state(generator)
    try:
        yield
    finally:
        default.graphsafe_set_state(own)
