"""The decompositions of zero-one loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._utils.arguments import check_choice
from ..._utils.choices import DEFINITIONS
from .. import inputs
from ..call import Call, Shared, compute, read_call
from ..classwise import one_hot, squared_norm
from ..prepared import Kind, MomentFormula, Prepared, Terms
from ..spec import FromRun, LossSpec, Predictions, class_zero, register
from ..stats.groups import Moments, group_members
from ..terms import Decomposition
from . import hard_votes
from .hard_votes import DEFAULT, Modes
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
    shared = Shared(weights, groups, clusters, mask, ignore_index, class_dim, unbiased, validate)
    targets = {"target": target, "repeats": repeats, "member_targets": member_targets}
    return compute(read_call(ZERO_ONE, predictions, shared, **targets, soft=soft, definition=definition))


def _prepare(call: Call, soft: bool = False, definition: str = DEFAULT) -> Prepared:
    check_choice(definition, "definition", DEFINITIONS)
    predictions = call.predictions
    unbiased = call.unbiased and definition == DEFAULT
    call.check_repeats(unbiased)
    classes = inputs.count_classes(predictions) if soft or predictions.ndim == 3 else None
    target = inputs.read_classes(call.target_name, call.target, classes, call.validate)
    paired = call.target_name == "member_targets"
    if paired and definition != DEFAULT:
        raise ValueError(f"member_targets is defined for {DEFAULT!r} alone, not for {definition!r}")
    members = len(predictions)
    groups = group_members(call.groups, members, unbiased)
    vote_range = None
    if classes is None:
        classes, vote_range = _read_votes(predictions, target, call.validate)
    elif soft and call.validate:
        inputs.check_members_finite(predictions)
        inputs.check_probabilities(predictions, "with soft=True, predictions")

    labels = 1 if target.is_floating_point() or paired else target.shape[1]
    from_moments = MomentFormula(_probabilities, partial(_soft_terms, definition))
    formula: Callable[[Prepared], Terms]
    if soft:
        formula = _soft_paired_terms if paired else from_moments.formula
        cost = (members + labels) * predictions.shape[2]
    else:
        formula = partial(hard_votes.terms, definition, classes, paired)
        cost = (8 + labels) * members + hard_votes.table_rows(classes, members)
        cost += predictions[0, 0].numel() + target.shape[1]
    return Prepared(
        kind=_kind(definition, call.target_name != "target" or target.is_floating_point(), unbiased, bool(soft)),
        formula=formula,
        predictions=predictions,
        target=target,
        groups=groups,
        dtype=inputs.working_dtype(predictions, call.target),
        cost=cost,
        logits=predictions.ndim == 3 and not soft,
        from_moments=from_moments if soft else None,
        compress=partial(hard_votes.votes_of, validate=call.validate),
        vote_range=vote_range,
    )


def _kind(definition: str, target_shows_noise: bool, unbiased: bool, soft: bool) -> Kind:
    most = 0.5 if definition == DEFAULT else 1.0
    limits = {
        "loss": (0.0, 1.0),
        "bias": (0.0, 1.0),
        "variance": (-1.0 if definition in ("domingos", "james", "kong-dietterich") else 0.0, most),
        "noise": (-1.0 if definition == "domingos" else 0.0, most),
        "covariance": (-1.0, 1.0),
    }
    return Kind(
        "zero-one" if definition == DEFAULT else f"zero-one ({definition})",
        "unbiased" if unbiased else "plug-in",
        noise="estimated" if target_shows_noise and definition not in ("kong-dietterich", "webb") else None,
        limits=limits,
        soft=soft,
    )


def _read_votes(votes: Tensor, target: Tensor, validate: bool) -> tuple[int | None, tuple[int, int] | None]:
    """Return a bound on the class numbers if one is known and none is negative, and the range of the votes."""
    classes = target.shape[1] if target.is_floating_point() else None
    if not validate:
        return classes, None
    inputs.check_members_finite(votes)
    inputs.check_whole(votes, "predictions of shape (members, points) must be whole-number votes")
    low, high = (int(bound) for bound in votes.aminmax())
    if classes is None:
        return max(high, int(target.max())) + 1 if low >= 0 and target.min() >= 0 else None, (low, high)
    if (low < 0 or high >= classes) and (at := inputs.first_where((votes < 0) | (votes >= classes))):
        raise ValueError(
            f"votes must be class numbers from 0 to {classes - 1}, as the target has {classes} classes, "
            f"but member {at[0]} votes {votes[at].item()} at point {at[1]}"
        )
    return classes, None


def _probabilities(part: Prepared) -> Tensor:
    return part.predictions.to(part.dtype)


def _soft_terms(definition: str, part: Prepared, h: Moments) -> Terms:
    """Compute the terms of drawn votes. The target is labels ``(points, k)`` or a distribution."""
    p, target = h.mean, part.target
    f = target.to(p.dtype) if target.is_floating_point() else one_hot(target, p.shape[-1], p.dtype).mean(1)
    loss = 1 - (p * f).sum(-1)
    if definition == DEFAULT:
        return {"loss": loss, "variance": (_own_draw(h) + h.variance) / 2, "noise": hard_votes.noise(part)}

    def shares(tied: Tensor) -> Tensor:
        return tied.to(p.dtype) / tied.sum(-1, keepdim=True)

    # Means that are equal on paper can differ in their last digits.
    m = shares(p >= p.amax(-1, keepdim=True) - 8 * torch.finfo(p.dtype).eps)
    s = shares(f == f.amax(-1, keepdim=True))
    modes = Modes(
        loss, p_m=(p * m).sum(-1), p_s=(p * s).sum(-1), f_m=(f * m).sum(-1), f_s=f.amax(-1), same=(m * s).sum(-1)
    )
    return modes.terms(definition)


def _soft_paired_terms(part: Prepared) -> Terms:
    own = _own_draw(part.groups.moments(_probabilities(part)))
    terms = paired_terms(part)
    return {name: (values + own if name in ("loss", "variance") else values) / 2 for name, values in terms.items()}


def _own_draw(h: Moments) -> Tensor:
    """Return the mean of 1 − ‖h‖²: how much a vote varies through a member's own draw."""
    return 1 - squared_norm(h.mean) - h.plug_in


def _why_not(run: Predictions) -> str | None:
    if run.task != "classification" and run.output != "binary_logits":
        return "zero-one loss needs classes, but this run's task is regression; use squared"
    return None


def _from_run(run: Predictions, options: Mapping[str, Any]) -> FromRun:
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


ZERO_ONE = LossSpec(
    function=zero_one,
    label="zero-one loss",
    prepare=_prepare,
    why_not=_why_not,
    from_run=_from_run,
    placeholder_target=class_zero,
    running_losses=hard_votes.running_losses,
    quadratic=True,
    text=True,
)
register(ZERO_ONE)
