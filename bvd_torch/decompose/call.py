"""The arguments that every tensor function shares, read once, with pixels or tokens flattened into points."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from . import inputs
from . import inputs as targets
from .spec import LossSpec


@dataclass(frozen=True)
class Layout:
    """``points`` is ``(items, ...)``. ``class_dim`` is an axis of the predictions, which have ``shape``, or None."""

    shape: tuple[int, ...]
    points: tuple[int, ...]
    class_dim: int | None

    @property
    def dense(self) -> bool:
        return len(self.points) > 1

    def predictions(self, values: Tensor) -> Tensor:
        if not self.dense:
            return values
        if self.class_dim is None:
            return values.flatten(1)
        return values.movedim(self.class_dim, -1).flatten(1, -2)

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


TARGETS = ("target", "repeats", "member_targets")
# Every tensor function takes these, in this order. A loss's ``prepare`` sees only those about its members.
_SHARED = ("weights", "groups", "clusters", "mask", "ignore_index", "class_dim", "unbiased", "validate")
_OF_POINTS = (*TARGETS, "weights", "clusters", "mask", "ignore_index", "class_dim")


def shared_options(*values: Any) -> dict[str, Any]:
    """Name the options that every tensor function takes, which are given in the order of its signature."""
    return dict(zip(_SHARED, values, strict=True))


@dataclass(frozen=True, eq=False, kw_only=True)
class Call:
    """A call of a tensor function, with its points along one axis.

    Attributes:
        predictions: ``(members, points[, outputs])``.
        target_name, target: which of ``TARGETS`` was given, and its value with the points first.
        options: the loss's own arguments.
        shape: of the points before they were flattened.
        labelled: false where the target is ``ignore_index``.
        ignored: where each of a point's targets can be ignored by itself, true at those that are.
    """

    predictions: Tensor
    target_name: str
    target: Tensor
    options: Mapping[str, Any]
    shape: tuple[int, ...]
    weights: Tensor | None
    clusters: Tensor | None
    mask: Tensor | None
    labelled: Tensor | None
    ignored: Tensor | None

    @property
    def validate(self) -> bool:
        return bool(self.options.get("validate", True))


def read_call(spec: LossSpec, predictions: Any, arguments: Mapping[str, Any]) -> Call:
    name, target = targets.choose(arguments.get("target"), arguments.get("repeats"), arguments.get("member_targets"))
    options = {key: value for key, value in arguments.items() if key not in _OF_POINTS}
    validate = options.get("validate", True)
    class_dim = arguments.get("class_dim", -1)
    if spec.text:
        predictions, target = targets.number_text(predictions, target, dense=class_dim is None)
    predictions = inputs.as_tensor(predictions, "predictions")
    layout = layout_of(predictions, class_dim)
    predictions = layout.predictions(predictions)
    target = targets.read(name, layout.target(inputs.as_tensor(target, name), name), predictions)
    if not isinstance(options.get("noise"), int | float | None):
        noise = inputs.to_device(inputs.as_tensor(options["noise"], "noise"), predictions.device)
        options["noise"] = layout.per_point(noise, "noise") if noise.ndim else noise
    ignored = _ignored(arguments.get("ignore_index"), target)
    # A loss's neutral outputs are neutral only if nothing converts them first.
    converted = options.get("from_logits") is spec.quadratic or options.get("log_input") is False
    separable = spec.neutral is not None and name == "target" and not converted
    return Call(
        predictions=predictions,
        target_name=name,
        target=target,
        options=options,
        shape=layout.points,
        weights=_weights(arguments.get("weights"), layout, predictions, validate),
        clusters=_clusters(arguments.get("clusters"), layout, predictions, validate),
        mask=_mask(arguments.get("mask"), layout, predictions),
        labelled=None if ignored is None else _labelled(ignored, separable, validate),
        ignored=ignored if ignored is not None and separable and ignored.shape[1] > 1 else None,
    )


def _weights(weights: Any, layout: Layout, predictions: Tensor, validate: bool) -> Tensor | None:
    if weights is None:
        return None
    values = layout.per_point(inputs.as_tensor(weights, "weights"), "weights")
    values = values.to(predictions.device, inputs.working_dtype(predictions, values))
    if validate:
        inputs.check_not_negative(values, "weights")
    return values


def cluster_numbers(clusters: Any, validate: bool) -> Tensor:
    """Turn clusters into whole numbers that name them alike in every batch and process."""
    values = inputs.as_tensor(
        targets.number_each(clusters, "clusters") if targets.is_text(clusters) else clusters, "clusters"
    )
    if validate:
        inputs.check_finite(values, "clusters")
        inputs.check_whole(values, "clusters must be whole numbers or text")
    return values.to(torch.int64, copy=True)


def _clusters(clusters: Any, layout: Layout, predictions: Tensor, validate: bool) -> Tensor | None:
    if clusters is not None:
        return layout.per_point(cluster_numbers(clusters, validate), "clusters").to(predictions.device)
    if layout.dense:
        return layout.per_point(torch.arange(layout.points[0], device=predictions.device), "clusters")
    return None


def _mask(mask: Any, layout: Layout, predictions: Tensor) -> Tensor | None:
    if mask is None:
        return None
    values = inputs.as_tensor(mask, "mask")
    if values.dtype != torch.bool:
        raise ValueError(f"mask must be boolean, and true where a member counts, but has type {values.dtype}")
    return layout.per_point(values, "mask", members=True).to(predictions.device)


def _ignored(ignore_index: Any, target: Tensor) -> Tensor | None:
    if ignore_index is None:
        return None
    if not isinstance(ignore_index, Integral) or isinstance(ignore_index, bool):
        raise ValueError(f"ignore_index must be a whole number, not {ignore_index!r}")
    # In uint8, -100 would equal the label 156.
    return (target if target.is_floating_point() else target.long()).reshape(len(target), -1) == int(ignore_index)


def _labelled(ignored: Tensor, separable: bool, validate: bool) -> Tensor:
    if separable:
        return ~ignored.all(1)
    some = ignored.any(1)
    if validate and ignored.shape[1] > 1 and (at := inputs.first_where(some & ~ignored.all(1))):
        raise ValueError(
            f"here ignore_index must mark a whole point, but it marks only some of the {ignored.shape[1]} targets of "
            f"point {at[0]}; for a label at each pixel or token, with no axis of classes, pass class_dim=None"
        )
    return ~some
