"""Kohavi and Wolpert's decomposition of zero-one loss."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import inputs, votes
from .groups import Groups, group_members
from .moments import as_rows, by_slices, error_and_spread
from .terms import Decomposition, PointTerms, average


def zero_one(
    predictions: Any,
    target: Any,
    *,
    soft: bool = False,
    definition: str = "kohavi-wolpert",
    weights: Any = None,
    groups: Any = None,
    unbiased: bool = True,
    validate: bool = True,
) -> Decomposition:
    """Split zero-one loss as Kohavi and Wolpert (1996) do.

    With p the distribution of the members' votes at a point and f that of its class:
    ``loss = 1 − Σ p·f``, ``bias = ½ Σ (f − p)²``, ``variance = ½ (1 − Σ p²)``, ``noise = ½ (1 − Σ f²)``.
    The unbiased estimator moves ``½ Σ s² / N`` from bias to variance, s² being the sample variance of
    the N members' outputs for a class.

    Args:
        predictions: votes ``(members, points)``, or scores ``(members, points, classes)`` whose argmax
            (the first, in a tie) is the vote.
        target: labels ``(points,)``, or the true class distribution ``(points, classes)``.
        soft: the scores are probabilities, and each member draws its vote from them.
        definition: ``"kohavi-wolpert"``.
        weights: P(x), ``(points,)``, on any scale.
        groups: each member's group, ``(members,)``; the spread is then estimated within groups.
        unbiased: correct for the finite number of members.
        validate: false skips the checks that read values, so that nothing waits for the device.

    >>> zero_one(torch.tensor([[0], [0], [1]]), torch.tensor([1]))
    zero-one loss 0.6667 = bias 0.3333 + variance 0.3333 + noise 0 (the bias includes the noise)
    """
    if definition != "kohavi-wolpert":
        raise ValueError(f"definition must be 'kohavi-wolpert', not {definition!r}")
    predictions, target = votes.number_text(predictions, target)
    predictions = inputs.as_tensor(predictions, "predictions")
    target = inputs.as_tensor(target, "target").to(predictions.device)
    inputs.check_shapes(predictions, target)
    if target.shape[1:] == (1,):
        target = target[:, 0]
    classes = _count_classes(predictions, target, soft)
    grouping = group_members(groups, predictions, unbiased)
    if validate:
        _check_values(predictions, target, classes, soft)
    if target.ndim == 1:
        target = target.long()
    dtype = inputs.working_dtype(predictions, target)

    if soft:
        loss, variance = _soft(predictions, target, grouping, dtype)
    else:
        if classes is None and validate:
            low, high = predictions.aminmax()
            classes = int(high) + 1 if low >= 0 else None
        loss, variance = _hard(predictions, target, classes, grouping, dtype)
    known = target.ndim == 2
    noise = (1 - target.to(dtype).square().sum(1)) / 2 if known else torch.zeros_like(loss)
    per_point = PointTerms(loss, loss - variance - noise, variance, noise)
    return average("zero-one", per_point, inputs.point_weights(weights, predictions, validate), known)


def _soft(scores: Tensor, target: Tensor, groups: Groups, dtype: torch.dtype) -> tuple[Tensor, ...]:
    members, _, classes = scores.shape

    def compute(part: Tensor, truth: Tensor) -> tuple[Tensor, ...]:
        part, truth = part.to(dtype), as_rows(truth, classes, dtype)
        _, _, between = error_and_spread(part, truth, groups)
        # A vote varies through each member's own draw, and between members.
        own = 1 - part.square().mean(0).sum(-1)
        return 1 - (part.mean(0) * truth).sum(-1), (own + between) / 2

    return by_slices(compute, scores, target, cost=members * classes)


def _hard(
    predictions: Tensor, target: Tensor, classes: int | None, groups: Groups, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    def scatter(cast: Tensor) -> Tensor:
        """Σ‖h − h̄‖² of the one-hot votes."""
        return (len(cast) ** 2 - votes.agreeing_pairs(cast, classes)).to(dtype) / len(cast)

    def compute(part: Tensor, truth: Tensor) -> tuple[Tensor, ...]:
        top, cast = part.detach().max(-1) if part.ndim == 3 else (part.detach(), part.long())
        if truth.ndim == 1:
            loss = (cast != truth).sum(0).to(dtype) / len(cast)
        else:
            loss = 1 - truth.to(dtype).gather(1, cast.T).mean(1)
        variance = groups.spread(scatter, cast, scatter(cast)) / 2
        if not top.is_floating_point():
            return loss, variance
        # Unchecked input: a NaN must show in the result, not pass as a vote.
        sound = top.isfinite().all(0)
        return loss.where(sound, torch.nan), variance.where(sound, torch.nan)

    members = len(predictions)
    return by_slices(compute, predictions, target, cost=members + votes.table_size(classes, members))


def _count_classes(predictions: Tensor, target: Tensor, soft: bool) -> int | None:
    """The number of classes, where a shape gives it."""
    shape = tuple(predictions.shape)
    if predictions.ndim == 2:
        if soft:
            raise ValueError(f"soft=True needs probabilities (members, points, classes), not shape {shape}")
        return target.shape[1] if target.ndim == 2 else None
    if shape[2] < 2:
        raise ValueError(
            f"scores need a column for each of at least 2 classes, but have shape {shape}. Pass votes "
            "(members, points), such as logits[..., 0] > 0"
        )
    if target.ndim == 2 and target.shape[1] != shape[2]:
        raise ValueError(f"target has {target.shape[1]} classes but predictions have {shape[2]} (shape {shape})")
    return shape[2]


def _check_values(predictions: Tensor, target: Tensor, classes: int | None, soft: bool) -> None:
    scores = predictions.ndim == 3
    inputs.check_members_finite(predictions, logits=scores)
    inputs.check_finite(target, "target")
    if soft:
        inputs.check_probabilities(predictions, "with soft=True, predictions")
    if not scores:
        votes.check_whole(predictions, "predictions of shape (members, points) must be whole-number votes")
    if target.ndim == 2:
        inputs.check_probabilities(target, "a target of shape (points, classes)")
        if not scores:
            votes.check_against_distribution(predictions.long(), target.shape[1])
        return
    votes.check_whole(target, "a target of shape (points,) must be whole-number labels")
    if classes is None:
        votes.check_against_labels(predictions, target.long())
    else:
        inputs.check_labels(target.long(), classes)
