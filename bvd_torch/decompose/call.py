"""One call of a tensor function, from its arguments to its ``Decomposition``.

``read_call`` checks the shapes, and flattens pixels or tokens into points. ``fill`` overwrites what does not count.
``prepare`` has the loss check the values and pick its formula. ``compute`` evaluates that, and averages the terms.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from . import inputs
from .prepared import FRESH, GIVEN_POOL, Points, Prepared, Terms
from .spec import LossSpec
from .stats.groups import group_members
from .terms import Decomposition, average

T = TypeVar("T")
_COMPILED = "a result of compiled code keeps no predictions; use over='points', or call it outside torch.compile"
TARGETS = ("target", "repeats", "member_targets")


@dataclass(frozen=True, eq=False)
class Shared:
    """The options that every tensor function takes, in the order of its signature."""

    weights: Any = None
    groups: Any = None
    clusters: Any = None
    mask: Any = None
    ignore_index: int | None = None
    class_dim: int | None = -1
    unbiased: bool = True
    validate: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Call:
    """A call of a tensor function, with its points along one axis.

    Attributes:
        predictions: ``(members, points[, outputs])``.
        target_name, target: which of ``TARGETS`` was given, and its value. That has the points first, and then any
            repeats or members.
        options: the loss's own, such as ``from_logits``.
        points: they are ``counted`` unless their target is ``ignore_index``.
    """

    spec: LossSpec
    predictions: Tensor
    target_name: str
    target: Tensor
    options: dict[str, Any]
    points: Points
    mask: Tensor | None
    groups: Any
    unbiased: bool
    validate: bool

    def counted(self) -> Tensor | None:
        """Tell which points have a target and a member that counts. None means all."""
        if self.mask is None:
            return self.points.counted
        return self.mask.any(0) if self.points.counted is None else self.mask.any(0) & self.points.counted

    def check_repeats(self, unbiased: bool) -> None:
        if self.target_name == "repeats" and self.target.shape[1] < 1 + unbiased:
            raise ValueError(f"repeats needs at least {1 + unbiased} labels a point, but has {self.target.shape[1]}")


def read_call(spec: LossSpec, predictions: Any, shared: Shared, **options: Any) -> Call:
    """Read a call, and check its shapes. ``options`` are its target and the loss's own options."""
    given = {name: value for name in TARGETS if (value := options.pop(name, None)) is not None}
    if len(given) != 1:  # which one is meant is never guessed from a shape
        raise ValueError(f"give one of target, repeats and member_targets, not {' and '.join(given) or 'none'}")
    [(name, target)] = given.items()
    if spec.text and inputs.is_text(predictions) and inputs.is_text(target):
        if shared.class_dim is not None and (shape := np.asarray(predictions, dtype=object).shape)[2:]:
            raise ValueError(f"text must be votes (members, points), but has shape {shape}")
        predictions, target = inputs.number_text(predictions), inputs.number_text(target)
    predictions = inputs.as_tensor(predictions, "predictions")
    layout = layout_of(predictions, shared.class_dim)
    predictions = layout.predictions(predictions)
    target = _points_first(name, layout.target(inputs.as_tensor(target, name), name), predictions)
    if not isinstance(options.get("noise"), int | float | None):
        noise = inputs.to_device(inputs.as_tensor(options["noise"], "noise"), predictions.device)
        options["noise"] = layout.per_point(noise, "noise") if noise.ndim else noise
    counted = None
    if shared.ignore_index is not None:
        neutral = spec.neutral if name == "target" and not spec.converts(options) else None
        predictions, target, counted = _ignore(predictions, target, neutral, shared)
    weights = _weights(shared, layout, predictions)
    return Call(
        spec=spec,
        predictions=predictions,
        target_name=name,
        target=target,
        options=options,
        points=Points(layout.points, weights, counted, clusters=_clusters(shared, layout, predictions.device)),
        mask=_mask(shared, layout, predictions.device),
        groups=shared.groups,
        unbiased=bool(shared.unbiased),
        validate=bool(shared.validate),
    )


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
    if call.mask is None:
        return prepared, points
    counted = call.counted()
    assert counted is not None
    groups = replace(prepared.groups, mask=call.mask | ~counted)
    members = call.mask.sum(0)
    enough = (members >= min(2, groups.members)) & (groups.degrees(members) > 0)
    too_few = ~enough if points.counted is None else ~enough & points.counted
    return replace(prepared, groups=groups), replace(points, counted=counted & enough, too_few=too_few)


