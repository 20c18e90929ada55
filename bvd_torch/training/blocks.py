"""Memory: where the pool lives, and how many members are trained together."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .device_dataset import DeviceDataset
from .factory import tensors_of
from .job import Job

# On a CPU a block runs fastest when it about fits the last-level cache. The figure is fixed, never read
# from the machine, so that a run repeats bit for bit.
CPU_BYTES = 48 * 2**20


def free_bytes(device: torch.device) -> int | None:
    """None on a CPU, where nothing may depend on it."""
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def load_dataset(dataset: DeviceDataset, device: torch.device, dtype: torch.dtype) -> DeviceDataset:
    """Put the rows on the device, unless they would take over half of what is free."""
    free = free_bytes(device)
    return dataset.on(device, dtype, on_host=free is not None and dataset.size_as(dtype) > free / 2)


@dataclass(frozen=True)
class Footprint:
    """One member's bytes: its tensors, and about what a batch keeps for the backward pass."""

    weights: int
    activations: int

    @property
    def on_cpu(self) -> int:
        """With gradients, and an optimizer's two moments."""
        return 4 * self.weights + 2 * self.activations

    @property
    def cpu_block(self) -> int:
        return max(2, CPU_BYTES // self.on_cpu // 2 * 2)  # even, to split over threads

    @property
    def faster_alone(self) -> bool:
        """On a CPU, and unless it is dense."""
        return 4 * self.on_cpu > CPU_BYTES

    def operations(self, batch_size: int) -> float:
        """Of a step, roughly."""
        return 1.5 * self.weights * batch_size + 100 * self.activations

    def gpu_block(self, free: int) -> int:
        # A graph's check holds the state three times over, each batch shape has a graph with memory of its
        # own, and points are predicted in larger batches.
        return max(1, int(0.8 * free) // (16 * self.weights + 8 * self.activations))


def footprint(job: Job) -> Footprint:
    """Measured on the probe model and a few rows."""
    module = job.probe_model
    tensors = [tensor for tensor in tensors_of(module).values() if tensor.layout == torch.strided]
    own = {tensor.untyped_storage().data_ptr() for tensor in tensors}

    def saved(rows: int) -> int:
        kept: dict[int, Tensor] = {}

        def note(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() not in own:
                kept[tensor.untyped_storage().data_ptr()] = tensor.detach()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            job.forward(module, job.pool.take(torch.arange(rows, device=job.pool.storage_device) % len(job.pool)))
        return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())

    module.eval()
    per_row = max(0, saved(4) - saved(2)) // 2  # copies of weights cancel
    return Footprint(sum(tensor.nbytes for tensor in tensors), per_row * job.timeline.batch_size)


def block_size(job: Job, most: int | None = None) -> int:
    free = free_bytes(job.device)
    members = job.members
    most = min(most or members, members)
    if job.config.block_size is not None:
        return min(job.config.block_size, most)
    member = footprint(job)
    if free is None:
        return min(member.cpu_block, most)
    fitting = min(member.gpu_block(free), most)
    return -(-members // -(-members // fitting))  # the same number of blocks, of even sizes
