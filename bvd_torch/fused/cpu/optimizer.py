"""The update of a member's parameters, and the clipping of their gradients."""

from __future__ import annotations

from collections.abc import Iterator

from ..spec import Coefficients
from .emit import Variable, cases, loop, routine, when
from .member import Member
from .values import Pointer, Value, at_most, constant, intrinsic, lanes, real, splat, sum_of_lanes


def update(
    member: Member,
    step: Value,
    group: Value,
    offset: Value,
    count: Value,
    gradients: Pointer,
    scale: Value | None = None,
) -> None:
    """Update ``count`` parameters from ``offset`` on, with the gradients times ``scale``."""
    call, net = member.call, member.net
    coefficients = call.coefficients + (step * call.groups + group) * len(Coefficients._fields)
    scale = constant(1, real()) if scale is None else scale
    _update(member.parameters + offset, net.parameters, gradients, count, coefficients, scale, net.adam)


@routine
def _update(
    parameters: Pointer, to_moment: Value, gradients: Pointer, count: Value, table: Pointer, scale: Value, adam: Value
) -> None:
    c = Coefficients._make(table[place] for place in range(len(Coefficients._fields)))
    first_moments = parameters + to_moment
    second_moments = first_moments + to_moment
    for is_adam in cases(adam, [False, True]):
        for at in loop(count, lanes()):
            p = parameters.load(at)
            g = gradients.load(at) * scale + c.decay * p
            m = c.beta1 * first_moments.load(at) + c.gain1 * g
            first_moments.store(at, m)
            if is_adam:
                v = c.beta2 * second_moments.load(at) + c.gain2 * g * g
                second_moments.store(at, v)
                parameters.store(at, c.shrink * p - c.moment_rate * m / (c.correction * intrinsic("sqrt", v) + c.eps))
            else:
                parameters.store(at, p - c.grad_rate * g - c.moment_rate * m)


def clip_and_update(member: Member, step: Value) -> None:
    """From the whole of ``parameter_gradients``."""
    gradients = member.parameter_gradients
    scale = Variable(constant(1, real()))
    with when(member.net.clips > 0):
        squares = Variable(splat(0))
        for _, offset, count in _trained_tensors(member):
            for at in loop(offset + count, lanes(), start=offset):
                squares.value += gradients.load(at) * gradients.load(at)
        norm = intrinsic("sqrt", sum_of_lanes(squares.value))
        scale.value = at_most(member.net.clip_norm / (norm + 1e-6), 1)
    for group, offset, count in _trained_tensors(member):
        update(member, step, group, offset, count, gradients + offset, scale.value)


def _trained_tensors(member: Member) -> Iterator[tuple[Value, Value, Value]]:
    """A loop over their groups, offsets and sizes."""
    for depth in loop(member.net.depth + 1, start=1):
        layer = member.layer(depth)
        with when(layer.weight_group >= 0):
            yield layer.weight_group, layer.weight, layer.inputs * layer.stride
        with when(layer.bias_group >= 0):
            yield layer.bias_group, layer.bias, layer.stride