def decompose(
    spec: LossSpec, predictions: Any, target: Any, *, groups: Any, scope: str | None, **options: Any
) -> Decomposition:
    """Call a tensor function on members whose plan is known, and note the plan's ``scope`` in the result."""
    terms = spec.function(predictions, target, groups=groups, **options)
    if scope == FRESH and terms.estimator == "plug-in" and group_members(groups, len(predictions), False).partition:
        scope = GIVEN_POOL  # a plug-in estimate compares members of different cuts, which overlap
    return replace(terms, _kind=replace(terms._kind, scope=scope))


@dataclass(frozen=True)
class Layout:
    """Predictions of this ``shape`` have ``points`` of shape ``(items, ...)``, and outputs along any ``class_dim``."""

    shape: tuple[int, ...]
    points: tuple[int, ...]
    class_dim: int | None

    @property
    def dense(self) -> bool:
        return len(self.points) > 1

    def predictions(self, values: Tensor) -> Tensor:
        """Flatten the predictions to ``(members, points[, outputs])``, and refuse empty or complex ones."""
        if self.dense:
            values = values.flatten(1) if self.class_dim is None else values.movedim(self.class_dim, -1).flatten(1, -2)
        for size, axis in zip(values.shape, ("members", "points", "outputs"), strict=False):
            if size == 0:
                raise ValueError(f"predictions have no {axis} (shape {self.shape})")
        if values.is_complex():
            raise ValueError(f"predictions must be real, not {values.dtype}")
        return values

    def target(self, values: Tensor, name: str) -> Tensor:
        """Flatten a target's points. ``member_targets`` stacks targets along axis 0, and ``repeats`` along axis 1."""
        if not self.dense:
            return values
        stacked = values[None] if name == "target" or values.ndim < 2 else values
        stacked = stacked.transpose(0, 1) if name == "repeats" else stacked
        if stacked.ndim == len(self.points) + 2:
            stacked = stacked.movedim(-1 if self.class_dim is None else self.class_dim, -1)
        if stacked.ndim > len(self.points) + 2 or stacked.shape[1 : len(self.points) + 1] != self.points:
            raise ValueError(
                f"predictions of shape {self.shape} with class_dim={self.class_dim} have points {self.points}, but "
                f"{name} has shape {tuple(values.shape)}; class_dim is the axis of classes or outputs, or None"
            )
        flat = stacked.flatten(1, len(self.points))
        return flat[0] if name == "target" else flat.transpose(0, 1) if name == "repeats" else flat

    def per_point(self, values: Tensor, name: str, *, members: bool = False) -> Tensor:
        """Flatten a value for each point or each item. With ``members``, each member has a row of those."""
        lead = self.shape[:1] if members else ()
        if values.shape == (*lead, *self.points):
            return values.flatten(len(lead))
        if values.shape in ((*lead, self.points[0]), (*lead, self.points[0], 1)):
            return values.reshape(*lead, -1, 1).expand(*lead, -1, prod(self.points[1:])).flatten(len(lead))
        rule = f"one value for each of {self.points[0]} points"
        if self.dense or members:
            shapes = dict.fromkeys([(*lead, self.points[0]), (*lead, *self.points)])
            rule = f"shape {' or '.join(map(str, shapes))}"
        raise ValueError(f"{name} must have {rule}, not {tuple(values.shape)}")


def layout_of(predictions: Tensor, class_dim: Any) -> Layout:
    """Tell the axes of points from that of classes or outputs."""
    shape = tuple(predictions.shape)
    if len(shape) < 2:
        raise ValueError(f"predictions must be (members, points) or (members, points, outputs), but have shape {shape}")
    if class_dim is None or (len(shape) == 2 and class_dim == -1):
        return Layout(shape, shape[1:], None)
    if not isinstance(class_dim, Integral) or int(class_dim) not in (*range(2 - len(shape), 0), *range(2, len(shape))):
        raise ValueError(
            f"class_dim must be None or an axis of predictions {shape} after the members (0) and the items (1), "
            f"not {class_dim!r}"
        )
    axis = int(class_dim) % len(shape)
    return Layout(shape, shape[1:axis] + shape[axis + 1 :], axis)


