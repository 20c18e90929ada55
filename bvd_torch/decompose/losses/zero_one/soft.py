"""Zero-one loss for members that draw their votes from probabilities."""

from __future__ import annotations

import torch
from torch import Tensor

from ...prepared import Terms
from ...stats.groups import Groups
from ...stats.moments import Moments, moments, one_hot, squared_norm
from ..squared import paired_terms
from .definitions import DEFAULT, Modes, terms_of
from .hard import impurity


def soft_terms(definition: str, h: Moments, truth: Tensor, unbiased: bool) -> Terms:
    """``truth`` is labels ``(points, k)`` or a distribution ``(points, classes)``."""
    p = h.mean
    f = truth.to(p.dtype) if truth.is_floating_point() else one_hot(truth, p.shape[-1], p.dtype).mean(1)
    loss = 1 - (p * f).sum(-1)
    if definition == DEFAULT:
        variance = (_own_draw(h) + h.variance) / 2
        return {"loss": loss, "variance": variance, "noise": impurity(truth, p.dtype, unbiased) / 2}
    # Means that are equal on paper can differ in their last digits.
    m = _shares(p >= p.amax(-1, keepdim=True) - 8 * torch.finfo(p.dtype).eps, p)
    s = _shares(f == f.amax(-1, True), p)
    modes = Modes(
        loss=loss,
        p_m=(p * m).sum(-1),
        p_s=(p * s).sum(-1),
        f_m=(f * m).sum(-1),
        f_s=f.amax(-1),
        same=(m * s).sum(-1),
    )
    return terms_of(definition, modes)


def _own_draw(h: Moments) -> Tensor:
    """The mean of 1 − ‖h‖²: how much a vote varies through a member's own draw."""
    return 1 - squared_norm(h.mean) - h.plug_in


def _shares(tied: Tensor, like: Tensor) -> Tensor:
    return tied.to(like.dtype) / tied.sum(-1, keepdim=True)


def summarize(member: Tensor, truth: Tensor) -> Tensor:
    return member


def fixed(definition: str, groups: Groups, dtype: torch.dtype, part: Tensor, truth: Tensor) -> Terms:
    return soft_terms(definition, moments(part.to(dtype), groups), truth, groups.unbiased)


def paired(groups: Groups, dtype: torch.dtype, part: Tensor, truth: Tensor) -> Terms:
    h = part.to(dtype)
    terms = paired_terms(h, truth, groups)
    own = _own_draw(moments(h, groups))
    return {name: (values + own if name in ("loss", "variance") else values) / 2 for name, values in terms.items()}
