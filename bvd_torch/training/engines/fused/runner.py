"""A block of members in a kernel: its weights in and out, and each call's batches and coefficients."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...._utils.refusal import UnsupportedByEngine
from ....fused.coefficients import OptimizerSteps
from ....fused.cpu.kernel import CpuKernel
from ....fused.cpu.planning import Programs
from ....fused.kernel import Kernel, Steps, TrainingSets
from ...batches import augmentation_streams, mix_draws
from ...device_dataset import DeviceDataset
from ...factory import tensors_of
from ...job import Block
from ...train_state import NotResumable
from ..protocol import WeightAverage, averages_of
from ..updates import record_schedule
from .describe import Description, is_ready
from .order import Draws, batch_bounds

# What one call may take: operations on each thread (about a second), batch positions, and values predicted.
_OPERATIONS_PER_CALL = 1.5e11
_POSITIONS_PER_CALL = 2**24
_VALUES_PER_CALL = 2**23
_MOST_STEPS_PER_CALL = 4096
# The GPU waits for the first call's shuffling, so that call is short, and each later one is twice as long.
_FIRST_STEPS = 128
# One call runs while one waits. With more, progress and Ctrl-C would lag, and batches would pile up in memory.
_CALLS_QUEUED = 2


class FusedRunner:
    """What the runners on a CPU and on a GPU have in common. Each makes its kernel, and then calls ``_load``."""

    def __init__(self, block: Block, description: Description) -> None:
        job = block.job
        self._block = block
        self._timeline = timeline = job.timeline
        self._description = description
        # The weights are copied into the kernel, so the modules stay on the host.
        members = [job.make_member(number, move=False) for number in block.members]
        description.check_members(members)
        self._schedule = record_schedule(job, members[0])
        self._optimizer_steps = OptimizerSteps(members[0].optimizer)
        self._modules = [member.module for member in members]
        self._tensors = [tensors_of(module) for module in self._modules]

        x, rows = self._as_matrix(job.pool, block.rows)
        seeds = tuple(map(job.forward_seed, block.members))
        self._sets = TrainingSets(x, rows.contiguous(), block.labels.to(job.device), seeds)
        self._epoch_rows = min(timeline.size, timeline.steps_per_epoch * timeline.batch_size)
        shuffled = timeline.batch_size < timeline.size
        self._orders = [
            Draws.of_order(seed, timeline.size, self._epoch_rows, shuffled=shuffled) for seed in block.seeds
        ]
        self._active = [True] * len(block)
        self._step = 0
        self.averages: list[WeightAverage] = []

    def _load(self, kernel: Kernel, operations: float, outputs: int) -> None:
        """Copy the members' weights into the kernel, and size its calls by a thread's ``operations`` for one row."""
        self._kernel = kernel
        self._views = {name: view for name, view in kernel.tensors().items() if name in self._tensors[0]}
        for name, view in self._views.items():
            view.copy_(torch.stack([own[name].detach().cpu() for own in self._tensors]))
        members, batch = len(self._modules), self._timeline.batch_size
        by_time = int(_OPERATIONS_PER_CALL / (operations * (batch + 8)))
        self.steps_per_call = max(1, min(by_time, _POSITIONS_PER_CALL // (members * batch), _MOST_STEPS_PER_CALL))
        by_memory = _VALUES_PER_CALL // max(members * outputs, self._sets.x.shape[1])
        rows = max(1, min(by_memory, max(1, int(3 * _OPERATIONS_PER_CALL / operations) // 128) * 128))
        self.eval_batch_size = rows - rows % 128 or rows

    def run(self, n_steps: int) -> Tensor:
        return self._kernel.run(self._next_steps(n_steps)[0])

    def _next_steps(self, count: int) -> tuple[Steps, int, int]:
        """Describe the next steps, and give the range of their positions among those of all the epochs."""
        bounds = batch_bounds(self._epoch_rows, self._timeline.batch_size, self._step, count)
        start, stop = int(bounds[0]), int(bounds[-1])
        steps = Steps(
            first=self._step,
            bounds=bounds - start,
            positions=lambda member: self._orders[member].between(start, stop),
            coefficients=torch.tensor([self._next_step() for _ in range(count)], dtype=torch.float64, device="cpu"),
            active=tuple(self._active),
        )
        return steps, start, stop

    def _next_step(self) -> Any:
        self._step += 1
        return self._optimizer_steps.next(self._schedule[self._timeline.scheduler_steps(self._step)])

    def predict(self, dataset: DeviceDataset, rows: Tensor) -> Tensor:
        x, rows = self._as_matrix(dataset, rows)
        return self._kernel.predict(x, rows.expand(len(self._modules), -1))

    def _as_matrix(self, dataset: DeviceDataset, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Give a matrix on the device that holds these rows, and their numbers in it."""
        x: Any = dataset.x
        if not is_ready(dataset, self._description.recipe):
            if self._description.recipe.pixels is not None:
                raise UnsupportedByEngine("the pool is uint8, so the fused engine needs the points in uint8 too")
            needed, rows = rows.unique(return_inverse=True)
            x = dataset.take(needed)
            if dataset.has_ids and x.abs().max() > 1 / torch.finfo(dataset.dtype).eps:
                raise UnsupportedByEngine(f"the inputs have whole numbers that {dataset.dtype} cannot hold exactly")
            x = x.to(dataset.dtype)
        return x.reshape(len(x), -1), rows.to(dataset.device)

    def weights(self) -> list[dict[str, Tensor]]:
        return [own | {name: view[at] for name, view in self._views.items()} for at, own in enumerate(self._tensors)]

    def last_gradients(self) -> dict[str, Tensor | None]:
        """Return no gradients: a kernel keeps none, so a trial compares its updates alone."""
        return {}

    def stop(self, member: int) -> None:
        self._active[member] = False

    def state_dict(self) -> dict[str, Any]:
        """Return the kernel's tensors and the step, from which the batch order, the schedule and all draws follow."""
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
        for member, own in enumerate(self._tensors):
            for name, view in self._views.items():
                own[name].detach().copy_(view[member])
        return [module.cpu().eval() for module in self._modules]

    def close(self) -> None:
        """Do nothing: the kernel's memory is only tensors, which torch frees in the order of the device's work."""


