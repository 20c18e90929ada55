"""The batch order and the augmentations' draws of ``batches.py``, for many steps at once and on any thread."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from ...._utils import seeds
from ...._utils.refusal import UnsupportedByEngine
from ....fused.cpu import check_numba
from ....fused.cpu.shuffle import Permutations

# (count, size) -> the generator's next permutations of range(size)
Permute = Callable[[int, int], np.ndarray]


def batch_bounds(size: int, batch_size: int, first: int, steps: int) -> Tensor:
    """Find where each of these steps begins among the positions of epochs of ``size`` rows, and where they end."""
    epochs, batches = np.divmod(np.arange(first, first + steps + 1), -(-size // batch_size))
    return torch.from_numpy(epochs * size + batches * batch_size)


class Draws:
    """A number for each row of a member's epochs, end to end. An epoch uses the first ``used`` of its numbers."""

    def __init__(self, of_epochs: Callable[[int], np.ndarray], used: int) -> None:
        self._of_epochs = of_epochs
        self._used = used
        self._epochs = 0  # drawn so far
        self._latest = np.empty(0, np.int32)  # the last of them

    @classmethod
    def of_order(cls, seed: int, size: int, used: int, *, shuffled: bool) -> Draws:
        """Draw positions in the member's training set."""
        if not shuffled:
            return cls(lambda epochs: np.tile(np.arange(size, dtype=np.int32), (epochs, 1)), used)
        permute = _quickest_permutations()(seeds.stream(seed, "order"))
        return cls(lambda epochs: permute(epochs, size), used)

    @classmethod
    def of_integers(cls, seed: int, purpose: str, choices: int, size: int, used: int) -> Draws:
        stream = seeds.stream(seed, purpose)
        return cls(lambda epochs: stream.integers(choices, size=(epochs, size)), used)

    def between(self, start: int, stop: int) -> Tensor:
        """Return the numbers in this range, which never begins before the last one ended, but may begin far after."""
        while self._epochs < start // self._used:
            self._draw(min(start // self._used - self._epochs, max(1, (stop - start) // self._used)))
        drawn = self._epochs * self._used
        left_over = self._latest[len(self._latest) - max(0, drawn - start) :]
        positions = self._draw(-(-stop // self._used) - self._epochs)[max(0, start - drawn) :]
        if len(left_over):
            positions = np.concatenate([left_over, positions])
        return torch.from_numpy(positions[: stop - start])

    def _draw(self, epochs: int) -> np.ndarray:
        drawn = self._of_epochs(epochs)[:, : self._used]
        if epochs:
            self._epochs += epochs
            self._latest = drawn[-1].copy()
        return drawn.ravel()


def _by_numpy(generator: np.random.Generator, count: int, size: int) -> np.ndarray:
    return generator.permuted(np.broadcast_to(np.arange(size, dtype=np.int32), (count, size)), axis=1)


@cache
def _quickest_permutations() -> Callable[[np.random.Generator], Permute]:
    """Choose the compiled copy of NumPy's shuffle if the two agree, as NumPy may change its algorithm."""
    with suppress(UnsupportedByEngine):
        check_numba()
        if np.array_equal(Permutations(seeds.stream(0))(3, 300), _by_numpy(seeds.stream(0), 3, 300)):
            return Permutations
    return lambda generator: partial(_by_numpy, generator)
