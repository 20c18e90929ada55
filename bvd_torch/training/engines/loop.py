"""The reference engine: one member at a time, as a user would write it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.overrides import TorchFunctionMode

from ..._utils import seeds
from ...data.features import map_inputs
from ...identity import owner_of
from ..batches import Batches, BatchIndices
from ..device_dataset import DeviceDataset
from ..factory import evaluation_mode, tensors_of
from ..job import Block, Job
from ..train_state import TrainState
from .protocol import Prepared, averages_of
from .updates import ELEMENTWISE

# BatchNorm on a CPU is slower with the channels last if they do not fill a vector.
_FEWEST_CHANNELS = 16


def prepare(job: Job) -> Prepared:
    return Prepared("loop", 1, partial(LoopRunner, channels_last=prefers_channels_last(job)))


class LoopRunner:
    """Trains a block of one member."""

    steps_per_call = 1

    def __init__(self, block: Block, channels_last: bool = False) -> None:
        (number,) = block.members
        self._job = job = block.job
        self._member = member = job.make_member(number, channels_last=channels_last)
        self._batches = Batches(block)
        self._loss = job.make_loss()
        # Each batch's summed loss and its rows since the scheduler's last step, for ReduceLROnPlateau.
        self._recent: dict[str, list[tuple[Tensor, int]]] = {"losses": []}
        functions = self._loss.custom, *self._batches.functions
        self._state = TrainState(
            job=job,
            tensors=partial(tensors_of, member.module),
            holders=(member.module, member.optimizer, member.scheduler, self._recent, *map(owner_of, functions)),
        )
        self.averages = averages_of(job.config.ema, partial(tensors_of, member.module))
        self.eval_batch_size = job.config.eval_batch_size
        seeds.seed_everything(job.forward_seed(number), job.device)

    def run(self, n_steps: int) -> Tensor:
        return torch.stack([self._step() for _ in range(n_steps)])[None]

    def _step(self) -> Tensor:
        indices = self._batches.next_indices()
        optimizer = self._member.optimizer
        if isinstance(optimizer, torch.optim.LBFGS):
            loss: Tensor = optimizer.step(partial(self._backward, indices))
        else:
            loss = self._backward(indices)
            optimizer.step()
        for average in self.averages:
            average.update()
        self._schedule(loss, rows=indices[0].shape[1])
        return loss

    def _backward(self, indices: BatchIndices) -> Tensor:
        self._member.optimizer.zero_grad()
        x, labels = self._batches.load(*indices)
        outputs = self._job.forward(self._member.module, map_inputs(lambda tensor: tensor[0], x))
        loss = self._loss.of_member(outputs, labels[0])
        loss.backward()
        self._member.clip_gradients(self._job.config.clip_norm)
        return loss.detach()

    def _schedule(self, loss: Tensor, rows: int) -> None:
        scheduler = self._member.scheduler
        due = self._job.timeline.schedules_after(self._batches.step)
        if isinstance(scheduler, ReduceLROnPlateau):  # it watches the mean training loss since its last step
            recent = self._recent["losses"]
            recent.append((loss * rows, rows))
            if due:
                scheduler.step(float(sum(total for total, _ in recent)) / sum(count for _, count in recent))
                recent.clear()
        elif scheduler is not None and due:
            scheduler.step()

    def predict(self, dataset: DeviceDataset, rows: Tensor) -> Tensor:
        with evaluation_mode(self._member.module):
            return self._job.forward(self._member.module, dataset.take(rows.flatten()))[None]

    def weights(self) -> list[dict[str, Tensor]]:
        return [tensors_of(self._member.module)]

    def stop(self, member: int) -> None:
        """Do nothing, as the block ends with its one member."""

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._batches.step, "train_state": self._state.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.load_state_dict(state["train_state"])
        self._batches.seek(state["step"])

    def modules(self) -> list[nn.Module]:
        self._member.module.zero_grad()
        return [self._member.module.cpu().eval()]

    def close(self) -> None:
        """Do nothing, as it holds only its member."""


def prefers_channels_last(job: Job) -> bool:
    """Tell whether a member's own module runs faster with the channels last in memory, and safely.

    That layout suits a GPU's tensor cores, and a CPU's vectors. ``view`` fails on it, so a few rows are tried.
    """
    layers = list(job.probe_model.modules())
    narrow = any(isinstance(layer, nn.BatchNorm2d) and layer.num_features < _FEWEST_CHANNELS for layer in layers)
    suits = not narrow if job.device.type == "cpu" else job.config.precision != "float32"
    if not suits or job.pool.dtype == torch.float64 or not any(isinstance(layer, nn.Conv2d) for layer in layers):
        return False
    member = job.make_member(0)
    if type(member.optimizer) not in ELEMENTWISE:
        return False
    try:
        member.module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        with _RefuseUnsafeConvolutions():
            outputs = job.forward(member.module, job.pool.first_rows(3))
        outputs.sum().backward()
    except RuntimeError:
        return False
    return True


class _RefuseUnsafeConvolutions(TorchFunctionMode):
    """Raises for a strided 1×1 convolution on a CPU whose channels do not fill a vector.

    With the channels last, oneDNN corrupts memory in its backward pass:
    https://github.com/uxlfoundation/oneDNN/issues/6035
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.conv2d, torch.conv_transpose2d):
            given = dict(zip(("input", "weight"), args, strict=False)) | (kwargs or {})
            x = given["input"]
            weight = given["weight"]
            strided = result.shape[-2:] != x.shape[-2:]
            if x.device.type == "cpu" and strided and weight.shape[2:] == (1, 1) and weight.shape[1] % 16:
                raise RuntimeError("this convolution is not safe with the channels last")
        return result
