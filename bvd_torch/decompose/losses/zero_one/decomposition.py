"""The decompositions of zero-one loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from ... import inputs, targets
from ...predictions import Predictions
from ...prepared import Inputs, RunningMean, Terms
from ...spec import Arguments, LossSpec
from ...stats.groups import group_members
from ...terms import Decomposition, compute
from . import hard, votes
from . import soft as sampled
from .definitions import DEFAULT, kind_of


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
        unbiased: correct for the finite number of members and of repeats.
        validate: false skips the checks that read values, so that nothing waits for the device.

    >>> zero_one(torch.tensor([[0], [0], [1]]), torch.tensor([1]))
    zero-one loss 0.6667 = bias 0.3333 + variance 0.3333 + noise 0 (the bias includes the noise)
    """
    prepared = prepare(
        predictions,
        target,
        soft=soft,
        definition=definition,
        repeats=repeats,
        member_targets=member_targets,
        groups=groups,
        unbiased=unbiased,
        validate=validate,
    )
    return compute(prepared, weights, validate)


def prepare(
    predictions: Any,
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
    name, given = targets.choose(target, repeats, member_targets)
    unbiased, paired = unbiased and definition == DEFAULT, name == "member_targets"
    predictions, given = votes.number_text(predictions, given)
    predictions = inputs.as_tensor(predictions, "predictions")
    truth = targets.read(name, given, predictions, unbiased)
    dtype = inputs.working_dtype(predictions, truth)
    classes = targets.count_classes(predictions) if soft or predictions.ndim == 3 else None
    truth = targets.read_classes(name, truth, classes, validate)
    kind = kind_of(definition, name != "target" or truth.is_floating_point())
    if paired and definition != DEFAULT:
        raise ValueError(f"member_targets is defined for {DEFAULT!r} alone, not for {definition!r}")
    grouping = group_members(groups, len(predictions), unbiased)
    if classes is None:
        classes = _classes_of_votes(predictions, truth, validate)
    elif soft and validate:
        inputs.check_members_finite(predictions)
        inputs.check_probabilities(predictions, "with soft=True, predictions")

    members, labels = len(predictions), 1 if truth.is_floating_point() or paired else truth.shape[1]
    formula: Callable[..., Terms]
    if soft:
        formula = sampled.paired if paired else partial(sampled.fixed, definition)
        cost = (members + labels) * predictions.shape[2]
    else:
        formula = partial(hard.paired, classes) if paired else partial(hard.fixed, definition, classes)
        cost = (8 + labels) * members + hard.table_rows(classes, members) + predictions[0, 0].numel() + truth.shape[1]
    running_mean = RunningMean(lambda member, _: member, partial(sampled.soft_terms, definition, unbiased=unbiased))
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
        compress=partial(hard.votes_of, validate=validate),
    )


def _classes_of_votes(cast: Tensor, truth: Tensor, validate: bool) -> int | None:
    """A bound on the class numbers, where one is known and none is negative."""
    classes = truth.shape[1] if truth.is_floating_point() else None
    if not validate:
        return classes
    inputs.check_members_finite(cast)
    inputs.check_whole(cast, "predictions of shape (members, points) must be whole-number votes")
    low, high = (int(bound) for bound in cast.aminmax())
    if classes is not None:
        if low < 0 or high >= classes:
            votes.refuse_outside(cast, classes)
        return classes
    votes.check_against_labels(low, high, truth)
    return max(high, int(truth.max())) + 1 if low >= 0 and truth.min() >= 0 else None


def _why_not(run: Predictions) -> str | None:
    if run.task != "classification":
        return "zero-one loss needs classes, but this run's task is regression; use squared"
    return None


def _from_run(run: Predictions, options: Mapping[str, Any]) -> tuple[Tensor, Arguments]:
    scores = run.outputs.softmax(-1) if options.get("soft") and run.logits else run.outputs
    return scores, {"target": run.best_target(options)}


SPEC = LossSpec(
    name="zero_one",
    label="zero-one loss",
    function=zero_one,
    prepare=prepare,
    why_not=_why_not,
    from_run=_from_run,
    quadratic=True,
)
