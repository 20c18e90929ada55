"""What the operations share: making their operands ready, and finishing their results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..cpu.compiler import Reals
from ..cpu.elementwise import Loops, add_lanes, apply, loops_over, pass_gradient, same
from ..cpu.emit import loop
from ..cpu.program import Array, Plan
from ..cpu.values import Pointer, Value, lanes, splat, where
from ..graph import Op, Shape, View
from ..tracing import Tracer, refuse


@dataclass(frozen=True)
class Spread(Op):
    """Gives every row its own copy of a weight."""

    weight: View

    def forward(self, plan: Plan) -> None:
        weight, out = plan[self.weight], plan[self.out]
        loops = loops_over(out.shape, (out.strides, weight.strides), plan.pitch, joins_run=False)
        plan.add(_spread, loops, out.data, weight.data)

    def backward(self, plan: Plan) -> None:
        add_lanes(plan, plan.gradient_to(self.weight), plan.gradient(self.out), plan.pitch)


def _spread(_: Pointer, loops: Loops, out: Reals, weight: Reals) -> None:
    for run, value in loops(out, weight):
        vector = splat(value[0])
        for at in loop(loops.run, lanes()):
            run.store(at, vector)


@dataclass(frozen=True)
class Copy(Op):
    x: View

    def forward(self, plan: Plan) -> None:
        apply(plan, same, [plan[self.out]], [plan[self.x]])

    def backward(self, plan: Plan) -> None:
        pass_gradient(plan, self.out, self.x)


@dataclass(frozen=True)
class Detach(Copy):
    passes_gradient = False

    @classmethod
    def of(cls, tracer: Tracer, operand: Any) -> Detach:
        x = in_lanes(tracer, operand)
        return cls(tracer.new_like(x)._replace(dtype=x.dtype), x)


def in_lanes(tracer: Tracer, operand: Any) -> View:
    """Find the view of a tensor or number that has a value for each row."""
    view = operand if isinstance(operand, View) else tracer.view(operand, collapses=True)
    if not view.storage.is_weight:
        return view
    once = view.without_repeats()
    if once not in tracer.memo:
        tracer.memo[once] = tracer.add(Spread(tracer.new(once.shape), once))
    return tracer.memo[once].expand(view.shape)._replace(dtype=view.dtype)


def copied(tracer: Tracer, view: View, order: Sequence[int] | None = None) -> View:
    view = in_lanes(tracer, view)
    return tracer.add(Copy(tracer.new(view.shape, view, order), view))._replace(dtype=view.dtype)


def by_row(tracer: Tracer, operand: Any) -> View:
    """Find a view in the lanes. A tensor that was expanded to the batch's size is taken to have the batch there.

    That is never wrong, as it is the same all along that dimension. The last is more likely one of features.
    """
    view = in_lanes(tracer, operand)
    for dim, size in enumerate(view.shape[:-1]) if view.axis is None else ():
        if size == tracer.batch > 1 and not view.strides[dim]:
            return view.narrow(dim, 0, 1)._replace(axis=dim)
    return view


def distinct(tracer: Tracer, operand: Any) -> View:
    """Find a view in the lanes that repeats no element, so that each has a gradient of its own."""
    view = by_row(tracer, operand)
    return copied(tracer, view) if view.repeats else view


def aligned(tracer: Tracer, operands: Sequence[Any]) -> list[View]:
    """Give the operands one number of dimensions, and the batch in the same one."""
    views = [in_lanes(tracer, operand) for operand in operands]
    rank = max(len(view.shape) for view in views)
    views = [view.expand((1,) * (rank - len(view.shape)) + view.shape) for view in views]
    places = {(view.axis, view.inner, view.shape[view.axis]) for view in views if view.axis is not None}
    if len(places) > 1:
        refuse("combining different rows of the batch")
    for axis, inner, size in places:
        for place, view in enumerate(views):
            if view.axis is None and view.strides[axis]:
                refuse("a constant that differs between the rows of the batch")
            shape = (*view.shape[:axis], size, *view.shape[axis + 1 :])
            views[place] = view._replace(shape=shape, axis=axis, inner=inner)
    return views


def broadcast(tracer: Tracer, operands: Sequence[Any]) -> list[View]:
    views = aligned(tracer, operands)
    shape = [max(sizes) for sizes in zip(*(view.shape for view in views), strict=True)]
    return [view.expand(shape) for view in views]


def dims_of(view: View, dims: int | Sequence[int], what: str) -> Shape:
    """Count dimensions from the front, and refuse the batch's."""
    found = tuple(dim % len(view.shape) for dim in ([dims] if isinstance(dims, int) else dims))
    if view.axis in found:
        refuse(f"{what} across the rows of the batch")
    return found


def per_axis(value: int | Sequence[int], count: int) -> Shape:
    """Read a setting that torch takes once for all axes, or for each."""
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * (count // len(values))


@dataclass(frozen=True)
class WithEpilogue(Op):
    """An operation that can add a skip connection and apply a ReLU before it stores its result.

    ``skip`` lies in memory as ``out`` does.
    """

    skip: View | None = field(default=None, kw_only=True)
    relu: bool = field(default=False, kw_only=True)

    def gradient_before_relu(self, plan: Plan) -> Array:
        gradient = plan.gradient(self.out)
        if self.relu:
            apply(plan, _gated, [gradient], [gradient, plan[self.out]])
        return gradient


def _gated(gradient: Value, y: Value) -> tuple[Value]:
    return (where(y <= 0, 0, gradient),)