def _points_first(name: str, target: Tensor, predictions: Tensor) -> Tensor:
    """Check a flat target's shape, and put its points first."""
    target = inputs.to_device(target, predictions.device)
    shape = tuple(predictions.shape)
    if target.is_complex():
        raise ValueError(f"{name} must be real, not {target.dtype}")
    if name == "member_targets":
        if target.ndim > 3 or target.shape[:2] != shape[:2]:
            raise ValueError(f"member_targets must be (members, points), {shape[:2]}, not {tuple(target.shape)}")
        return target.transpose(0, 1)
    if target.ndim not in ((1, 2) if name == "target" else (2, 3)):
        layout = "(points,) or (points, outputs)" if name == "target" else "(points, labels)"
        raise ValueError(f"{name} must be {layout}, but has shape {tuple(target.shape)}")
    if len(target) != shape[1]:
        raise ValueError(
            f"{name} has {len(target)} points but predictions have {shape[1]} (shape {shape}); predictions must be "
            "(members, points, ...)"
        )
    return target


def _ignore(
    predictions: Tensor, target: Tensor, neutral: tuple[float, ...] | None, shared: Shared
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply ``ignore_index``, and return the predictions, the target and the points that still count.

    Only a loss with ``neutral`` values can ignore some of a point's targets, and count the others.
    """
    if not isinstance(shared.ignore_index, Integral) or isinstance(shared.ignore_index, bool):
        raise ValueError(f"ignore_index must be a whole number, not {shared.ignore_index!r}")
    wide = target if target.is_floating_point() else target.long()  # in uint8, -100 would equal the label 156
    ignored = wide.reshape(len(target), -1) == int(shared.ignore_index)
    width = ignored.shape[1]
    if neutral is None or width == 1:
        if shared.validate and width > 1 and (at := inputs.first_where(ignored.any(1) & ~ignored.all(1))):
            raise ValueError(
                f"under this loss and these options ignore_index must mark a whole point, but it marks only some of "
                f"the {width} targets of point {at[0]}; for a label at each pixel or token, with no axis of classes, "
                "pass class_dim=None"
            )
        return predictions, target, ~ignored.any(1)
    neutral_target, *outputs = neutral
    if predictions.shape[2:] == (len(outputs) * width,):  # any other shape is left for the loss to refuse
        parts = zip(predictions.chunk(len(outputs), -1), outputs, strict=True)
        predictions = torch.cat([part.masked_fill(ignored, value) for part, value in parts], -1)
    return predictions, target.masked_fill(ignored, neutral_target), ~ignored.all(1)


def _weights(shared: Shared, layout: Layout, predictions: Tensor) -> Tensor | None:
    if shared.weights is None:
        return None
    values = layout.per_point(inputs.as_tensor(shared.weights, "weights"), "weights")
    values = values.to(predictions.device, inputs.working_dtype(predictions, values))
    if shared.validate:
        inputs.check_not_negative(values, "weights")
    return values


def cluster_numbers(clusters: Any, validate: bool) -> Tensor:
    """Turn clusters into whole numbers that name them alike in every batch and process."""
    clusters = inputs.number_text(clusters, "clusters") if inputs.is_text(clusters) else clusters
    values = inputs.as_tensor(clusters, "clusters")
    if validate:
        inputs.check_finite(values, "clusters")
        inputs.check_whole(values, "clusters must be whole numbers or text")
    return values.to(torch.int64, copy=True)


def _clusters(shared: Shared, layout: Layout, device: torch.device) -> Tensor | None:
    if shared.clusters is not None:
        return layout.per_point(cluster_numbers(shared.clusters, shared.validate), "clusters").to(device)
    return layout.per_point(torch.arange(layout.points[0], device=device), "clusters") if layout.dense else None


def _mask(shared: Shared, layout: Layout, device: torch.device) -> Tensor | None:
    if shared.mask is None:
        return None
    values = inputs.as_tensor(shared.mask, "mask")
    if values.dtype != torch.bool:
        raise ValueError(f"mask must be boolean, and true where a member counts, but has type {values.dtype}")
    return layout.per_point(values, "mask", members=True).to(device)
