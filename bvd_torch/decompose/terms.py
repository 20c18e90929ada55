"""What every decomposition returns."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

TERMS = ("loss", "bias", "variance", "noise")


@dataclass(frozen=True, eq=False)
class PointTerms:
    """The four terms at each point, each of shape ``(points,)``."""

    loss: Tensor
    bias: Tensor
    variance: Tensor
    noise: Tensor


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Decomposition:
    """An expected loss and its parts, as 0-dim tensors: ``loss == bias + variance + noise``.

    ``bias`` is in the loss's own units (bias², never its root), and its unbiased estimate can be
    negative. Where ``noise_known`` is false the target could not tell noise from bias, so ``noise``
    is 0 and ``bias`` includes it.
    """

    loss: Tensor
    bias: Tensor
    variance: Tensor
    noise: Tensor
    per_point: PointTerms
    noise_known: bool
    _title: str = field(default="")

    @property
    def covariance(self) -> Tensor:
        """The covariance of target and prediction: 0, since all members share one target."""
        return torch.zeros_like(self.loss)

    def as_dict(self, prefix: str = "") -> dict[str, float]:
        """The four terms as floats for a logger, under the keys ``prefix + name``."""
        values = torch.stack([getattr(self, name).detach() for name in TERMS]).tolist()
        return {prefix + name: value for name, value in zip(TERMS, values, strict=True)}

    def detach(self) -> Decomposition:
        """A copy outside the autograd graph, which keeps no input alive."""
        per_point = PointTerms(*(getattr(self.per_point, name).detach().clone() for name in TERMS))
        return replace(self, per_point=per_point, **{name: getattr(self, name).detach() for name in TERMS})

    def __repr__(self) -> str:
        text = "{loss:.4g} = bias {bias:.4g} + variance {variance:.4g} + noise {noise:.4g}"
        caveat = "" if self.noise_known else " (the bias includes the noise)"
        return f"{self._title} loss {text.format(**self.as_dict())}{caveat}"


def average(title: str, per_point: PointTerms, weights: Tensor | None, noise_known: bool) -> Decomposition:
    """Average the terms over points; ``weights`` is ``(points,)`` and sums to 1."""

    def mean(values: Tensor) -> Tensor:
        return values.mean() if weights is None else (values * weights.to(values.dtype)).sum()

    means = {name: mean(getattr(per_point, name)) for name in TERMS}
    return Decomposition(**means, per_point=per_point, noise_known=noise_known, _title=title)
