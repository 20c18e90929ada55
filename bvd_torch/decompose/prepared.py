"""A checked call of a decomposition, and its evaluation a slice of points at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from . import inputs
from .stats.groups import Groups

Terms = dict[str, Tensor]

# Temporaries of this many elements stay in a CPU's cache; a GPU needs larger ones to stay busy.
_CPU_ELEMENTS = 2**21
_GPU_ELEMENTS = 2**26


@dataclass(frozen=True)
class Kind:
    """What a result says of itself. ``signed_variance`` is true where a definition lets it be negative."""

    title: str
    noise_known: bool
    signed_variance: bool = False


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

    def slices(self, more: int = 1) -> Iterator[slice]:
        """``more`` multiplies the cost."""
        on_cpu = self.predictions.device.type == "cpu"
        budget = _CPU_ELEMENTS if on_cpu else max(_CPU_ELEMENTS, min(_GPU_ELEMENTS, self.predictions.numel() // 16))
        step = max(1, budget // (self.cost * more))
        return (slice(start, start + step) for start in range(0, self.predictions.shape[1], step))

    def terms(self, validate: bool = False) -> Terms:
        """Each term at every point."""
        if torch.compiler.is_compiling() or (torch.is_grad_enabled() and self.predictions.requires_grad):
            terms = complete(self.formula(self.groups, self.dtype, self.predictions, *self.truth))
        else:
            terms = {}
            for at in self.slices():
                part = self.formula(self.groups, self.dtype, self.predictions[:, at], *(t[at] for t in self.truth))
                for name, values in complete(part).items():
                    if name not in terms:
                        terms[name] = values.new_empty(self.predictions.shape[1])
                    terms[name][at] = values
        # Every formula passes NaN on, so the predictions need a pass of their own only to name the member.
        if validate and not (terms["loss"] + terms["variance"]).isfinite().all():
            inputs.check_members_finite(self.predictions, logits=self.logits)
        return terms


def complete(terms: Terms) -> Terms:
    """Add what a formula left out: no noise, and the bias as the remainder."""
    loss = terms["loss"]
    noise = terms["noise"] + torch.zeros_like(loss) if "noise" in terms else torch.zeros_like(loss)
    bias = terms["bias"] if "bias" in terms else loss - terms["variance"] - noise - terms.get("covariance", 0)
    return terms | {"bias": bias, "noise": noise}
