"""From the arguments of a tensor function to its ``Decomposition``."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import inputs
from .call import Call, read_call
from .prepared import FRESH, GIVEN_POOL, Inputs, Points, Terms
from .spec import LossSpec
from .terms import Decomposition, average

T = TypeVar("T")
_COMPILED = "a result of compiled code keeps no predictions; use over='points', or call it outside"


def decompose(spec: LossSpec, predictions: Any, *, scope: str | None = None, **arguments: Any) -> Decomposition:
    """Do what every tensor function does. ``arguments`` are its target, the shared options and its own.

    A run also passes the ``scope`` of its plan.
    """
    return compute(spec, read_call(spec, predictions, arguments), scope)


def compute(spec: LossSpec, call: Call, scope: str | None = None) -> Decomposition:
    prepared, points, terms = evaluate(spec, call, whole=True)
    source = _COMPILED if torch.compiler.is_compiling() else prepared
    if scope == FRESH and prepared.groups.partition is not None and not prepared.groups.unbiased:
        scope = GIVEN_POOL  # a plug-in estimate compares members of different cuts, which overlap
    return average(replace(prepared.kind, scope=scope), terms, points, source, call.validate)


def evaluate(spec: LossSpec, call: Call, *, whole: bool = False) -> tuple[Inputs, Points, Terms]:
    """Compute the terms at each point. Only the ``whole`` of them can show that votes and labels are coded alike."""

    def attempt(call: Call) -> tuple[Inputs, Points, Terms]:
        prepared, points = prepare(spec, call)
        if whole and prepared.vote_range is not None:
            inputs.check_against_labels(*prepared.vote_range, prepared.truth[0])
        return prepared, points, prepared.terms(call.validate)

    return retry_without_zero_weights(attempt, call)


def retry_without_zero_weights(work: Callable[[Call], T], call: Call) -> T:
    """Do the work, and if some input is invalid, do it again with the points of weight 0 ignored."""
    try:
        return work(call)
    except ValueError:
        if call.weights is None or not call.validate or call.weights.all():
            raise
    weighted = call.weights > 0
    return work(replace(call, labelled=weighted if call.labelled is None else weighted & call.labelled))


def prepare(spec: LossSpec, call: Call, *, stand_ins: bool = False) -> tuple[Inputs, Points]:
    """Check the loss's inputs. With ``stand_ins`` the predictions have only a shape, and are left as they are."""
    call = _neutralize(spec, call, stand_ins)
    counted = call.labelled
    if call.mask is not None:
        counted = call.mask.any(0) if counted is None else counted & call.mask.any(0)
    filled = _fill(call, counted, stand_ins) if counted is not None else _without_nan_targets(call)
    prepared = spec.prepare(filled.predictions, **{call.target_name: filled.target}, **filled.options)
    too_few = None
    if call.mask is not None and counted is not None:
        groups = replace(prepared.groups, mask=call.mask | ~counted)
        prepared = replace(prepared, groups=groups)
        enough = (call.mask.sum(0) >= min(2, groups.members)) & (
            groups.degrees(call.mask.new_ones((), dtype=torch.int64)) > 0
        )
        too_few = ~enough if call.labelled is None else ~enough & call.labelled
        counted = counted & enough
    points = Points(
        shape=call.shape,
        weights=call.weights,
        counted=counted,
        too_few=too_few,
        clusters=call.clusters,
        target=None if call.target_name == "member_targets" else prepared.truth[0],
    )
    return prepared, points


def _neutralize(spec: LossSpec, call: Call, stand_ins: bool) -> Call:
    """Overwrite a point's ignored targets, and their outputs, with values that add nothing to any term."""
    if call.ignored is None or spec.neutral is None:
        return call
    target, outputs = spec.neutral
    predictions = call.predictions
    # Predictions of another shape are left for the loss to refuse.
    if not stand_ins and predictions.shape[2:] == (len(outputs) * call.ignored.shape[1],):
        parts = zip(predictions.chunk(len(outputs), -1), outputs, strict=True)
        predictions = torch.cat([part.masked_fill(call.ignored, value) for part, value in parts], -1)
    return replace(call, predictions=predictions, target=call.target.masked_fill(call.ignored, target))


def _fill(call: Call, counted: Tensor, stand_ins: bool) -> Call:
    """Overwrite what does not count with copies of what does, so that any loss finds valid input everywhere.

    Selecting the rest would give shapes that depend on values, and so wait for the device.
    """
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
    if call.validate and not anything:
        options["validate"] = False
    if call.target_name == "member_targets":
        target = members_filled(call.target.transpose(0, 1)).transpose(0, 1)
    else:
        target = points_filled(call.target)
    predictions = call.predictions if stand_ins else members_filled(call.predictions)
    return replace(call, predictions=predictions, target=target, options=options)


def _without_nan_targets(call: Call) -> Call:
    """Replace missing targets at points of weight 0. Unchecked, they would reach the gradient as 0 times NaN."""
    if call.weights is None or call.validate or not call.target.is_floating_point():
        return call
    weighted = (call.weights > 0).view(-1, *[1] * (call.target.ndim - 1))
    return replace(call, target=call.target.where(weighted, call.target.nan_to_num(0.0, 0.0, 0.0)))
