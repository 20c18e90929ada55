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
from .._utils.devices import send
from ..data.features import Inputs, layout, map_inputs, tensors_in
from ..identity import own_copy
from .augment import MixedLabels, is_built_in
from .device_dataset import DeviceDataset, LazyDataset
from .job import Block, Job

# What a step is given: tensors on the device, from which ``Batches.load`` makes the batch.
BatchIndices = tuple[Tensor, ...]

# Small training sets are shuffled for many epochs in one call, so that the host keeps ahead of a GPU.
_POSITIONS_PER_DRAW = 8192
_MIXES_PER_DRAW = 256


class Batches:
    """Makes each batch in two parts: ``next_indices`` needs the host, and ``load`` is what a CUDA graph can hold.

    The indices are positions in the block's rows, or the batch itself where that needs the host: for a pool
    that stays there, and for the user's own augmentation. The draws of the built-in augmentations and of the mix
    follow. ``step`` counts the batches handed out.
    """

    def __init__(self, block: Block) -> None:
        self._job = block.job
        self._block = block
        self._rows = block.rows.flatten()
        self._labels = block.labels.flatten(0, 1)
        self._mix = block.job.config.mix
        self._augmentations = [a if is_built_in(a) else own_copy(a) for a in block.job.config.augmentations]
        # This block's copies of the user's own augmentations.
        self.functions = [function for function in self._augmentations if not is_built_in(function)]
        self._gathers_early = block.job.pool.on_host or bool(self.functions)
        self.seek(0)

    def seek(self, step: int) -> None:
        """Go on after the first ``step`` batches."""
        self.step = step
        block = self._block
        draws = [_variants(block, *stream) for stream in augmentation_streams(self._job)]
        if self._mix is not None:
            chunks = (send(torch.from_numpy(chunk), self._job.device) for chunk in mix_draws(block))
            draws.append(own for chunk in chunks for own in chunk.unbind(1))
        self._upcoming = islice(zip(_positions(block), *draws, strict=True), step, None)
        self._read_ahead = _read_ahead(block, step) if isinstance(self._job.pool, LazyDataset) else None

    def next_indices(self) -> BatchIndices:
        """Draw the next step's indices, for ``load``."""
        positions, *draws = next(self._upcoming)
        self.step += 1
        if not self._gathers_early:
            return positions, *draws
        x, labels = self._gather(positions)
        if self.functions:
            x = self._augment(x, draws)
        return *tensors_in(x), labels, *draws

    def load(self, *indices: Tensor) -> tuple[Inputs, Tensor | MixedLabels]:
        """Return inputs ``(members, batch, ...)`` and their labels."""
        given = iter(indices)
        x: Any
        if self._gathers_early:
            x = map_inputs(lambda _: next(given).clone(), self._job.pool.x)
            labels = next(given)
        else:
            x, labels = self._gather(next(given))
        draws = list(given)
        if not self.functions:
            x = self._augment(x, draws)
        return (x, labels) if self._mix is None else self._mix.apply(x, labels, draws[0])

    def _gather(self, positions: Tensor) -> tuple[Inputs, Tensor]:
        source, rows = next(self._read_ahead) if self._read_ahead else (self._job.pool, _select(self._rows, positions))
        return source.take(rows), send(_select(self._labels, positions), self._job.device)

    def _augment(self, x: Any, draws: list[Tensor]) -> Any:
        """Apply the augmentations in order. Each built-in one takes its own from the front of ``draws``."""
        called = 0
        for augmentation in self._augmentations:
            if is_built_in(augmentation):
                x = augmentation.apply(x, draws.pop(0))
            else:
                purpose = ("augment", self.step - 1, called) if called else ("augment", self.step - 1)
                x = self._call(augmentation, x, purpose)
                called += 1
        return x

    def _call(self, function: Callable[[Any], Any], x: Inputs, purpose: tuple[str | int, ...]) -> Inputs:
        """Call the user's function on one member's batch at a time, under a seed of that member and step."""
        results: list[Any] = []
        for place, seed in enumerate(self._block.seeds):
            seeds.seed_everything(seeds.derive(seed, *purpose), self._job.device)
            batch = map_inputs(lambda tensor: tensor[place], x)  # noqa: B023
            result = function(batch)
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
    """Read the batches after the first ``step`` for the one member that trains on lazy rows."""
    rows = block.rows.flatten()
    batches = (_select(rows, positions) for positions in islice(_positions(block), step, None))
    transform_seeds = (seeds.derive(block.seeds[0], "transform", later) for later in count(step))
    return block.job.pool.read_ahead(batches, transform_seeds)


def _positions(block: Block) -> Iterator[Tensor]:
    """Yield for each step ``(members, batch)`` positions in the block's flattened rows."""
    timeline = block.job.timeline
    device = block.job.pool.storage_device
    in_order = np.arange(len(block) * timeline.size).reshape(-1, timeline.size)
    if timeline.size == timeline.batch_size:  # one batch holds every row, so there is nothing to shuffle
        return repeat(torch.from_numpy(in_order).to(device))

    def shuffle(position: int, stream: np.random.Generator, out: np.ndarray) -> None:
        stream.permuted(np.broadcast_to(in_order[position], out.shape), axis=1, out=out)

    return _per_step(block, "order", shuffle, device)


def augmentation_streams(job: Job) -> list[tuple[str, int]]:
    """Return for each built-in augmentation the name of its random stream, and the number below which it draws."""
    built_in = [augmentation for augmentation in job.config.augmentations if is_built_in(augmentation)]
    purposes = [augmentation.purpose for augmentation in built_in]
    size = tensors_in(job.pool.x)[0].shape[-2:]
    names = [purpose + "+" * purposes[:at].count(purpose) for at, purpose in enumerate(purposes)]  # repeats get a +
    return [(name, augmentation.variants(*size)) for name, augmentation in zip(names, built_in, strict=True)]


def _variants(block: Block, purpose: str, choices: int) -> Iterator[Tensor]:
    def draw(_: int, stream: np.random.Generator, out: np.ndarray) -> None:
        out[:] = stream.integers(choices, size=out.shape)

    return _per_step(block, purpose, draw, block.job.device)


def mix_draws(block: Block) -> Iterator[np.ndarray]:
    """Yield the mix's draws ``(members, steps, 6)`` for one run of steps after another; see ``Mixup.draw``."""
    job = block.job
    assert job.config.mix is not None
    shape = tuple(tensors_in(job.pool.x)[0].shape[1:])
    streams = [(seeds.stream(seed, "mix weights"), seeds.stream(seed, "mix places")) for seed in block.seeds]
    for first in count(1, _MIXES_PER_DRAW):
        rows = np.array([job.timeline.batch_rows(step) for step in range(first, first + _MIXES_PER_DRAW)])
        yield np.stack([job.config.mix.draw(*own, rows, shape) for own in streams])


def _per_step(
    block: Block, purpose: str, fill: Callable[[int, np.random.Generator, np.ndarray], None], device: torch.device
) -> Iterator[Tensor]:
    """Draw a number for each row of each epoch from each member's own stream, and cut them into batches."""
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
    """Draw the next numbers in a thread, while this one keeps the GPU busy. NumPy draws without the GIL."""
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
    """Return what an augmentation must leave as it is: the rows, and a dict's keys."""
    return {name: len(tensor) for name, tensor in x.items()} if isinstance(x, dict) else x.shape[:1]
