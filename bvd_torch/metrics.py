"""The decompositions as a ``torchmetrics.Metric``. It needs the extra ``torchmetrics``."""

from __future__ import annotations

import inspect
import zlib
from typing import Any

import torch
from torch import Tensor

from .decompose.accumulators import Reader
from .decompose.call import evaluate
from .decompose.spec import get_loss
from .decompose.terms import TERMS

try:
    from torchmetrics import Metric
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("bvd_torch.metrics needs torchmetrics: pip install torchmetrics") from error

__all__ = ["BiasVariance"]


class BiasVariance(Metric):
    """Track ``loss``, ``bias``, ``variance`` and ``noise`` over all the batches, and over all ranks.

    It runs ``PointAccumulator``'s formula, but keeps only sums, so it has no error bars. Ranks must hold the same
    members and different points.

    Args:
        decomposition: a tensor function, or its name.
        options: those of ``PointAccumulator``, such as ``ignore_index`` and ``class_dim``, and those of ``Metric``.

    >>> metric = BiasVariance("zero_one")
    >>> metric.update(torch.tensor([[0], [0], [1]]), torch.tensor([1]))
    >>> metric.update(torch.tensor([[2], [2], [2]]), torch.tensor([2]))
    >>> metric.compute()["variance"]
    tensor(0.1667)
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False

    sums: Tensor
    weight: Tensor

    def __init__(self, decomposition: Any, **options: Any) -> None:
        spec = get_loss(decomposition)
        own = {name: options.pop(name) for name in inspect.signature(spec.function).parameters if name in options}
        super().__init__(**options)
        self._reader = Reader("BiasVariance", spec.name, own)
        self._first = True
        self.add_state("sums", torch.zeros(len(TERMS), device=self.device), dist_reduce_fx="sum")
        self.add_state("weight", torch.zeros((), device=self.device), dist_reduce_fx="sum")
        # A MetricCollection updates only one of the metrics whose states are equal after the first batch.
        checksum = zlib.crc32(repr(self._reader.settings).encode()) % 2**16
        self.add_state("settings", torch.tensor(checksum, device=self.device), dist_reduce_fx="max")

    @torch.no_grad()
    def update(self, preds: Tensor, target: Tensor, weights: Tensor | None = None, mask: Tensor | None = None) -> None:
        """Add all members' predictions ``(members, batch, ...)``. The other arguments are as for the function."""
        call = self._reader.read(preds, first=self._first, target=target, weights=weights, mask=mask)
        _, points, terms = evaluate(call)
        self._first = False
        values = torch.stack([terms[name] for name in TERMS])
        net = points.net_weights(values.device)
        self.sums += (values.where(net > 0, 0) * net).sum(1).to(self.sums)
        self.weight += net.sum().to(self.weight)

    def compute(self) -> dict[str, Tensor]:
        """Return the terms of all the points so far."""
        return dict(zip(TERMS, self.sums / self.weight, strict=True))
