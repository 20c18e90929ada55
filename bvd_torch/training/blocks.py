"""How many members are trained together."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .job import Job
from .members import tensors_of

# On a CPU a block runs fastest when it about fits the last-level cache. The figure is fixed, never read
# from the machine, so that a run repeats bit for bit.
_CPU_BYTES = 48 * 2**20


def activation_bytes(job: Job, module: nn.Module) -> int:
    """About what one member's batch keeps for the backward pass, measured on a few rows."""
    own = {tensor.untyped_storage().data_ptr() for tensor in tensors_of(module).values()}
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() not in own:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    rows = torch.arange(4, device=job.device) % len(job.pool)
    module.eval()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        module(job.pool.take(rows))
    return sum(kept.values()) * job.batch_size // len(rows)


def block_size(job: Job, module: nn.Module) -> int:
    """``module`` is a spare member on the device."""
    if job.recipe.block_size is not None:
        return job.recipe.block_size
    weights = sum(tensor.nbytes for tensor in tensors_of(module).values())
    activations = activation_bytes(job, module)
    if job.device.type == "cpu":
        # Weights, gradients and two moments. An even block splits evenly over threads.
        return max(2, _CPU_BYTES // (4 * weights + 2 * activations) // 2 * 2)
    # A graph's check holds the state three times over, each batch shape has a graph with memory of its
    # own, and points are predicted in larger batches.
    free = torch.cuda.mem_get_info(job.device)[0]
    free += torch.cuda.memory_reserved(job.device) - torch.cuda.memory_allocated(job.device)
    return max(1, int(0.8 * free) // (16 * weights + 8 * activations))
