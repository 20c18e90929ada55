"""A checked call of a loss: what its result says of itself, its points, and its evaluation a slice at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from . import inputs
from .stats.groups import Groups, Moments

Terms = dict[str, Tensor]

# What a run's terms are taken over.
FRESH = "over fresh training sets"
GIVEN_POOL = "given this pool"

# Temporaries of this many elements stay in a CPU's cache; a GPU needs larger ones to stay busy.
_CPU_ELEMENTS = 2**21
_GPU_ELEMENTS = 2**26


@dataclass(frozen=True)
class Kind:
    """What a result says of itself.

    Attributes:
        estimator: ``"unbiased"``, ``"plug-in"`` or ``"jackknife"``.
        noise: whether the target lets it be ``"estimated"``, or the caller has ``"given"`` it. It is None where the
            bias includes it, and ``"if positive"`` where a noise of 0 means that the target held plain labels.
        limits: the least and the most that a term can be, where that is not 0 and infinity.
        bregman: whether the variance is a difference of log-partition functions.
        soft: whether members draw their votes from probabilities.
        scope: ``FRESH`` or ``GIVEN_POOL``, where the members' plan is known.
    """

    title: str
    estimator: str
    noise: Literal["estimated", "given", "if positive"] | None = None
    limits: dict[str, tuple[float, float]] = field(default_factory=dict)
    bregman: bool = False
    soft: bool = False
    scope: str | None = None

    @property
    def description(self) -> str:
        return f"{'soft ' * self.soft}{self.title} loss ({self.estimator} estimate)"

    def limits_of(self, term: str) -> tuple[float, float]:
        return self.limits.get(term, (-math.inf if term == "covariance" else 0.0, math.inf))


@dataclass(frozen=True)
class MomentFormula:
    """A formula that needs only the members' moments lets the members arrive one at a time.

    ``values`` gives what to take the moments of, ``(members, points, width)``, and ``terms`` goes on from those.
    """

    values: Callable[[Prepared], Tensor]
    terms: Callable[[Prepared, Moments], Terms]

    def formula(self, part: Prepared) -> Terms:
        return self.terms(part, part.groups.moments(self.values(part)))


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A loss's checked inputs, at all of the points or at some.

    Attributes:
        formula: gives the loss and the variance at each point, in ``dtype``, and any other terms.
        target, noise: they have the points first. ``noise`` is the label's variance, if the caller gave it.
        cost: the temporary elements that a point needs.
        logits: whether a prediction may be -inf.
        from_moments: what ``MemberAccumulator`` uses if there is one. Otherwise it keeps each member's predictions,
            or what ``compress`` makes of them.
        vote_range: the least and greatest vote, where labels have yet to be checked against all the votes.
    """

    kind: Kind
    formula: Callable[[Prepared], Terms]
    predictions: Tensor
    target: Tensor
    groups: Groups
    dtype: torch.dtype
    cost: int
    noise: Tensor | None = None
    logits: bool = False
    from_moments: MomentFormula | None = None
    compress: Callable[[Tensor], Tensor] = torch.clone
    vote_range: tuple[int, int] | None = None

    def select(self, at: slice | Tensor) -> Prepared:
        """Return the inputs at some of the points."""
        noise = None if self.noise is None else self.noise[at]
        predictions = self.predictions[:, at]
        return replace(self, predictions=predictions, target=self.target[at], noise=noise, groups=self.groups.at(at))

    def slices(self, more: int = 1) -> Iterator[slice]:
        """Cut the points into slices whose temporaries fit the budget. ``more`` multiplies the cost."""
        on_cpu = self.predictions.device.type == "cpu"
        budget = _CPU_ELEMENTS if on_cpu else max(_CPU_ELEMENTS, min(_GPU_ELEMENTS, self.predictions.numel() // 16))
        step = max(1, budget // (self.cost * more))
        return (slice(start, start + step) for start in range(0, self.predictions.shape[1], step))

    def terms(self, validate: bool = False) -> Terms:
        """Return each term at every point."""
        points = self.predictions.shape[1]
        whole = torch.compiler.is_compiling() or (torch.is_grad_enabled() and self.predictions.requires_grad)
        if whole or self.cost * points <= _CPU_ELEMENTS:
            terms = complete(self.formula(self))
        else:
            terms = {}
            for at in self.slices():
                for name, values in complete(self.formula(self.select(at))).items():
                    if name not in terms:
                        terms[name] = values.new_empty(points)
                    terms[name][at] = values
        # Every formula passes NaN on, so the predictions need a pass of their own only to name the member.
        if validate and not inputs.is_finite((terms["loss"] + terms["variance"]).sum()):
            inputs.check_members_finite(self.predictions, logits=self.logits)
            check_overflow(terms, self.predictions.detach().amin(0).reshape(points, -1).amin(1).isfinite())
        return terms


def complete(terms: Terms) -> Terms:
    """Add what a formula left out: no noise, and the bias as the remainder."""
    loss = terms["loss"]
    noise = terms["noise"] + torch.zeros_like(loss) if "noise" in terms else torch.zeros_like(loss)
    bias = terms["bias"] if "bias" in terms else loss - terms["variance"] - noise - terms.get("covariance", 0)
    return terms | {"bias": bias, "noise": noise}


def check_overflow(terms: Terms, finite_input: Tensor) -> None:
    """Refuse terms that are not finite, or whose sum is not, at points whose input is finite."""
    matrix = torch.stack(list(terms.values())).detach().where(finite_input, 0)
    if matrix.sum(1).isfinite().all():
        return
    dtype = str(matrix.dtype).removeprefix("torch.")
    point = int(matrix.nan_to_num(torch.inf).abs().amax(0).argmax())
    advice = "rescale the predictions and the target" + ", or pass them as float64" * (dtype == "float32")
    raise ValueError(f"the terms overflow {dtype}, as at point {point}; {advice}")


@dataclass(frozen=True, eq=False)
class Points:
    """What is known of the points beside their terms. Each tensor has the flattened points first.

    Attributes:
        shape: ``(points,)``, or ``(items, ...)`` for dense outputs.
        weights: as the caller gave them, up to scale.
        counted: false where a point has no terms, as it is ignored or has too few members.
        too_few: true where a mask leaves too few members. None without a mask.
        clusters: any whole number for each cluster. None where each point is its own.
        target: by which to tell other points from these. None where each member has its own.
    """

    shape: tuple[int, ...]
    weights: Tensor | None = None
    counted: Tensor | None = None
    too_few: Tensor | None = None
    clusters: Tensor | None = None
    target: Tensor | None = None

    def columns(self) -> dict[str, Tensor]:
        """Return the tensors that there are, by name."""
        return {name: values for name, values in vars(self).items() if isinstance(values, Tensor)}

    def net_weights(self, device: torch.device) -> Tensor:
        """Return each point's weight, which is 0 where it has no terms."""
        weights = torch.ones(math.prod(self.shape), device=device) if self.weights is None else self.weights
        return weights if self.counted is None else weights * self.counted

    def detach(self) -> Points:
        """Return a copy that keeps no input alive, with one number for each point's target."""
        target = None if self.target is None else self.target.detach().reshape(len(self.target), -1)
        if target is not None and target.shape[1] > 1:
            target = target * torch.arange(1, target.shape[1] + 1, dtype=torch.float32, device=target.device).sqrt()
        weights = None if self.weights is None else self.weights.detach().clone()
        return replace(self, weights=weights, target=None if target is None else target.sum(1))
