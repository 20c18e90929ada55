"""Batched minimum-norm and ridge solutions, in float64 and without the normal equations.

``torch.linalg.lstsq`` assumes full rank on CUDA, and the normal equations square the condition number, which is
already large at the interpolation threshold. So this takes a QR factorisation, and a singular value decomposition
for the members whose rank is in doubt.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

# Above this condition number, rounding might pass for a real direction.
_DOUBTFUL = 1e9


def solve(a: Tensor, b: Tensor, ridge: float) -> Tensor:
    """The minimum-norm w that minimises ``‖a w − b‖² + ridge ‖w‖²``, for a ``(members, rows, features)``."""
    members, rows, features = a.shape
    if not ridge:
        return _minimum_norm(a, b)
    side = min(rows, features)
    penalty = math.sqrt(ridge) * torch.eye(side, dtype=a.dtype, device=a.device).expand(members, side, side)
    if rows >= features:
        return _minimum_norm(torch.cat([a, penalty], 1), torch.nn.functional.pad(b, (0, 0, 0, side)))
    return _minimum_norm(torch.cat([a, penalty], 2), b)[:, :features]


def _minimum_norm(a: Tensor, b: Tensor) -> Tensor:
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
    """An estimate by inverse iteration; infinite or NaN for a singular triangle."""
    start = torch.randn(r.shape[1], 1, dtype=r.dtype, device="cpu", generator=torch.Generator().manual_seed(0))
    v = start.to(r.device).expand(len(r), -1, -1)
    for _ in range(3):
        v = v / v.norm(dim=1, keepdim=True)
        v = torch.linalg.solve_triangular(r, torch.linalg.solve_triangular(r.mT, v, upper=False), upper=True)
    condition: Tensor = v.norm(dim=(1, 2)).sqrt() * r.norm(dim=(1, 2))
    return condition
