"""The decompositions of zero-one loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import inputs
from .. import inputs as targets
from ..call import shared_options
from ..compute import decompose
from ..prepared import Inputs, RunningMean, Terms
from ..spec import Arguments, LossSpec, Predictions
from ..stats.groups import Groups, Moments, group_members, moments, one_hot, squared_norm
from ..terms import Decomposition
from . import hard_votes
from .hard_votes import DEFAULT, Modes, kind_of, terms_of
from .squared import paired_terms


def zero_one(
    predictions: Any,
    target: Any = None,
    *,
    soft: bool = False,
    definition: str = "kohavi-wolpert",
    repeats: Any = None,
    member_targets: Any = None,
    weights: Any = None,
    groups: Any = None,
    clusters: Any = None,
    mask: Any = None,
    ignore_index: int | None = None,
    class_dim: int | None = -1,
    unbiased: bool = True,
    validate: bool = True,
) -> Decomposition:
    """Split zero-one loss, by default as Kohavi and Wolpert (1996) do.

    With p the distribution of the members' votes at a point and f that of its class:
    ``loss = 1 − Σ p·f``, ``bias = ½ Σ (f − p)²``, ``variance = ½ (1 − Σ p²)``, ``noise = ½ (1 − Σ f²)``.
    The unbiased estimator moves ``½ Σ s² / N`` from bias to variance, s² being the sample variance of
    the N members' outputs for a class.

    Args:
        predictions: votes ``(members, points)``, or scores ``(members, points, classes)`` whose argmax
            (the first, in a tie) is the vote.
        target: labels ``(points,)``, or the true class distribution ``(points, classes)``.
        soft: the scores are probabilities, and each member draws its vote from them. Differentiable.
        definition: ``"kohavi-wolpert"``, or one of the plug-in estimates ``"domingos"``, ``"james"``,
            ``"kong-dietterich"``, ``"breiman"`` and ``"webb"``, on which ``unbiased`` does not act.
        repeats: in place of ``target``, k independent labels a point, ``(points, k)``.
        member_targets: in place of ``target``, a label for each member, ``(members, points)``.
        weights: P(x), ``(points,)``, on any scale.
        groups: each member's group, ``(members,)``; the variance is then estimated within groups.
        clusters: each point's cluster, ``(points,)``; error bars then treat a cluster as one draw.
        mask: boolean ``(members, points)``, false where a member does not count.
        ignore_index: a target value that marks a point to leave out.
        class_dim: for dense predictions ``(members, items, ...)``, their axis of classes, or None if they
            have none. The other axes are points, and each item is a cluster.
        unbiased: correct for the finite number of members and of repeats.
        validate: false skips the checks that read values, so that nothing waits for the device.

    >>> zero_one(torch.tensor([[0], [0], [1]]), torch.tensor([1]))
    zero-one loss 0.6667 = bias 0.3333 + variance 0.3333 + noise 0 (the bias includes the noise)
    """
    shared = shared_options(weights, groups, clusters, mask, ignore_index, class_dim, unbiased, validate)
    own = {"soft": soft, "definition": definition, "repeats": repeats, "member_targets": member_targets}
    return decompose(SPEC, predictions, target=target, **own, **shared)


def prepare(
    predictions: Tensor,
    target: Any = None,
    *,
    soft: bool = False,
    definition: str = DEFAULT,
    repeats: Any = None,
    member_targets: Any = None,
    groups: Any = None,
    unbiased: bool = True,
    validate: bool = True,
) -> Inputs:
    name, truth = targets.choose(target, repeats, member_targets)
    unbiased = unbiased and definition == DEFAULT
    paired = name == "member_targets"
    targets.check_repeats(repeats, unbiased)
    dtype = inputs.working_dtype(predictions, truth)
    classes = targets.count_classes(predictions) if soft or predictions.ndim == 3 else None
    truth = targets.read_classes(name, truth, classes, validate)
    kind = kind_of(definition, name != "target" or truth.is_floating_point(), unbiased, soft)
    if paired and definition != DEFAULT:
        raise ValueError(f"member_targets is defined for {DEFAULT!r} alone, not for {definition!r}")
    grouping = group_members(groups, len(predictions), unbiased)
    vote_range = None
    if classes is None:
        classes, vote_range = _read_votes(predictions, truth, validate)
    elif soft and validate:
        inputs.check_members_finite(predictions)
        inputs.check_probabilities(predictions, "with soft=True, predictions")

    members = len(predictions)
    labels = 1 if truth.is_floating_point() or paired else truth.shape[1]
    formula: Callable[..., Terms]
    if soft:
        formula = _soft_paired if paired else partial(_soft_fixed, definition)
        cost = (members + labels) * predictions.shape[2]
    else:
        formula = partial(hard_votes.paired, classes) if paired else partial(hard_votes.fixed, definition, classes)
        cost = (
            (8 + labels) * members
            + hard_votes.table_rows(classes, members)
            + predictions[0, 0].numel()
            + truth.shape[1]
        )
    running_mean = RunningMean(_summarize, partial(_soft_terms, definition, unbiased=unbiased))
    return Inputs(
        kind=kind,
        formula=formula,
        predictions=predictions,
        truth=(truth,),
        groups=grouping,
        dtype=dtype,
        cost=cost,
        logits=predictions.ndim == 3 and not soft,
        running_mean=running_mean if soft else None,
        compress=partial(hard_votes.votes_of, validate=validate),
        vote_range=vote_range,
    )


def _read_votes(cast: Tensor, truth: Tensor, validate: bool) -> tuple[int | None, tuple[int, int] | None]:
    """Return a bound on the class numbers if one is known and none is negative, and the range of the votes."""
    classes = truth.shape[1] if truth.is_floating_point() else None
    if not validate:
        return classes, None
    inputs.check_members_finite(cast)
    inputs.check_whole(cast, "predictions of shape (members, points) must be whole-number votes")
    low, high = (int(bound) for bound in cast.aminmax())
    if classes is not None:
        if low < 0 or high >= classes:
            targets.refuse_outside(cast, classes)
        return classes, None
    bound = max(high, int(truth.max())) + 1 if low >= 0 and truth.min() >= 0 else None
    return bound, (low, high)


def _why_not(run: Predictions) -> str | None:
    if run.task != "classification" and run.output != "binary_logits":
        return "zero-one loss needs classes, but this run's task is regression; use squared"
    return None


def _from_run(run: Predictions, options: Mapping[str, Any]) -> tuple[Tensor, Arguments]:
    scores = run.scores()
    if options.get("soft") and run.output in ("logits", "binary_logits"):
        run.check_logits(options)
        scores = scores.softmax(-1)
    target = run.best_target(options)
    if target is not None and run.output == "binary_logits":
        target = run.expected_values()
        if target.is_floating_point() and ((target > 0) & (target < 1)).any():
            both = torch.stack([1 - target, target], -1)
            ignored = torch.zeros_like(both, dtype=torch.bool) | (target[..., None] == run.ignore_index)
            target = both.where(~ignored, target[..., None])
    return scores, {"target": target}


def _soft_terms(definition: str, h: Moments, truth: Tensor, unbiased: bool) -> Terms:
    """Compute the terms of drawn votes. ``truth`` is labels ``(points, k)`` or a distribution ``(points, classes)``."""
    p = h.mean
    f = truth.to(p.dtype) if truth.is_floating_point() else one_hot(truth, p.shape[-1], p.dtype).mean(1)
    loss = 1 - (p * f).sum(-1)
    if definition == DEFAULT:
        variance = (_own_draw(h) + h.variance) / 2
        return {"loss": loss, "variance": variance, "noise": hard_votes.impurity(truth, p.dtype, unbiased) / 2}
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
    """Return the mean of 1 − ‖h‖²: how much a vote varies through a member's own draw."""
    return 1 - squared_norm(h.mean) - h.plug_in


def _shares(tied: Tensor, like: Tensor) -> Tensor:
    return tied.to(like.dtype) / tied.sum(-1, keepdim=True)


def _summarize(member: Tensor, truth: Tensor) -> Tensor:
    return member


def _soft_fixed(definition: str, groups: Groups, dtype: torch.dtype, part: Tensor, truth: Tensor) -> Terms:
    return _soft_terms(definition, moments(part.to(dtype), groups), truth, groups.unbiased)


def _soft_paired(groups: Groups, dtype: torch.dtype, part: Tensor, truth: Tensor) -> Terms:
    h = part.to(dtype)
    terms = paired_terms(h, truth, groups)
    own = _own_draw(moments(h, groups))
    return {name: (values + own if name in ("loss", "variance") else values) / 2 for name, values in terms.items()}


SPEC = LossSpec(
    name="zero_one",
    label="zero-one loss",
    function=zero_one,
    prepare=prepare,
    why_not=_why_not,
    from_run=_from_run,
    quadratic=True,
    text=True,
    running_losses=hard_votes.running_losses,
)
