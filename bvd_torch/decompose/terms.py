"""What every decomposition returns."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from . import inputs
from .prepared import Inputs, Kind, Terms
from .stats.intervals import ErrorBars, Uncertainty, intervals, uncertainty
from .stats.jackknife import NAMES, MemberSums, NoErrorBar, as_matrix, member_sums

TERMS = NAMES[:4]


@dataclass(frozen=True, eq=False, kw_only=True)
class PointTerms:
    """The terms at each point, each of shape ``(points,)``. The last three are Domingos's alone."""

    loss: Tensor
    bias: Tensor
    variance: Tensor
    noise: Tensor
    covariance: Tensor
    raw_variance: Tensor | None = None
    variance_on_unbiased: Tensor | None = None
    variance_on_biased: Tensor | None = None


class Jackknife:
    """The members' part of the error bars: computed on first use, known already, or refused with a reason."""

    def __init__(self, source: Inputs | MemberSums | str) -> None:
        self.source = source
        self._mark = _mark(source.predictions) if isinstance(source, Inputs) else None

    def sums(self, terms: Tensor, weights: Tensor) -> MemberSums:
        if isinstance(self.source, Inputs):
            # An array can be overwritten without torch knowing, so the values themselves are compared.
            with torch.no_grad():
                now, mark = as_matrix(self.source.terms()).cpu().double(), _mark(self.source.predictions)
            margin = 100 * torch.finfo(self.source.dtype).eps * terms.abs().amax(0)
            if ((now - terms).abs() > margin).any() or not torch.equal(mark, self._mark):  # type: ignore[arg-type]
                raise NoErrorBar("the input was overwritten or holds NaN; ask for error bars before changing it")
            self.source = member_sums(self.source, weights)
        if isinstance(self.source, str):
            raise NoErrorBar(self.source)
        return self.source


def _mark(predictions: Tensor) -> Tensor:
    """A sample of the values, which changes if members trade places at some points and leave the terms alone."""
    step = max(1, predictions.shape[1] // 64)
    return predictions.detach()[:, ::step].reshape(len(predictions), -1)[:, :256].clone()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Decomposition(PointTerms):
    """An expected loss and its parts, as 0-dim tensors: ``loss == bias + variance + noise + covariance``.

    ``bias`` is in the loss's own units (bias², never its root), and its unbiased estimate can be negative.
    ``covariance`` is 0 unless each member has its own target.
    """

    per_point: PointTerms
    _kind: Kind
    _paired: bool
    _weights: Tensor | None
    _jackknife: Jackknife

    @property
    def noise_known(self) -> bool:
        """If false, the target or the definition cannot tell noise apart: ``noise`` is 0 and ``bias`` includes it."""
        return self._kind.noise_known

    @property
    def stderr(self) -> ErrorBars[Tensor]:
        """Each term's standard error, over both members and points."""
        return self.standard_errors()

    def standard_errors(self, *, over: str = "both") -> ErrorBars[Tensor]:
        """``over`` is the chance to cover: which ``"members"`` were drawn, which ``"points"``, or ``"both"``.

        Raises:
            ValueError: if there are too few members, groups or points, or the input was overwritten.
        """
        found = self._uncertainty(over)
        errors = dict(zip(NAMES, self.loss.new_tensor(found.errors), strict=True))
        return ErrorBars(**errors, too_narrow=found.too_narrow)

    def interval(self, level: float = 0.95, *, over: str = "both") -> ErrorBars[tuple[float, float]]:
        """Each term's ``(low, high)``. It does not cover the choice of pool."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, not {level!r}")
        return intervals(self._uncertainty(over), level, self._kind.signed_variance)

    def _uncertainty(self, over: str) -> Uncertainty:
        if over not in ("both", "members", "points"):
            raise ValueError(f"over must be 'both', 'members' or 'points', not {over!r}")
        terms = as_matrix(vars(self.per_point)).cpu().double()
        weights = torch.ones_like(terms[0]) if self._weights is None else self._weights.detach().cpu().double()
        sums = None if over == "points" else self._jackknife.sums(terms, weights)
        return uncertainty(terms, weights, sums, over != "members", self._kind.signed_variance)

    def as_dict(self, prefix: str = "") -> dict[str, float]:
        """The terms as floats for a logger, under the keys ``prefix + name``."""
        names = NAMES if self._paired else TERMS
        values = torch.stack([getattr(self, name).detach() for name in names]).tolist()
        return {prefix + name: value for name, value in zip(names, values, strict=True)}

    def detach(self) -> Decomposition:
        """A copy outside the autograd graph that keeps no input alive.

        It has error bars over members only if they were asked for before.
        """

        def copies(values: dict[str, Any]) -> dict[str, Any]:
            return {name: value.detach().clone() for name, value in values.items() if isinstance(value, Tensor)}

        source = self._jackknife.source
        if isinstance(source, Inputs):
            source = "detach() let go of the predictions; ask for error bars first, or for over='points'"
        per_point = PointTerms(**copies(vars(self.per_point)))
        return replace(self, **copies(vars(self)), per_point=per_point, _jackknife=Jackknife(source))

    def __repr__(self) -> str:
        (_, loss), *parts = self.as_dict().items()
        caveat = "" if self.noise_known else " (the bias includes the noise)"
        return f"{self._kind.title} loss {loss:.4g} = {' + '.join(f'{n} {v:.4g}' for n, v in parts)}{caveat}"


def average(kind: Kind, terms: Terms, weights: Tensor | None, source: Inputs | MemberSums | str) -> Decomposition:
    """Average the terms over points; ``weights`` is ``(points,)``, on any scale."""
    per_point = {"covariance": torch.zeros_like(terms["loss"]), **terms}
    shares = None if weights is None else (weights / weights.sum()).to(terms["loss"].dtype)
    means = {name: values.mean() if shares is None else (values * shares).sum() for name, values in per_point.items()}
    return Decomposition(
        **means,
        per_point=PointTerms(**per_point),
        _kind=kind,
        _paired="covariance" in terms,
        _weights=weights,
        _jackknife=Jackknife(source),
    )


def compute(prepared: Inputs, weights: Any, validate: bool) -> Decomposition:
    values = inputs.shares_of(weights, prepared.predictions, validate)
    compiled = "a result of compiled code keeps no predictions; use over='points', or call it outside"
    return average(
        prepared.kind, prepared.terms(validate), values, compiled if torch.compiler.is_compiling() else prepared
    )
