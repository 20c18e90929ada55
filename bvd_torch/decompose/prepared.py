"""A checked call of a decomposition: its points, and its evaluation a slice of them at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from . import inputs
from .stats.groups import Groups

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
        noise_known: whether the target can tell noise from bias.
        signed_variance: whether the definition lets the variance be negative.
        estimate: ``"unbiased"``, ``"plug-in"`` or ``"jackknife"``.
        bregman: whether the variance is a difference of log-partition functions.
        soft: whether members draw their votes from probabilities.
        noise_given: whether the caller stated the noise, so that it is no estimate.
        noise_if_positive: whether a noise of 0 means that the target held plain labels.
        limits: the least and the most that a term can be, where that is not 0 and infinity.
        scope: ``FRESH`` or ``GIVEN_POOL``, where the members' plan is known.
    """

    title: str
    noise_known: bool
    signed_variance: bool = False
    estimate: str = "unbiased"
    bregman: bool = False
    soft: bool = False
    noise_given: bool = False
    noise_if_positive: bool = False
    limits: dict[str, tuple[float, float]] = field(default_factory=dict)
    scope: str | None = None

    @property
    def description(self) -> str:
        return f"{'soft ' * self.soft}{self.title} loss ({self.estimate} estimate)"

    def limits_of(self, term: str) -> tuple[float, float]:
        signed = term == "covariance" or (term == "variance" and self.signed_variance)
        return self.limits.get(term, (-math.inf if signed else 0.0, math.inf))


@dataclass(frozen=True)
class RunningMean:
    """A formula that needs only the members' moments, so that they can arrive one at a time.

    ``summarize(predictions, *truth)`` turns one member's float64 predictions into ``(points, values)``, and
    ``terms(moments, *truth)`` gives the terms from the moments of those.
    """

    summarize: Callable[..., Tensor]
    terms: Callable[..., Terms]


@dataclass(frozen=True)
class Inputs:
    """``formula(groups, dtype, predictions, *truth)`` gives the terms at some of the points.

    Each of ``truth`` has the points first. ``cost`` is the temporary elements that a point needs.

    ``MemberAccumulator`` keeps a ``running_mean`` if there is one. Otherwise it keeps each member's predictions,
    or what ``compress`` makes of them.

    ``vote_range`` is the least and greatest vote, where labels have yet to be checked against all the votes.
    """

    kind: Kind
    formula: Callable[..., Terms]
    predictions: Tensor
    truth: tuple[Tensor, ...]
    groups: Groups
    dtype: torch.dtype
    cost: int
    logits: bool = False
    running_mean: RunningMean | None = None
    compress: Callable[[Tensor], Tensor] = torch.clone
    vote_range: tuple[int, int] | None = None

    def select(self, points: slice | Tensor) -> Inputs:
        truth = tuple(values[points] for values in self.truth)
        return replace(self, predictions=self.predictions[:, points], truth=truth, groups=self.groups.at(points))

    def slices(self, more: int = 1) -> Iterator[slice]:
        """Cut the points into slices whose temporaries fit the budget. ``more`` multiplies the cost."""
        on_cpu = self.predictions.device.type == "cpu"
        budget = _CPU_ELEMENTS if on_cpu else max(_CPU_ELEMENTS, min(_GPU_ELEMENTS, self.predictions.numel() // 16))
        step = max(1, budget // (self.cost * more))
        return (slice(start, start + step) for start in range(0, self.predictions.shape[1], step))

    def terms(self, validate: bool = False) -> Terms:
        """Return each term at every point."""
        whole = torch.compiler.is_compiling() or (torch.is_grad_enabled() and self.predictions.requires_grad)
        if whole or self.cost * self.predictions.shape[1] <= _CPU_ELEMENTS:
            terms = complete(self.formula(self.groups, self.dtype, self.predictions, *self.truth))
        else:
            terms = {}
            for at in self.slices():
                part = self.select(at)
                for name, values in complete(
                    self.formula(part.groups, self.dtype, part.predictions, *part.truth)
                ).items():
                    if name not in terms:
                        terms[name] = values.new_empty(self.predictions.shape[1])
                    terms[name][at] = values
        # Every formula passes NaN on, so the predictions need a pass of their own only to name the member.
        if validate and not inputs.is_finite((terms["loss"] + terms["variance"]).sum()):
            inputs.check_members_finite(self.predictions, logits=self.logits)
            least = self.predictions.detach().amin(0).reshape(self.predictions.shape[1], -1).amin(1)
            check_overflow(terms, least.isfinite())
        return terms


def check_overflow(terms: Terms, finite_input: Tensor) -> None:
    """Refuse terms that are not finite, or whose sum is not, at points whose input is finite."""
    matrix = torch.stack(list(terms.values())).detach().where(finite_input, 0)
    if matrix.sum(1).isfinite().all():
        return
    dtype = str(matrix.dtype).removeprefix("torch.")
    point = int(matrix.nan_to_num(torch.inf).abs().amax(0).argmax())
    advice = "rescale the predictions and the target" + ", or pass them as float64" * (dtype == "float32")
    raise ValueError(f"the terms overflow {dtype}, as at point {point}; {advice}")


def complete(terms: Terms) -> Terms:
    """Add what a formula left out: no noise, and the bias as the remainder."""
    loss = terms["loss"]
    noise = terms["noise"] + torch.zeros_like(loss) if "noise" in terms else torch.zeros_like(loss)
    bias = terms["bias"] if "bias" in terms else loss - terms["variance"] - noise - terms.get("covariance", 0)
    return terms | {"bias": bias, "noise": noise}


@dataclass(frozen=True, eq=False, kw_only=True)
class Points:
    """Each tensor has the flattened points first.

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

    def net_weights(self) -> Tensor | None:
        """Return the weights, with 0 where a point has no terms."""
        if self.counted is None:
            return self.weights
        return self.counted.float() if self.weights is None else self.weights * self.counted

    def detach(self) -> Points:
        """Return a copy that keeps no input alive."""
        return replace(
            self,
            weights=None if self.weights is None else self.weights.detach(),
            target=None if self.target is None else signature(self.target),
        )

    def select(self, index: Tensor) -> Points:
        def pick(values: Tensor | None) -> Tensor | None:
            return None if values is None else values[index]

        return Points(
            shape=(len(index),),
            weights=pick(self.weights),
            counted=pick(self.counted),
            too_few=pick(self.too_few),
            clusters=pick(self.clusters),
            target=pick(self.target),
        )


def signature(target: Tensor) -> Tensor:
    """Reduce a target to one number for each point: the target, or a weighted sum of several."""
    rows = target.detach().reshape(len(target), -1)
    if rows.shape[1] == 1:
        return rows[:, 0].clone()
    return (rows * torch.arange(1, rows.shape[1] + 1, dtype=torch.float32, device=rows.device).sqrt()).sum(1)
