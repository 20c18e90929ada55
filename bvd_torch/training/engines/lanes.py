"""The runner of the stacked and the streams engines.

A lane is a group of members that take one step together, which on CUDA is replayed from a graph on a stream of its
own. The stacked engine puts a whole block in one lane, and the streams engine each member in its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...data.features import Inputs, map_inputs
from ..augment import MixedLabels
from ..batches import Batches
from ..device_dataset import DeviceDataset, wait
from ..factory import MemberState, evaluation_mode, tensors_of
from ..job import Block, Job
from ..losses import Loss
from ..train_state import TrainState
from . import cuda_graphs
from .cuda_graphs import GraphedStep, on_side_streams
from .guards import MutationGuard
from .protocol import averages_of
from .updates import Gradients, JointUpdate, SeparateUpdate


class Ensemble(Protocol):
    """A way to run a lane's members on inputs ``(members, batch, ...)``. It follows the mode of ``template``."""

    template: nn.Module

    def outputs(self, x: Inputs) -> Tensor:
        """Return the outputs ``(members, batch, ..., outputs)``."""

    def losses_and_gradients(
        self, x: Inputs, labels: Tensor | MixedLabels, loss: Loss, parameters: Sequence[Tensor]
    ) -> tuple[Tensor, Gradients]:
        """Return each member's loss, and the gradients of ``parameters``, without waiting for the device."""


