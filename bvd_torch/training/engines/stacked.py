"""The stacked engine: one batched step for a whole block of members."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._utils import seeds
from ...data.features import map_inputs
from .. import job as blocks
from ..batches import Batches
from ..device_dataset import DeviceDataset
from ..factory import evaluation_mode, tensors_of
from ..job import Block, Job
from ..train_state import TrainState
from . import cuda_graphs
from .dense import DenseEnsemble, as_dense, is_dense
from .guards import MutationGuard, check_alike, check_modes
from .protocol import Gradients, Prepared, averages_of
from .trial import check_against_loop
from .updates import check_no_views, is_joint, make_update
from .vmap import StackedTensors, VmapEnsemble


class StackedEngine:
    name = "stacked"

    def prepare(self, job: Job) -> Prepared:
        member = job.make_member(0, stacked=True)
        check_alike([member.module])
        # A dense stack with a built-in loss and a joint update is exact by construction. Anything else must be
        # shown to be.
        if not (is_joint([member]) and is_dense(member.module, job.pool) and job.make_loss().name is not None):
            check_modes(member.module)
            check_against_loop(job, self.start)
        return Prepared(self.name, blocks.block_size(job), self.start)

    def start(self, block: Block) -> StackedRunner:
        stream = cuda_graphs.SideStream(block.job.device)
        with stream.between():
            return StackedRunner(block, stream)


class StackedRunner:
    def __init__(self, block: Block, stream: cuda_graphs.SideStream) -> None:
        self._job = job = block.job
        self._stream = stream
        # On a GPU each call hands over between two streams, which costs about as much as a small step.
        self.steps_per_call = cuda_graphs.STEPS_PER_CALL if job.device.type == "cuda" else 1
        members = [job.make_member(number, stacked=True) for number in block.members]
        modules = [member.module for member in members]
        check_alike(modules)
        joint = is_joint(members)
        if not joint:
            for member in members:
                check_no_views(member)
        self._stack = stack = StackedTensors(modules, job.device, share_frozen=joint)
        stack.attach()
        dense = None if job.forward.head.positions else as_dense(job, stack.template)
        self._template = stack.template if dense is None else dense
        self._net = VmapEnsemble(job, stack) if dense is None else DenseEnsemble(job, stack, dense)
        self._update = make_update(job, stack.tensors, members, joint=joint, stacked=True)
        self._batches = Batches(block)
        self._loss = job.make_loss()
        self._last_losses = torch.zeros(len(block), dtype=job.pool.dtype, device=job.device)
        self._last_gradients: Gradients = ()
        self._stopped: set[int] = set()
        self._graphed = None
        if cuda_graphs.available(job.device) and not job.trial:
            self._graphed = cuda_graphs.GraphedStep(self._gradients, self._update, stack.changing())
        changing = dict(zip(stack.tensors, stack.changing(), strict=True))
        self._state = TrainState(job=job, tensors=changing.copy, holders=self._update.holders())
        self.averages = averages_of(job.config.ema, changing.copy)
        self.eval_batch_size = job.config.eval_batch_size
        seeds.seed_everything(job.forward_seed(block.members.start), job.device)
        # Under a joint update no code sees any module but the first.
        watched = members[:1] if joint else members
        copies = [("loss", self._loss.custom), ("augment", self._batches.functions)]
        user_code = dense is None or not joint or self._loss.custom is not None
        self._make_guard = partial(MutationGuard, job, watched, copies, user_code=user_code)
        self._guard = self._make_guard()

    def run(self, n_steps: int) -> Tensor:
        with self._stream.between():
            return torch.stack([self._step() for _ in range(n_steps)], 1)

    def _step(self) -> Tensor:
        with self._guard.allowing_draws() if self._batches.functions else nullcontext():
            indices = self._batches.next_indices()
        self._update.zero_grad()
        if self._graphed is None:
            self._update.apply(self._gradients(*indices))
        else:
            self._graphed(*indices)
        for average in self.averages:
            average.update()
        step = self._batches.step
        timeline = self._job.timeline
        if timeline.schedules_after(step):
            self._update.schedule(timeline.scheduler_steps(step + 1))
        self._guard.after_step(step)
        return self._last_losses.clone()

    def _gradients(self, *indices: Tensor) -> Gradients:
        """Compute a batch's gradients. Nothing in here waits for the host, so a CUDA graph can hold it."""
        x, labels = self._batches.load(*indices)
        losses, gradients = self._net.losses_and_gradients(x, labels, self._loss, self._update.parameters)
        self._last_losses.copy_(losses)
        if self._job.trial:
            self._last_gradients = [None if gradient is None else gradient.clone() for gradient in gradients]
        return gradients

    def last_gradients(self) -> dict[str, Tensor | None]:
        names = {id(tensor): name for name, tensor in self._stack.tensors.items()}
        return {names[id(p)]: g for p, g in zip(self._update.parameters, self._last_gradients, strict=True)}

    def predict(self, dataset: DeviceDataset, rows: Tensor) -> Tensor:
        with self._stream.between(), evaluation_mode(self._template):
            x = dataset.take(rows)
            if rows.ndim == 1:
                x = map_inputs(lambda tensor: tensor.expand(len(self._stack.modules), *tensor.shape), x)
            return self._net.outputs(x)

    def weights(self) -> list[dict[str, Tensor]]:
        return [tensors_of(module) for module in self._stack.modules]

    def stop(self, member: int) -> None:
        """Note that a member has stopped. A batched step costs the same with it."""
        self._stopped.add(member)
        if len(self._stopped) == len(self._stack.modules):  # the last step, which is checked, will not come
            self._guard.check()

    def state_dict(self) -> dict[str, Any]:
        self._guard.check()
        return {"step": self._batches.step, "train_state": self._state.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.load_state_dict(state["train_state"])
        self._batches.seek(state["step"])
        self._guard = self._make_guard()

    def modules(self) -> list[nn.Module]:
        return self._stack.release()

    def close(self) -> None:
        self._stream.finish()
        if self._graphed is not None:
            self._graphed.close()
        self._graphed = None
