"""Loops over the elements of arrays with any strides: applying a formula, and going along some dimensions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..graph import Shape, View
from .compiler import Int, Reals, Table
from .emit import Variable, loop, when
from .program import Array, Plan, offsets
from .values import Pointer, Value, lanes, splat, sum_of_lanes

# A function of a vector from each input, and then of some numbers, that gives a vector for each output.
Formula = Callable[..., Sequence[Any]]
_SKIP, _STORE, _ADD = range(3)


class Loops(NamedTuple):
    """Three loops over several arrays: through a table of offsets, in ``count`` steps, and along a run of floats."""

    table: Table
    size: Int
    count: Int
    steps: tuple[Int, ...]
    run: Int

    def __call__(self, *starts: Pointer) -> Iterator[list[Pointer]]:
        """Emit the outer two loops, and give the start of each array's run."""
        for row in loop(self.size * len(starts), len(starts)):
            found = [start + self.table[row + place] for place, start in enumerate(starts)]
            for index in loop(self.count):
                yield [start + index * step for start, step in zip(found, self.steps, strict=True)]


@lru_cache(maxsize=256)
def loops_over(shape: Shape, strides: tuple[Shape, ...], run: int, *, joins_run: bool = True) -> Loops:
    """Order the dimensions as they lie in memory, and join those that continue each other in every array."""
    dims = [(size, tuple(own[dim] for own in strides)) for dim, size in enumerate(shape) if size > 1]
    leader = min(range(len(strides)), key=lambda array: sum(not steps[array] for _, steps in dims))
    joined = [(run, (1 if joins_run else -1,) * len(strides))]
    for size, steps in sorted(dims, key=lambda dim: dim[1][leader]):
        inner_size, inner_steps = joined[-1]
        if steps == tuple(inner_size * step for step in inner_steps):
            joined[-1] = size * inner_size, inner_steps
        else:
            joined.append((size, steps))
    count, steps = joined[1] if len(joined) > 1 else (1, (0,) * len(strides))
    outer = joined[:1:-1]
    sizes = tuple(size for size, _ in outer)
    table = np.stack([offsets(sizes, tuple(own[array] for _, own in outer)) for array in range(len(strides))], 1)
    return Loops(table, len(table), count, steps, joined[0][0])


def apply(
    plan: Plan,
    formula: Formula | tuple[Formula, Formula],
    outputs: Sequence[Array | None],
    inputs: Sequence[Array],
    numbers: Sequence[float] = (),
    run: int | None = None,
) -> None:
    """Apply a formula to arrays of one shape. Of a pair of functions, the first is given the second as an argument.

    An output that is None is left out. One that adds may repeat its elements, and so takes a sum. Each
    element is a ``run`` of floats, which by default are the rows.
    """
    arrays = [*inputs, *(inputs[0] if output is None else output for output in outputs)]
    if len({array.shape for array in arrays}) > 1:
        raise ValueError(f"the arrays of a formula must have one shape, not {[array.shape for array in arrays]}")
    loops = loops_over(arrays[0].shape, tuple(array.strides for array in arrays), run or plan.pitch)
    modes = tuple(_SKIP if output is None else _STORE + output.adds for output in outputs)
    plan.add(_apply, formula, loops, tuple(array.data for array in arrays), modes, tuple(map(float, numbers)))


def _apply(
    _: Pointer, formula: Any, loops: Loops, arrays: tuple[Reals, ...], modes: tuple[Int, ...], numbers: tuple[Any, ...]
) -> None:
    function, *given = formula if isinstance(formula, tuple) else [formula]
    for starts in loops(*arrays):
        for at in loop(loops.run, lanes()):
            results = function(*given, *(start.load(at) for start in starts[: -len(modes)]), *numbers)
            for start, mode, result in zip(starts[-len(modes) :], modes, results, strict=False):
                with when(mode > _SKIP):
                    put(start + at, result, mode.equals(_ADD))


def put(place: Pointer, vector: Value, adds: Value) -> None:
    """Store a vector, or add it to what is there."""
    total = Variable(vector)
    with when(adds):
        total.value += place.load()
    place.store(0, total.value)


def same(x: Value) -> tuple[Value]:
    return (x,)


def scaled(x: Value, factor: Value) -> tuple[Value]:
    return (x * factor,)


def product(x: Value, y: Value) -> tuple[Value]:
    return (x * y,)


def pass_gradient(plan: Plan, out: View, view: View | None) -> None:
    """Give a view the gradient of an output, which must not be needed afterwards."""
    if view is not None and plan.wants(view) and not plan.hand_over(out, view):
        apply(plan, same, [plan.gradient_to(view)], [plan.gradient(out)])


def scale_gradient(plan: Plan, out: View, view: View, factors: Array) -> None:
    """Give a view the gradient of an output times some factors, in that gradient's own memory if it can."""
    gradient = plan.gradient(out)
    apply(plan, product, [gradient if plan.hand_over(out, view) else plan.gradient_to(view)], [gradient, factors])


def add_lanes(plan: Plan, out: Array, source: Array, run: int) -> None:
    """Add the sum of each element's ``run`` floats to a weight's gradient of the same shape."""
    plan.add(
        _add_lanes, loops_over(out.shape, (source.strides, out.strides), run, joins_run=False), source.data, out.data
    )


def _add_lanes(_: Pointer, loops: Loops, source: Reals, out: Reals) -> None:
    for run, place in loops(source, out):
        total = Variable(splat(0))
        for at in loop(loops.run, lanes()):
            total.value += run.load(at)
        place[0] += sum_of_lanes(total.value)


class Lines(NamedTuple):
    """Loops for an operation that works along some dimensions, such as a softmax, of several arrays."""

    arrays: tuple[Reals, ...]
    outer: Table
    size: Int
    inner: Table
    length: Int
    pitch: Int

    @classmethod
    def of(cls, plan: Plan, dims: Shape, *arrays: Array) -> Lines:
        """Plan the loops. The first array has the whole shape, and another may have one element along ``dims``."""
        shape = arrays[0].shape
        others = [dim for dim in range(len(shape)) if dim not in dims]
        spread = [array._replace(shape=shape, strides=_spread(array, shape)) for array in arrays]
        outer, inner = (np.stack([array.offsets(part) for array in spread], 1) for part in (others, dims))
        return cls(tuple(array.data for array in arrays), outer, len(outer), inner, len(inner), plan.pitch)

    def __call__(self) -> Iterator[list[Pointer]]:
        """Emit the loop over the lines and the vectors of rows, and give the start of the line in each array."""
        for row in loop(self.size * len(self.arrays), len(self.arrays)):
            found = [start + self.outer[row + place] for place, start in enumerate(self.arrays)]
            for at in loop(self.pitch, lanes()):
                yield [start + at for start in found]

    def along(self, starts: Sequence[Pointer]) -> Iterator[list[Pointer]]:
        """Emit the loop along a line, and give the element of each array."""
        for row in loop(self.length * len(starts), len(starts)):
            yield [start + self.inner[row + place] for place, start in enumerate(starts)]


def _spread(array: Array, shape: Shape) -> Shape:
    if any(size not in (1, wanted) for size, wanted in zip(array.shape, shape, strict=True)):
        raise ValueError(f"an array of shape {array.shape} cannot be broadcast to {shape}")
    return tuple(stride * (size > 1) for size, stride in zip(array.shape, array.strides, strict=True))