class Lane:
    """Members that take each step together. Make it on its ``stream``, which is None on a CPU.

    ``tensors`` are the parameters and buffers that ``ensemble`` computes with, and ``joint`` says that one optimizer
    updates them all. Each step runs within ``around_step()``.
    """

    def __init__(
        self,
        block: Block,
        stream: torch.cuda.Stream | None,
        members: Sequence[MemberState],
        tensors: dict[str, Tensor],
        ensemble: Ensemble,
        *,
        joint: bool,
        around_step: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._job = job = block.job
        self._around_step = around_step
        self.stream = stream
        self.members = members
        self.tensors = tensors
        self.ensemble = ensemble
        self.watched = members[:1] if joint else members  # under a joint update, no code sees any module but the first
        self.update = JointUpdate(job, tensors, members) if joint else SeparateUpdate(job, tensors, members)
        self.batches = Batches(block)
        self.loss = job.make_loss()
        self.averages = averages_of(job.config.ema, tensors.copy)
        self.graphed = GraphedStep(self.update, list(tensors.values()), eager=stream is None or job.trial)
        self.last_losses = torch.zeros(len(block), dtype=job.pool.dtype, device=job.device)
        self.last_gradients: Gradients = ()  # in a trial

    def step(self, guard: MutationGuard) -> Tensor:
        """Take one step on the lane's stream, which stays the current one, and return each member's loss."""
        if self.stream is not None:
            torch.cuda.set_stream(self.stream)
        with guard.allowing_draws() if self.batches.functions else nullcontext():
            indices = self.batches.next_indices()
        with self._around_step():
            self.update.zero_grad()
            self.graphed(self._gradients, indices)
            for average in self.averages:
                average.update()
            if self._job.timeline.schedules_after(self.batches.step):
                self.update.schedule(self._job.timeline.scheduler_steps(self.batches.step + 1))
        return self.last_losses.clone()

    def _gradients(self, *indices: Tensor) -> Gradients:
        x, labels = self.batches.load(*indices)
        losses, gradients = self.ensemble.losses_and_gradients(x, labels, self.loss, self.update.parameters)
        self.last_losses.copy_(losses)
        if self._job.trial:
            self.last_gradients = [None if gradient is None else gradient.clone() for gradient in gradients]
        return gradients

    def predict(self, dataset: DeviceDataset, rows: Tensor) -> Tensor:
        x = dataset.take(rows)
        if rows.ndim == 1:
            x = map_inputs(lambda tensor: tensor.expand(len(self.members), *tensor.shape), x)
        with evaluation_mode(self.ensemble.template):
            return self.ensemble.outputs(x)


class LaneRunner:
    """Runs lanes of equal size side by side. ``generators`` are those that they draw from, besides the global ones.

    Without ``user_code`` in a step, a draw from the host's generators is another thread's, and is allowed.
    """

    def __init__(
        self, job: Job, lanes: Sequence[Lane], *, generators: Sequence[torch.Generator] = (), user_code: bool = True
    ) -> None:
        self._job = job
        self._lanes = lanes
        self._user_code = user_code
        self._modules = [member.module for lane in lanes for member in lane.members]
        self._width = len(lanes[0].members)
        self._stopped: set[int] = set()
        self._running = list(lanes)
        tensors = {f"{at}.{name}": tensor for at, lane in enumerate(lanes) for name, tensor in lane.tensors.items()}
        holders = [holder for lane in lanes for holder in lane.update.holders]
        self._state = TrainState(job=job, tensors=tensors.copy, holders=holders, generators=generators)
        # On a GPU each call hands over between streams, which costs about as much as a small step.
        self.steps_per_call = cuda_graphs.STEPS_PER_CALL if job.device.type == "cuda" else 1
        self.eval_batch_size = job.config.eval_batch_size
        self.averages = [average for lane in lanes for average in lane.averages]
        self._start_guard(0)

    def _start_guard(self, step: int) -> None:
        self._step = step
        watched = [member for lane in self._lanes for member in lane.watched]
        copies: list[tuple[str, Any]] = [("loss", lane.loss.custom) for lane in self._lanes]
        copies += [("augment", lane.batches.functions) for lane in self._lanes]
        self._guard = MutationGuard(self._job, watched, copies, user_code=self._user_code)
        # The early checks come before a graph would freeze a change, and save training that would be thrown away.
        self._checked_steps = (step + 1, self._job.timeline.steps_per_epoch + 1, self._job.timeline.steps)

    def run(self, n_steps: int) -> Tensor:
        """Take the next steps. A lane whose members have all stopped has losses of NaN."""
        losses: dict[Lane, list[Tensor]] = {lane: [] for lane in self._running}
        with on_side_streams(*(lane.stream for lane in self._running)):
            for _ in range(n_steps):
                for lane in self._running:
                    losses[lane].append(lane.step(self._guard))
                self._step += 1
                if self._step in self._checked_steps:
                    wait(self._job.device)
                    self._guard.check()
        return _joined(
            [
                torch.stack(losses[lane], 1)
                if lane in losses
                else lane.last_losses.new_full((self._width, n_steps), torch.nan)
                for lane in self._lanes
            ]
        )

    def last_gradients(self) -> dict[str, Tensor | None]:
        (lane,) = self._lanes
        names = {id(tensor): name for name, tensor in lane.tensors.items()}
        return {names[id(p)]: g for p, g in zip(lane.update.parameters, lane.last_gradients, strict=True)}

    def predict(self, dataset: DeviceDataset, rows: Tensor) -> Tensor:
        parts = [rows] * len(self._lanes) if rows.ndim == 1 else rows.split(self._width)
        with on_side_streams(self._lanes[0].stream):  # where the memory that its steps have freed is cached
            return _joined([lane.predict(dataset, own) for lane, own in zip(self._lanes, parts, strict=True)])

    def weights(self) -> list[dict[str, Tensor]]:
        return [tensors_of(module) for module in self._modules]

    def stop(self, member: int) -> None:
        self._stopped.add(member)
        running = {other // self._width for other in range(len(self._modules)) if other not in self._stopped}
        self._running = [self._lanes[at] for at in sorted(running)]
        if not running:  # the last step, which is checked, will not come
            self._guard.check()

    def state_dict(self) -> dict[str, Any]:
        self._guard.check()
        return {"step": self._step, "train_state": self._state.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.load_state_dict(state["train_state"])
        for lane in self._lanes:
            lane.batches.seek(state["step"])
        self._start_guard(state["step"])

    def modules(self) -> list[nn.Module]:
        for weights in self.weights():
            for tensor in weights.values():
                tensor.data = tensor.data.to("cpu", copy=True)  # so that it is no view of a stacked tensor
                tensor.grad = None
        return [module.cpu().eval() for module in self._modules]

    def close(self) -> None:
        wait(self._job.device)
        for lane in self._lanes:
            lane.graphed.close()


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Join the lanes' results along the members, without a copy if there is one lane."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
