"""Dense outputs ``(members, items, ..., classes)``, such as pixels or tokens, as flat points."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from numbers import Integral
from typing import Any

from torch import Tensor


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
        """``member_targets`` stacks targets along its first axis, and ``repeats`` along its second."""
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
        """From a value for each point or each item; with ``members``, a row of those for each member."""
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
