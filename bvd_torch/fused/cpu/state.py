"""A member's state: where its weights and their moments lie, and the optimizer's update of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from torch import Tensor

from ..coefficients import Coefficients
from ..graph import Graph, Shape, View
from ..kernel import Recipe
from .compiler import Address, Int, Real, Reals, Table
from .emit import Variable, cases, loop, when
from .program import STEP, Array, Buffer, Call, Plan, round_up
from .values import Pointer, Target, at_most, intrinsic, lanes, splat, sum_of_lanes, where


class Layout:
    """The weights lie end to end, padded with zeros. The first ``changing`` floats then follow again for each moment.

    A weight gets the strides that its operations would like, if they all read the whole of it and agree.
    """

    def __init__(self, graphs: Iterable[Graph], written: Collection[str], recipe: Recipe, target: Target) -> None:
        self.recipe = recipe
        self.target = target
        self.moments = 2 if recipe.optimizer == "adam" else 1
        wishes: dict[str, set[tuple[View, Shape | None]]] = defaultdict(set)
        for op in (op for graph in graphs for op in graph.ops):
            strides = op.laid_out(target.lanes)
            for view in op.inputs:
                if view.storage.is_weight:
                    wishes[str(view.storage.name)].add((view, strides.get(view)))
        self.rearranged: dict[str, View] = {}
        self.ranges: dict[str, range] = {}
        self.size = self.changing = 0
        changes = {*recipe.group_of, *written}
        for name in sorted(wishes, key=lambda name: name not in changes):
            (view, wished), *others = wishes[name]
            size = view.storage.size
            if wished is not None and not others and view.is_contiguous:
                self.rearranged[name] = view._replace(strides=wished)
                size = max(length * stride for length, stride in zip(view.shape, wished, strict=True))
            self.ranges[name] = range(self.size, self.size + round_up(size, target.line))
            self.size = self.ranges[name].stop
            self.changing = self.size if name in changes else self.changing
        self._state = Buffer(start=0, in_state=True)
        self._gradients = Buffer(start=0)

    def address(self, offset: int, *, gradient: bool = False) -> Address:
        return Address(self._gradients if gradient else self._state, offset)

    def array(self, view: View, *, gradient: bool = False) -> Array:
        name = str(view.storage.name)
        start = self.address(self.ranges[name].start + view.offset, gradient=gradient)
        return Array(start, view.shape, self.rearranged.get(name, view).strides, gradient)

    def tensor(self, flat: Tensor, name: str, shape: Sequence[int]) -> Tensor:
        """Find a live view ``(members, *shape)`` of a weight in ``flat``, which is ``(members, size)``."""
        own = flat[:, self.ranges[name].start :]
        if view := self.rearranged.get(name):
            own = own.as_strided((len(flat), *view.shape), (flat.stride(0), *view.strides))
        else:
            own = own[:, : int(np.prod(shape))]
        return own.view(len(flat), *shape)


def update(plan: Plan, group: int, start: int, count: int, gradients: Address, scale: Address | None = None) -> None:
    """Plan the update of ``count`` floats of the state. Gradients that steps add to are set back to zero."""
    layout = plan.layout
    options = layout.recipe.optimizer == "adam", gradients.buffer is layout.address(0, gradient=True).buffer
    where_to = layout.address(start), layout.size, layout.changing, count
    plan.add(_update, *where_to, gradients, group, layout.recipe.group_count, *options, scale or gradients, bool(scale))


def _update(
    words: Pointer,
    weights: Reals,
    to_first_moment: Int,
    to_second_moment: Int,
    count: Int,
    gradients: Reals,
    group: Int,
    groups: Int,
    adam: Int,
    clears: Int,
    scale_at: Reals,
    scales: Int,
) -> None:
    call = Call.at(words)
    fields = len(Coefficients._fields)
    c = Coefficients._make(call.coefficients[(call.cursor[STEP] * groups + group) * fields + i] for i in range(fields))
    scale = where(scales > 0, scale_at[0], 1)
    first_moments = weights + to_first_moment
    second_moments = first_moments + to_second_moment
    for is_adam in cases(adam, [False, True]):
        for at in loop(count, lanes()):
            p = weights.load(at)
            g = gradients.load(at) * scale + c.decay * p
            with when(clears > 0):
                gradients.store(at, splat(0))
            m = c.beta1 * first_moments.load(at) + c.gain1 * g
            first_moments.store(at, m)
            if is_adam:
                v = c.beta2 * second_moments.load(at) + c.gain2 * g * g
                second_moments.store(at, v)
                weights.store(at, c.shrink * p - c.moment_rate * m / (c.correction * intrinsic("sqrt", v) + c.eps))
            else:
                weights.store(at, p - c.grad_rate * g - c.moment_rate * m)


def update_all(plan: Plan) -> None:
    """Plan the end of a step: clip the gradients, update the weights that have one, and average the weights."""
    layout = plan.layout
    recipe = layout.recipe
    pieces: list[list[int]] = []  # a start, a stop and a group
    for name, own in layout.ranges.items():
        if name in plan.reached - plan.updated:
            if pieces and pieces[-1][1:] == [own.start, recipe.group_of[name]]:
                pieces[-1][1] = own.stop
            else:
                pieces.append([own.start, own.stop, recipe.group_of[name]])
    scale = None
    if recipe.clip_norm is not None:
        scale = plan.scratch(1)
        table = np.array(pieces, np.int64)
        plan.add(_clip, scale, layout.address(0, gradient=True), table, len(pieces), float(recipe.clip_norm))
    for start, stop, group in pieces:
        update(plan, group, start, stop - start, layout.address(start, gradient=True), scale)
    if recipe.ema is not None:
        plan.add(_average, layout.address(0), layout.changing, 1.0 - recipe.ema)


def _clip(_: Pointer, scale: Reals, gradients: Reals, pieces: Table, count: Int, most: Real) -> None:
    squares = Variable(splat(0))
    for row in loop(3 * count, 3):
        for at in loop(pieces[row + 1], lanes(), start=pieces[row]):
            squares.value += gradients.load(at) * gradients.load(at)
    scale[0] = at_most(most / (intrinsic("sqrt", sum_of_lanes(squares.value)) + 1e-6), 1)


def _average(words: Pointer, weights: Reals, count: Int, rate: Real) -> None:
    """Emit the update of the weights' moving average, which starts as the weights after the first step."""
    call = Call.at(words)
    averages = call.averages
    first = (call.first_step + call.cursor[STEP]).equals(0)
    for at in loop(count, lanes()):
        before = where(first, weights.load(at), averages.load(at))
        averages.store(at, before + rate * (weights.load(at) - before))
