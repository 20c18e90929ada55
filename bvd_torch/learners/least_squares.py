"""Linear regression on the inputs or on features of them, and those features."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor

from .._utils import limits, seeds
from .._utils.arguments import check_int, check_positive
from ..data import Data
from ..plans import TrainingSets
from ..results.record import Fitted
from ..training import FitContext, Workload, free_bytes
from . import common
from .common import Learner

# The memory for one block of members on the CPU.
_CPU_BYTES = 2**29
# Above this condition number, rounding might pass for a real direction.
_DOUBTFUL = 1e9

# A feature map takes (members or 1, rows, inputs) to (members or 1, rows, features).
Mapped = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Polynomial:
    """The features are all monomials of the inputs up to ``degree``, the constant included."""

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
    """The features are ``√(2 / count) cos(w·x + b)``, with w normal with standard deviation ``scale`` and b uniform.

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
    """The features are ``√(2 / count) max(0, w·x)``, with w normal of variance 1 / inputs: an untrained layer."""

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
    """Draw each member's standard normal w, ``(members, inputs, count)``. A larger ``count`` extends them."""
    drawn = np.stack([seeds.stream(seed, "directions").standard_normal((count, inputs)) for seed in member_seeds])
    return torch.from_numpy(drawn).to(device).mT


@dataclass(frozen=True)
class LeastSquares(Learner):
    """Minimises ``Σ ‖w·φ(x) − y‖² + ridge ‖w‖²``; with ``ridge=0``, by the minimum-norm solution.

    Members are solved together on the device, in float64. Classes are fitted as one-hot rows.

    Args:
        ridge: the penalty, beside the sum and not the mean of the squared errors.
        features: φ, a ``Polynomial``, ``RandomFourier`` or ``RandomReLU``. By default the inputs themselves.
        intercept: add a constant that is neither penalised nor counted in the norm.
    """

    ridge: float = 0.0
    features: FeatureMap | None = None
    intercept: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ridge", check_positive(self.ridge, "ridge", or_zero=True))
        if not isinstance(self.features, FeatureMap | None):
            raise ValueError(
                "features must be None, bvd.Polynomial(degree), bvd.RandomFourier(count) or bvd.RandomReLU(count), "
                f"not {self.features!r}"
            )

    def _count(self, data: Data) -> int:
        common.check_plain_data(self, data)
        return data.inputs if self.features is None else self.features._count(data.inputs)

    def _bytes(self, data: Data, size: int) -> int:
        """Count a member's bytes: its rows, its matrix with the factorisation's copies, and its random directions."""
        count = self._count(data)
        return 8 * (size * data.inputs + 4 * size * count + 2 * count * data.inputs * (self.features is not None))

    def _fit(self, data: Data, sets: TrainingSets, context: FitContext) -> Fitted:
        count = self._count(data)
        size = sets.rows.shape[1]
        each = self._bytes(data, size)
        free = free_bytes(context.device)
        if free is None:
            limits.check_memory(each, f"a member with {size:,} rows of {count:,} features", "use fewer of either")
        together = (_CPU_BYTES if free is None else free // 2) // each
        blocks = (self._solve(data, block, context.device) for block in sets.split(together))
        return common.collect(blocks, data, sets, context, parameters=(count + bool(self.intercept)) * data.outputs)

    def _solve(self, data: Data, sets: TrainingSets, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the outputs at the points and the training errors of a block of members."""
        mapped = torch.clone if self.features is None else self.features._draw(data.inputs, sets.seeds, device)
        a = mapped(common.matrix(data, data.x[sets.rows.flatten()], device).unflatten(0, sets.rows.shape))
        b = common.label_vectors(data, sets.labels).to(device)
        centre, level = (t.mean(1, keepdim=True) * bool(self.intercept) for t in (a, b))
        w = solve(a.sub_(centre), b - level, self.ridge)
        error = common.train_error(a @ w + level, sets.labels.to(device))
        shift = level - centre @ w
        batches = data.x_eval.split(max(256, a.shape[1]))
        return torch.cat([(mapped(common.matrix(data, x, device)[None]) @ w + shift).cpu() for x in batches], 1), error

    def _workload(self, data: Data, size: int, cuda: bool) -> Workload:
        count = self._count(data)
        together = max(1, (2**35 if cuda else _CPU_BYTES) // self._bytes(data, size))
        return Workload(together, size * count * (min(size, count) + data.inputs))


def solve(a: Tensor, b: Tensor, ridge: float) -> Tensor:
    """Return the minimum-norm w that minimises ``‖a w − b‖² + ridge ‖w‖²``, for a ``(members, rows, features)``.

    ``torch.linalg.lstsq`` assumes full rank on CUDA, and the normal equations square the condition number, which is
    already large at the interpolation threshold. So this takes a QR factorisation, and a singular value decomposition
    for the members whose rank is in doubt.
    """
    members, rows, features = a.shape
    if not ridge:
        return _minimum_norm(a, b)
    side = min(rows, features)
    penalty = math.sqrt(ridge) * torch.eye(side, dtype=a.dtype, device=a.device).expand(members, side, side)
    if rows >= features:
        return _minimum_norm(torch.cat([a, penalty], 1), torch.nn.functional.pad(b, (0, 0, 0, side)))
    return _minimum_norm(torch.cat([a, penalty], 2), b)[:, :features]


def _minimum_norm(a: Tensor, b: Tensor) -> Tensor:
    """Solve without a penalty, from the QR factorisation of ``a`` or, if that is wide, of its transpose."""
    rows, features = a.shape[1:]
    side = min(rows, features)
    packed, scales = torch.geqrf(a if rows >= features else a.mT)
    r = packed[:, :side].triu()
    if rows >= features:
        w = torch.linalg.solve_triangular(r, torch.ormqr(packed, scales, b, transpose=True)[:, :side], upper=True)
    else:
        inner = torch.linalg.solve_triangular(r.mT, b, upper=False)
        w = torch.ormqr(packed, scales, torch.nn.functional.pad(inner, (0, 0, 0, features - rows)))
    # Features that overflowed stay NaN, and the member is then named as diverged.
    doubtful = ~(_condition(r) < _DOUBTFUL) & a.isfinite().flatten(1).all(1)
    if doubtful.any():
        u, values, vh = torch.linalg.svd(a[doubtful], full_matrices=False)
        kept = values > values[:, :1] * max(rows, features) * torch.finfo(a.dtype).eps
        w[doubtful] = vh.mT @ (u.mT @ b[doubtful] * values.reciprocal().where(kept, 0)[:, :, None])
    return w


def _condition(r: Tensor) -> Tensor:
    """Estimate the condition number by inverse iteration. It is infinite or NaN for a singular triangle."""
    start = torch.randn(r.shape[1], 1, dtype=r.dtype, device="cpu", generator=torch.Generator().manual_seed(0))
    v = start.to(r.device).expand(len(r), -1, -1)
    for _ in range(3):
        v = v / v.norm(dim=1, keepdim=True)
        v = torch.linalg.solve_triangular(r, torch.linalg.solve_triangular(r.mT, v, upper=False), upper=True)
    condition: Tensor = v.norm(dim=(1, 2)).sqrt() * r.norm(dim=(1, 2))
    return condition.where(condition > 0, torch.inf)  # dividing by a norm that overflowed leaves v at 0
