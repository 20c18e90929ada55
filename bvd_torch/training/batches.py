"""Each step's batch for a block of members, which is the same under every engine and device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils import seeds
from ..data.features import Inputs, layout, map_inputs, tensors_in
from .augment import CropFlip, crop_and_flip, variants
from .device_dataset import send
from .job import Job

# What a step is given: tensors on the device, from which ``Batches.open`` makes the batch.
BatchIndices = tuple[Tensor, ...]

# Small training sets are shuffled for many epochs in one call, so that the host keeps ahead of a GPU.
_POSITIONS_PER_DRAW = 8192


class Batches:
    """There is a ticket for each step; ``open`` is the part that a CUDA graph can hold.

    A ticket is positions in the block's rows, or the batch itself where that needs the host: for a pool
    that stays there, and for the user's own augmentation.
    """

    def __init__(self, job: Job, block: range) -> None:
        self._job, self._block = job, block
        self.rows, self.labels = job.sets(block, job.pool.dtype, job.pool.storage_device)
        self._flat = self.rows.flatten(), self.labels.flatten(0, 1)
        augment = job.config.augment
        self._crop = augment if isinstance(augment, CropFlip) else None
        self._function = augment if callable(augment) else None
        self._gathers_early = job.pool.on_host or self._function is not None

    def tickets(self, done: int) -> Iterator[BatchIndices]:
        """For the steps after the first ``done``."""
        steps = zip(range(self._job.steps), self._positions(), self._draws(), strict=False)
        for step, positions, draws in islice(steps, done, None):
            if not self._gathers_early:
                yield positions, *draws
                continue
            x, labels = self._gather(positions)
            yield *tensors_in(x if self._function is None else self._augment(x, step)), labels, *draws

    def open(self, *indices: Tensor) -> tuple[Inputs, Tensor]:
        """Inputs ``(members, batch, ...)`` and their labels."""
        parts, draws = (indices[:-1], indices[-1]) if self._crop else (indices, None)
        if self._gathers_early:
            given = iter(parts)
            x, labels = map_inputs(lambda _: next(given).clone(), self._job.pool.x), parts[-1]
        else:
            x, labels = self._gather(parts[0])
        if self._crop and isinstance(x, Tensor) and draws is not None:
            x = crop_and_flip(self._crop, x, draws)
        return x, labels

    def _gather(self, positions: Tensor) -> tuple[Inputs, Tensor]:
        at = positions.flatten()
        rows, labels = (values.index_select(0, at).view(*positions.shape, *values.shape[1:]) for values in self._flat)
        return self._job.pool.take(rows), send(labels, self._job.device)

    def _augment(self, x: Inputs, step: int) -> Inputs:
        """The user's function sees one member's batch at a time, under a seed of that member and step."""
        assert self._function is not None
        results: list[Any] = []
        for place, member in enumerate(self._block):
            seeds.seed_everything(seeds.derive(self._job.seeds[member], "augment", step), self._job.device)
            batch = map_inputs(lambda tensor: tensor[place], x)  # noqa: B023
            result = self._function(batch)
            if not isinstance(result, type(batch)) or _outline(result) != _outline(batch):
                found = layout(result) if isinstance(result, Tensor | dict) else type(result).__name__
                raise ValueError(f"augment must return a batch with the rows of {layout(batch)}, but returns {found}")
            results.append(result)
        if isinstance(x, dict):
            return {name: torch.stack([result[name] for result in results]) for name in x}
        return torch.stack(results)

    def _positions(self) -> Iterator[Tensor]:
        job = self._job
        in_order = np.arange(len(self._block) * job.size).reshape(-1, job.size)
        if job.steps_per_epoch == 1:  # one batch holds every row, so there is nothing to shuffle
            return repeat(torch.from_numpy(in_order).to(job.pool.storage_device))

        def shuffle(place: int, stream: np.random.Generator, out: np.ndarray) -> None:
            stream.permuted(np.broadcast_to(in_order[place], out.shape), axis=1, out=out)

        return self._per_step("order", shuffle, job.pool.storage_device)

    def _draws(self) -> Iterator[BatchIndices]:
        if self._crop is None:
            return repeat(())
        count = variants(self._crop)

        def draw(_: int, stream: np.random.Generator, out: np.ndarray) -> None:
            out[:] = stream.integers(count, size=out.shape)

        return zip(self._per_step("crops", draw, self._job.device), strict=True)

    def _per_step(
        self, purpose: str, fill: Callable[[int, np.random.Generator, np.ndarray], None], device: torch.device
    ) -> Iterator[Tensor]:
        """A number for each row of each epoch, from each member's own stream, cut into batches."""
        job = self._job
        streams = [seeds.stream(job.seeds[member], purpose) for member in self._block]
        while True:
            numbers = np.empty((len(streams), max(1, _POSITIONS_PER_DRAW // job.size), job.size), dtype=np.int64)
            for place, stream in enumerate(streams):
                fill(place, stream, numbers[place])
            for epoch in send(torch.from_numpy(numbers), device).unbind(1):
                yield from epoch.split(job.batch_size, 1)


def _outline(x: Inputs) -> object:
    return {name: len(tensor) for name, tensor in x.items()} if isinstance(x, dict) else x.shape[:1]
