"""The arguments that every tensor function shares, read once and flattened."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from . import inputs, targets, votes
from .dense import Layout, layout_of

TARGETS = ("target", "repeats", "member_targets")
# Those of every loss, with their defaults. A loss's ``prepare`` never sees them.
SHARED = {"weights": None, "clusters": None, "mask": None, "ignore_index": None, "class_dim": -1}


@dataclass(frozen=True, eq=False, kw_only=True)
class Call:
    """A call of a tensor function, with its points along one axis.

    Attributes:
        predictions: ``(members, points[, outputs])``.
        target_name, target: which of ``TARGETS`` was given, and its value with the points first.
        options: the loss's own arguments.
        shape: of the points before they were flattened.
        labelled: false where the target is ``ignore_index``.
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

    @property
    def validate(self) -> bool:
        return bool(self.options.get("validate", True))


def read_call(predictions: Any, arguments: Mapping[str, Any], *, text: bool) -> Call:
    """``text`` allows votes and labels that are strings."""
    name, target = targets.choose(arguments.get("target"), arguments.get("repeats"), arguments.get("member_targets"))
    options = {key: value for key, value in arguments.items() if key not in SHARED and key not in TARGETS}
    validate = options.get("validate", True)
    class_dim = arguments.get("class_dim", -1)
    if text:
        predictions, target = votes.number_text(predictions, target, dense=class_dim is None)
    predictions = inputs.as_tensor(predictions, "predictions")
    layout = layout_of(predictions, class_dim)
    predictions = layout.predictions(predictions)
    target = targets.read(name, layout.target(inputs.as_tensor(target, name), name), predictions)
    if not isinstance(options.get("noise"), int | float | None):
        noise = inputs.to_device(inputs.as_tensor(options["noise"], "noise"), predictions.device)
        options["noise"] = layout.per_point(noise, "noise") if noise.ndim else noise
    return Call(
        predictions=predictions,
        target_name=name,
        target=target,
        options=options,
        shape=layout.points,
        weights=_weights(arguments.get("weights"), layout, predictions, validate),
        clusters=_clusters(arguments.get("clusters"), layout, predictions, validate),
        mask=_mask(arguments.get("mask"), layout, predictions),
        labelled=_labelled(arguments.get("ignore_index"), target, validate),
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
    """Whole numbers that name a cluster alike in every batch and process."""
    values = inputs.as_tensor(
        votes.number_each(clusters, "clusters") if votes.is_text(clusters) else clusters, "clusters"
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


def _labelled(ignore_index: Any, target: Tensor, validate: bool) -> Tensor | None:
    if ignore_index is None:
        return None
    if not isinstance(ignore_index, Integral) or isinstance(ignore_index, bool):
        raise ValueError(f"ignore_index must be a whole number, not {ignore_index!r}")
    # In uint8, -100 would equal the label 156.
    ignored = (target if target.is_floating_point() else target.long()).reshape(len(target), -1) == int(ignore_index)
    some = ignored.any(1)
    if validate and ignored.shape[1] > 1 and (at := inputs.first_where(some & ~ignored.all(1))):
        raise ValueError(
            f"ignore_index leaves out whole points, but only some of the {ignored.shape[1]} targets of point {at[0]} "
            f"are {ignore_index}; with class_dim=None each output is a point of its own"
        )
    return ~some
