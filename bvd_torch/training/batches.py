"""The order in which members visit their rows, which is the same under every engine and device."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from .. import seeds
from .job import Job

# Small training sets are shuffled for many epochs in one call, so that the host keeps ahead of a GPU.
_POSITIONS_PER_DRAW = 8192


def batches(job: Job, block: range) -> Iterator[Tensor]:
    """For each step, positions ``(members, batch)`` in the block's rows laid end to end, on the device."""
    return islice((batch for epoch in _epochs(job, block) for batch in epoch), job.steps)


def _epochs(job: Job, block: range) -> Iterator[tuple[Tensor, ...]]:
    in_order = np.arange(len(block) * job.size).reshape(len(block), 1, job.size)
    if job.steps_per_epoch == 1:  # one batch holds every row, so there is nothing to shuffle
        whole = (torch.from_numpy(in_order[:, 0]).to(job.device),)
        while True:
            yield whole
    streams = [seeds.stream(job.seeds[member], "order") for member in block]
    shape = (len(block), max(1, _POSITIONS_PER_DRAW // job.size), job.size)
    while True:
        # From pinned memory the copy to a GPU is queued, and the host goes on.
        orders = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=job.device.type == "cuda")
        for stream, positions, order in zip(streams, in_order, orders.numpy(), strict=True):
            stream.permuted(np.broadcast_to(positions, order.shape), axis=1, out=order)
        for epoch in orders.to(job.device, non_blocking=True).unbind(1):
            yield epoch.split(job.batch_size, 1)
