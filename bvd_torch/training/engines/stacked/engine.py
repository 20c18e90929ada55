"""The stacked engine: one batched step for a whole block of members."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ...._utils import seeds
from ....data.features import map_inputs
from ... import blocks
from ...batches import Batches
from ...checks.python_state import MutationGuard, check_alike
from ...checks.trial import check_stacking
from ...device_dataset import DeviceDataset
from ...evaluation import evaluation_mode
from ...factory import tensors_of
from ...job import Block, Job
from ...train_state import TrainState
from .. import cuda_graphs
from ..optimizers import clip_gradients, make_update
from ..protocol import Gradients, UnsupportedByEngine
from .dense import DenseEnsemble, is_dense
from .tensors import StackedTensors
from .vmap import VmapEnsemble


class StackedEngine:
    name = "stacked"

    def supports(self, job: Job) -> str | None:
        # A dense stack with a built-in loss is right by construction; anything else must be shown to be.
        if is_dense(job.probe_model, job.pool) and not callable(job.config.loss):
            return None
        try:
            check_stacking(job)
        except UnsupportedByEngine as reason:
            return str(reason)
        return None

    def block_size(self, job: Job) -> int:
        return blocks.block_size(job)

    def start(self, block: Block) -> StackedRunner:
        stream = cuda_graphs.SideStream(block.job.device)
        with stream.use():
            return StackedRunner(block, stream)


class StackedRunner:
    steps_per_call = 1

    def __init__(self, block: Block, stream: cuda_graphs.SideStream) -> None:
        self._job = job = block.job
        self._stream = stream
        members = [job.make_member(number, stacked=True) for number in block.members]
        modules = [member.module for member in members]
        check_alike(modules)
        self._stack = stack = StackedTensors(modules, job.device)
        stack.attach()
        self._dense = is_dense(stack.template, job.pool)
        self._net = DenseEnsemble(job, stack) if self._dense else VmapEnsemble(job, stack)
        self._update = make_update(job, stack.tensors, members, stacked=True)
        self._batches = Batches(block)
        self._loss = job.make_loss()
        self._last_losses = torch.zeros(len(block), dtype=job.pool.dtype, device=job.device)
        self._graphed = None
        if cuda_graphs.available(job.device):
            self._graphed = cuda_graphs.GraphedStep(self._gradients, self._update, stack.changing())
        self._state = TrainState(
            job=job,
            tensors=lambda: dict(zip(stack.tensors, stack.changing(), strict=True)),
            holders=self._update.holders(),
        )
        self.eval_batch_size = job.config.eval_batch_size
        seeds.seed_everything(job.forward_seed(block.members.start), job.device)
        self._guard = MutationGuard(job, [stack.template], dense=self._dense)

    def run(self, n_steps: int) -> Tensor:
        with self._stream.between():
            return torch.stack([self._step() for _ in range(n_steps)], 1)

    def _step(self) -> Tensor:
        indices = self._batches.next_indices()
        if self._graphed is None:
            self._update.apply(self._gradients(*indices))
        else:
            self._graphed(*indices)
        if self._job.timeline.schedules_after(self._batches.step):
            self._update.schedule()
        if self._batches.step == self._job.timeline.steps:
            self._guard.check()  # the trial saw only the first steps
        return self._last_losses.clone()

    def _gradients(self, *indices: Tensor) -> Gradients:
        """Nothing in here waits for the host, so a CUDA graph can hold it."""
        x, labels = self._batches.load(*indices)
        losses, gradients = self._net.losses_and_gradients(x, labels, self._loss, self._update.parameters)
        self._last_losses.copy_(losses)
        return clip_gradients(gradients, self._job.config.clip_norm, stacked=True)

    def predict(self, dataset: DeviceDataset, rows: Tensor) -> Tensor:
        with self._stream.between(), evaluation_mode(self._stack.template):
            x = dataset.take(rows)
            if rows.ndim == 1:
                x = map_inputs(lambda tensor: tensor.expand(len(self._stack.modules), *tensor.shape), x)
            return self._net.outputs(x)

    def weights(self) -> list[dict[str, Tensor]]:
        return [tensors_of(module) for module in self._stack.modules]

    def stop(self, member: int) -> None:
        """A batched step costs the same with it."""

    def state_dict(self) -> dict[str, Any]:
        self._guard.check()
        return {"step": self._batches.step, "train_state": self._state.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.load_state_dict(state["train_state"])
        self._batches.seek(state["step"])
        self._guard = MutationGuard(self._job, [self._stack.template], dense=self._dense)

    def modules(self) -> list[nn.Module]:
        return self._stack.release()

    def close(self) -> None:
        self._stream.finish()
        self._graphed = None
