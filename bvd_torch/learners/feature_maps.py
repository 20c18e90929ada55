"""Features for ``LeastSquares``. Random ones are drawn for each member, and the first k do not depend on the count."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor

from .._utils import seeds
from .._utils.arguments import check_int, check_positive

# From (members or 1, rows, inputs) to (members or 1, rows, features).
Mapped = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Polynomial:
    """Every monomial of the inputs up to ``degree``, the constant included."""

    degree: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "degree", check_int(self.degree, "degree", least=0))

    def _count(self, inputs: int) -> int:
        return math.comb(inputs + self.degree, self.degree)

    def _draw(self, inputs: int, member_seeds: Sequence[int], device: torch.device) -> Mapped:
        # Column 0 is the constant, so products of ``degree`` columns give the lower degrees too.
        factors = torch.tensor(
            list(combinations_with_replacement(range(inputs + 1), self.degree)), dtype=torch.int64, device="cpu"
        )

        def mapped(x: Tensor) -> Tensor:
            padded = torch.nn.functional.pad(x, (1, 0), value=1.0)
            products = x.new_ones(*x.shape[:2], len(factors))
            for columns in factors.to(device).T:
                products *= padded.index_select(2, columns)
            return products

        return mapped


@dataclass(frozen=True)
class RandomFourier:
    """``√(2 / count) cos(w·x + b)``, with w normal with standard deviation ``scale`` and b uniform.

    Their inner product tends to the Gaussian kernel ``exp(−scale² ‖x − x'‖² / 2)``.
    """

    count: int
    scale: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", check_int(self.count, "count"))
        object.__setattr__(self, "scale", check_positive(self.scale, "scale"))

    def _count(self, inputs: int) -> int:
        return self.count

    def _draw(self, inputs: int, member_seeds: Sequence[int], device: torch.device) -> Mapped:
        directions = _directions(self.count, inputs, member_seeds, device) * self.scale
        phases = np.stack(
            [seeds.stream(seed, "phases").uniform(0, 2 * np.pi, (1, self.count)) for seed in member_seeds]
        )
        shifts = torch.from_numpy(phases).to(device)
        return lambda x: (x @ directions).add_(shifts).cos_().mul_(math.sqrt(2 / self.count))


@dataclass(frozen=True)
class RandomReLU:
    """``√(2 / count) max(0, w·x)``, with w normal of variance 1 / inputs: a hidden layer that is not trained."""

    count: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", check_int(self.count, "count"))

    def _count(self, inputs: int) -> int:
        return self.count

    def _draw(self, inputs: int, member_seeds: Sequence[int], device: torch.device) -> Mapped:
        directions = _directions(self.count, inputs, member_seeds, device) * math.sqrt(2 / (inputs * self.count))
        return lambda x: (x @ directions).relu_()


FeatureMap = Polynomial | RandomFourier | RandomReLU


def _directions(count: int, inputs: int, member_seeds: Sequence[int], device: torch.device) -> Tensor:
    drawn = np.stack([seeds.stream(seed, "directions").standard_normal((count, inputs)) for seed in member_seeds])
    return torch.from_numpy(drawn).to(device).mT
