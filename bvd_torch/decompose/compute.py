"""From a call of a tensor function to its ``Decomposition``, past the points and members that do not count."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import inputs
from .call import Call
from .prepared import FRESH, GIVEN_POOL, Points, Prepared, Terms
from .spec import LossSpec
from .stats.groups import group_members
from .terms import Decomposition, average

T = TypeVar("T")
_COMPILED = "a result of compiled code keeps no predictions; use over='points', or call it outside"


def decompose(
    spec: LossSpec, predictions: Any, target: Any, *, groups: Any, scope: str | None, **options: Any
) -> Decomposition:
    """Call a tensor function on members whose plan is known, and note the plan's ``scope`` in the result."""
    terms = spec.function(predictions, target, groups=groups, **options)
    if scope == FRESH and terms.estimator == "plug-in" and group_members(groups, len(predictions), False).partition:
        scope = GIVEN_POOL  # a plug-in estimate compares members of different cuts, which overlap
    return replace(terms, _kind=replace(terms._kind, scope=scope))


def compute(call: Call) -> Decomposition:
    """Do what every tensor function does, once its call is read."""
    prepared, points, terms = evaluate(call, whole=True)
    source = _COMPILED if torch.compiler.is_compiling() else prepared
    return average(prepared.kind, terms, points, source, call.validate)


def evaluate(call: Call, *, whole: bool = False) -> tuple[Prepared, Points, Terms]:
    """Compute the terms at each point. Only the ``whole`` of them can show that votes and labels are coded alike."""

    def attempt(call: Call) -> tuple[Prepared, Points, Terms]:
        prepared, points = prepare(fill(call))
        if whole and prepared.vote_range is not None:
            inputs.check_same_coding(*prepared.vote_range, prepared.target)
        return prepared, points, prepared.terms(call.validate)

    return retry_without_zero_weights(attempt, call)


def retry_without_zero_weights(work: Callable[[Call], T], call: Call) -> T:
    """Do the work, and if some input is invalid, do it again with the points of weight 0 ignored."""
    weights, counted = call.points.weights, call.points.counted
    try:
        return work(call)
    except ValueError:
        if weights is None or not call.validate or weights.all():
            raise
    counted = weights > 0 if counted is None else counted & (weights > 0)
    return work(replace(call, points=replace(call.points, counted=counted)))


def fill(call: Call) -> Call:
    """Overwrite what does not count with copies of what does, so that any loss finds valid input everywhere.

    Selecting the rest would give shapes that depend on values, and so wait for the device.
    """
    counted = call.counted()
    if counted is None:
        return _without_nan_targets(call)
    places = torch.arange(len(counted), device=counted.device)
    donors = places.where(counted, 0).cummax(0).values.maximum(counted.byte().argmax())
    visible = counted[None] if call.mask is None else call.mask & counted
    donor_members = visible.byte().argmax(0)[donors]
    anything = counted.any()

    def members_filled(values: Tensor) -> Tensor:
        copies = values.detach()[donor_members, donors].where(anything, values.new_zeros(()))
        return values.where(visible.view(*visible.shape, *[1] * (values.ndim - 2)), copies)

    def points_filled(values: Tensor) -> Tensor:
        return values[donors].where(anything, values.new_zeros(()))

    options = dict(call.options)
    if isinstance(options.get("noise"), Tensor) and options["noise"].ndim:
        options["noise"] = points_filled(options["noise"])
    if call.target_name == "member_targets":
        target = members_filled(call.target.transpose(0, 1)).transpose(0, 1)
    else:
        target = points_filled(call.target)
    validate = call.validate and bool(anything)
    return replace(
        call, predictions=members_filled(call.predictions), target=target, options=options, validate=validate
    )


def _without_nan_targets(call: Call) -> Call:
    """Replace missing targets at points of weight 0. Unchecked, they would reach the gradient as 0 times NaN."""
    if call.points.weights is None or call.validate or not call.target.is_floating_point():
        return call
    weighted = (call.points.weights > 0).view(-1, *[1] * (call.target.ndim - 1))
    return replace(call, target=call.target.where(weighted, call.target.nan_to_num(0.0, 0.0, 0.0)))


def prepare(call: Call) -> tuple[Prepared, Points]:
    """Have the loss check a filled call, and leave out the points at which the mask leaves too few members."""
    prepared = call.spec.prepare(call, **call.options)
    points = replace(call.points, target=None if call.target_name == "member_targets" else prepared.target)
    if call.mask is None or (counted := call.counted()) is None:
        return prepared, points
    groups = replace(prepared.groups, mask=call.mask | ~counted)
    members = call.mask.sum(0)
    enough = (members >= min(2, groups.members)) & (groups.degrees(members) > 0)
    too_few = ~enough if points.counted is None else ~enough & points.counted
    return replace(prepared, groups=groups), replace(points, counted=counted & enough, too_few=too_few)
