"""Each step's batch for a block of members, which is the same under every engine and device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils import seeds
from .._utils.python_state import own_copy
from ..data.features import Inputs, layout, map_inputs, tensors_in
from .augment import CropFlip, crop_and_flip, variants
from .device_dataset import DeviceDataset, send
from .job import Block
from .lazy_dataset import LazyDataset

# What a step is given: tensors on the device, from which ``Batches.load`` makes the batch.
BatchIndices = tuple[Tensor, ...]

# Small training sets are shuffled for many epochs in one call, so that the host keeps ahead of a GPU.
_POSITIONS_PER_DRAW = 8192


class Batches:
    """``next_indices`` is the part of a batch that needs the host; ``load`` is what a CUDA graph can hold.

    The indices are positions in the block's rows, or the batch itself where that needs the host: for a pool
    that stays there, and for the user's own augmentation. ``step`` counts the batches handed out.
    """

    def __init__(self, block: Block) -> None:
        self._job = block.job
        self._block = block
        self._rows = block.rows.flatten()
        self._labels = block.labels.flatten(0, 1)
        augment = block.job.config.augment
        self._crop = augment if isinstance(augment, CropFlip) else None
        self.augment = own_copy(augment) if callable(augment) else None
        self._gathers_early = block.job.pool.on_host or self.augment is not None
        self.seek(0)

    def seek(self, step: int) -> None:
        """Go on after the first ``step`` batches."""
        self.step = step
        self._upcoming = islice(zip(_positions(self._block), _crops(self._block, self._crop), strict=True), step, None)
        self._read_ahead = _read_ahead(self._block, step) if isinstance(self._job.pool, LazyDataset) else None

    def next_indices(self) -> BatchIndices:
        positions, crops = next(self._upcoming)
        self.step += 1
        if not self._gathers_early:
            return positions, *crops
        x, labels = self._gather(positions)
        if self.augment is not None:
            x = self._augment(x, self.step - 1)
        return *tensors_in(x), labels, *crops

    def load(self, *indices: Tensor) -> tuple[Inputs, Tensor]:
        """Inputs ``(members, batch, ...)`` and their labels."""
        parts, crops = (indices[:-1], indices[-1]) if self._crop else (indices, None)
        if self._gathers_early:
            given = iter(parts)
            x = map_inputs(lambda _: next(given).clone(), self._job.pool.x)
            labels = parts[-1]
        else:
            x, labels = self._gather(parts[0])
        if self._crop and isinstance(x, Tensor) and crops is not None:
            x = crop_and_flip(self._crop, x, crops)
        return x, labels

    def _gather(self, positions: Tensor) -> tuple[Inputs, Tensor]:
        source, rows = next(self._read_ahead) if self._read_ahead else (self._job.pool, _select(self._rows, positions))
        return source.take(rows), send(_select(self._labels, positions), self._job.device)

    def _augment(self, x: Inputs, step: int) -> Inputs:
        """The user's function sees one member's batch at a time, under a seed of that member and step."""
        assert self.augment is not None
        results: list[Any] = []
        for place, seed in enumerate(self._block.seeds):
            seeds.seed_everything(seeds.derive(seed, "augment", step), self._job.device)
            batch = map_inputs(lambda tensor: tensor[place], x)  # noqa: B023
            result = self.augment(batch)
            if not isinstance(result, type(batch)) or _outline(result) != _outline(batch):
                found = layout(result) if isinstance(result, Tensor | dict) else type(result).__name__
                raise ValueError(f"augment must return a batch with the rows of {layout(batch)}, but returns {found}")
            results.append(result)
        if isinstance(x, dict):
            return {name: torch.stack([result[name] for result in results]) for name in x}
        return torch.stack(results)


def _select(values: Tensor, positions: Tensor) -> Tensor:
    return values.index_select(0, positions.flatten()).view(*positions.shape, *values.shape[1:])


def _read_ahead(block: Block, step: int) -> Iterator[tuple[DeviceDataset, Tensor]]:
    """For the one member that trains on lazy rows, the batches after the first ``step``."""
    rows = block.rows.flatten()
    batches = (_select(rows, positions) for positions in islice(_positions(block), step, None))
    transform_seeds = (seeds.derive(block.seeds[0], "transform", later) for later in count(step))
    return block.job.pool.read_ahead(batches, transform_seeds)


def _positions(block: Block) -> Iterator[Tensor]:
    """For each step, ``(members, batch)`` positions in the block's flattened rows."""
    timeline = block.job.timeline
    device = block.job.pool.storage_device
    in_order = np.arange(len(block) * timeline.size).reshape(-1, timeline.size)
    if timeline.size == timeline.batch_size:  # one batch holds every row, so there is nothing to shuffle
        return repeat(torch.from_numpy(in_order).to(device))

    def shuffle(position: int, stream: np.random.Generator, out: np.ndarray) -> None:
        stream.permuted(np.broadcast_to(in_order[position], out.shape), axis=1, out=out)

    return _per_step(block, "order", shuffle, device)


def _crops(block: Block, augment: CropFlip | None) -> Iterator[BatchIndices]:
    if augment is None:
        return repeat(())
    choices = variants(augment)

    def draw(_: int, stream: np.random.Generator, out: np.ndarray) -> None:
        out[:] = stream.integers(choices, size=out.shape)

    return zip(_per_step(block, "crops", draw, block.job.device), strict=True)


def _per_step(
    block: Block, purpose: str, fill: Callable[[int, np.random.Generator, np.ndarray], None], device: torch.device
) -> Iterator[Tensor]:
    """A number for each row of each epoch, from each member's own stream, cut into batches."""
    timeline = block.job.timeline
    streams = [seeds.stream(seed, purpose) for seed in block.seeds]
    epochs = max(1, _POSITIONS_PER_DRAW // timeline.size)

    def draw() -> np.ndarray:
        numbers = np.empty((len(block), epochs, timeline.size), dtype=np.int64)
        for position, stream in enumerate(streams):
            fill(position, stream, numbers[position])
        return numbers

    for numbers in _one_ahead(draw) if device.type == "cuda" else (draw() for _ in count()):
        for epoch in send(torch.from_numpy(numbers), device).unbind(1):
            yield from epoch.split(timeline.batch_size, 1)[: timeline.steps_per_epoch]


def _one_ahead(draw: Callable[[], np.ndarray]) -> Iterator[np.ndarray]:
    """NumPy draws without the GIL, so a thread makes the next numbers while this one keeps the GPU busy."""
    thread = ThreadPoolExecutor(1)
    try:
        upcoming = thread.submit(draw)
        while True:
            numbers = upcoming.result()
            upcoming = thread.submit(draw)
            yield numbers
    finally:
        thread.shutdown(wait=False)


def _outline(x: Inputs) -> object:
    return {name: len(tensor) for name, tensor in x.items()} if isinstance(x, dict) else x.shape[:1]