class CpuRunner(FusedRunner):
    def __init__(self, block: Block, description: Description, programs: Programs) -> None:
        super().__init__(block, description)
        job, constants = block.job, description.weights.constants
        assert description.graphs is not None
        self._counters = [own[name] for own in self._tensors for name in description.graphs.counters]
        shapes = {name: tensor.shape for name, tensor in (self._tensors[0] | constants).items()}
        kernel = CpuKernel(programs, shapes, self._sets)
        tensors = kernel.tensors()
        for name in constants.keys() & tensors.keys():
            tensors[name].copy_(constants[name])
        in_turn = -(-len(block) // torch.get_num_threads())
        self._load(kernel, in_turn * programs.operations, int(np.prod(programs.output_shape)))

        self.averages = averages_of(job.config.ema, lambda: {"weights": kernel.changing})
        sizes = job.timeline.size, self._epoch_rows
        streams = augmentation_streams(job)
        self._draws = [[Draws.of_integers(seed, *stream, *sizes) for stream in streams] for seed in block.seeds]
        self._mixes: Iterator[np.ndarray] = (step for run in mix_draws(block) for step in run.swapaxes(0, 1))

    def run(self, n_steps: int) -> Tensor:
        steps, start, stop = self._next_steps(n_steps)

        def draws(member: int) -> Tensor:
            return torch.stack([stream.between(start, stop) for stream in self._draws[member]], 1)

        if self._description.recipe.mix:
            steps = replace(steps, mixes=torch.from_numpy(np.stack(list(islice(self._mixes, n_steps)), 1)))
        for average in self.averages:
            if not average.values:
                raise UnsupportedByEngine("the fused engine cannot apply ema to weights or buffers that are infinite")
            steps = replace(steps, averages=average.values["weights"])
            average.updates += n_steps
        for counter in self._counters:
            counter += n_steps
        return self._kernel.run(replace(steps, draws=draws))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for counter in self._counters:
            counter += self._step
        if self._description.recipe.mix:
            self._mixes = islice(self._mixes, self._step, None)


class GpuRunner(FusedRunner):
    """Keeps a GPU busy: the host prepares a call's batches while the kernel takes the steps of the call before."""

    def __init__(self, block: Block, description: Description) -> None:
        from ....fused.triton.kernel import TritonKernel

        super().__init__(block, description)
        spec, labels = description.spec, self._sets.labels
        assert spec is not None
        outputs = spec.chain.layers[-1].outputs
        if spec.loss != "cross_entropy":
            labels = labels if labels.is_floating_point() else F.one_hot(labels, outputs)
            labels = labels.to(spec.recipe.dtype).reshape(*block.rows.shape, -1)
        kernel = TritonKernel(spec, replace(self._sets, labels=labels.contiguous()))
        # The smallest layer costs as much as one of 16 by 16.
        operations = 6 * sum(max(16, layer.inputs) * max(16, layer.outputs) for layer in spec.chain.layers)
        self._load(kernel, operations, outputs)
        self._most_steps = self.steps_per_call
        self.steps_per_call = min(_FIRST_STEPS, self._most_steps)
        self._queued: deque[torch.cuda.Event] = deque()

    def run(self, n_steps: int) -> Tensor:
        if len(self._queued) == _CALLS_QUEUED:
            self._queued.popleft().synchronize()
        losses = super().run(n_steps)
        self._queued.append(torch.cuda.Event())
        self._queued[-1].record()
        self.steps_per_call = min(2 * self.steps_per_call, self._most_steps)
        return losses
