"""A block of members in a kernel: its weights in and out, and each call's batches and coefficients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ....fused.coefficients import OptimizerSteps
from ....fused.spec import Kernel, Spec, Steps, TrainingSets
from ...checks.optimizers import record_schedule
from ...device_dataset import DeviceDataset
from ...job import Block
from ...train_state import NotResumable
from .describe import describe, is_ready
from .order import BatchOrder, batch_bounds

# What one call may take: operations on each thread (about half a second), batch positions, and values predicted.
_OPERATIONS_PER_CALL = 5e10
_POSITIONS_PER_CALL = 2**24
_VALUES_PER_CALL = 2**23
_MOST_STEPS_PER_CALL = 4096


class FusedRunner:
    def __init__(self, block: Block, make_kernel: Callable[[Spec, TrainingSets], Kernel]) -> None:
        job = block.job
        self._timeline = timeline = job.timeline
        # Weights go to a GPU in one copy for each layer. One member is moved, in case forward looks at its device.
        members = [job.make_member(number, move=number == block.members.start) for number in block.members]
        spec, chain = describe(job, members)
        self._schedule = record_schedule(job, members[0])
        self._optimizer_steps = OptimizerSteps(members[0].optimizer)

        x, rows = _as_matrix(job.pool, block.rows)
        dropout_seeds = tuple(map(job.forward_seed, block.members))
        self._kernel = make_kernel(spec, TrainingSets(x, rows.contiguous(), _labels(block, spec), dropout_seeds))
        self._modules = [member.module for member in members]
        self._parameters = [dict(module.named_parameters()) for module in self._modules]
        tensors = self._kernel.tensors()
        self._views = {name: tensors[kernel_name] for name, kernel_name in chain.kernel_names().items()}
        for name, view in self._views.items():
            view.copy_(torch.stack([own[name].detach().cpu() for own in self._parameters]))

        self._epoch_rows = min(timeline.size, timeline.steps_per_epoch * timeline.batch_size)
        shuffled = timeline.batch_size < timeline.size
        self._orders = [BatchOrder(seed, timeline.size, self._epoch_rows, shuffled=shuffled) for seed in block.seeds]
        self._active = [True] * len(block)
        self._step = 0

        in_turn = 1 if job.device.type == "cuda" else -(-len(block) // torch.get_num_threads())
        by_time = int(_OPERATIONS_PER_CALL / (in_turn * operations_per_step(spec)))
        by_memory = _POSITIONS_PER_CALL // (len(block) * spec.batch_size)
        self.steps_per_call = max(1, min(by_time, by_memory, _MOST_STEPS_PER_CALL))
        self.eval_batch_size = max(1, _VALUES_PER_CALL // max(len(block) * spec.layers[-1].outputs, x.shape[1]))

    def run(self, n_steps: int) -> Tensor:
        bounds = batch_bounds(self._epoch_rows, self._timeline.batch_size, self._step, n_steps)
        start, stop = int(bounds[0]), int(bounds[-1])
        steps = Steps(
            first=self._step,
            bounds=bounds - start,
            positions=lambda member: self._orders[member].between(start, stop),
            coefficients=torch.tensor([self._next_step() for _ in range(n_steps)], dtype=torch.float64),
            active=tuple(self._active),
        )
        return self._kernel.run(steps)

    def _next_step(self) -> Any:
        self._step += 1
        return self._optimizer_steps.next(self._schedule[self._timeline.scheduler_steps(self._step)])

    def predict(self, dataset: DeviceDataset, rows: Tensor) -> Tensor:
        x, rows = _as_matrix(dataset, rows)
        return self._kernel.predict(x, rows.expand(len(self._modules), -1))

    def weights(self) -> list[dict[str, Tensor]]:
        return [{name: view[member] for name, view in self._views.items()} for member in range(len(self._modules))]

    def stop(self, member: int) -> None:
        self._active[member] = False

    def state_dict(self) -> dict[str, Any]:
        """The batch order, the schedule and the dropout masks follow from the step."""
        tensors = {name: tensor.contiguous() for name, tensor in self._kernel.tensors().items()}
        return {"step": self._step, "active": list(self._active), "tensors": tensors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        tensors = self._kernel.tensors()
        if {name: t.shape for name, t in tensors.items()} != {name: t.shape for name, t in state["tensors"].items()}:
            raise NotResumable
        for name, tensor in tensors.items():
            tensor.copy_(state["tensors"][name])
        self._active = list(state["active"])
        while self._step < state["step"]:
            self._next_step()

    def modules(self) -> list[nn.Module]:
        for parameters, trained in zip(self._parameters, self.weights(), strict=True):
            for name, weight in trained.items():
                parameters[name].detach().copy_(weight)
        return [module.cpu().eval() for module in self._modules]

    def close(self) -> None:
        """The kernel's memory is only tensors, which torch frees in the order of the device's work."""


def operations_per_step(spec: Spec) -> int:
    """About, for one member. The smallest layer costs as much as one of 16 by 16."""
    return 6 * (spec.batch_size + 8) * sum(max(16, layer.inputs) * max(16, layer.outputs) for layer in spec.layers)


def _as_matrix(dataset: DeviceDataset, rows: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix on the device that holds these rows, and their numbers in it."""
    x = dataset.x
    if not is_ready(dataset):
        needed, rows = rows.unique(return_inverse=True)
        x = dataset.take(needed)
    assert isinstance(x, Tensor)
    return x.reshape(len(x), -1), rows.to(dataset.device)


def _labels(block: Block, spec: Spec) -> Tensor:
    labels = block.labels.to(block.job.device)
    if spec.loss == "cross_entropy":
        return labels.contiguous()
    if spec.loss == "squared" and not labels.is_floating_point():
        labels = F.one_hot(labels, spec.layers[-1].outputs)
    return labels.to(spec.dtype).reshape(*block.rows.shape, -1).contiguous()
