"""One member's training steps and predictions."""

from __future__ import annotations

from .activations import child_key
from .emit import Variable, cases, loop, routine, subnormals_as_zero, when
from .matrices import copy
from .member import Call, Member
from .optimizer import clip_and_update
from .passes import backward, forward, total_loss
from .records import unpack
from .values import INT64, Pointer, Value, at_most, constant, real


def run_member(words: Pointer) -> None:
    """``words`` is a packed ``Call``."""
    with subnormals_as_zero():
        for task in cases(unpack(Call, words).training, [_predict, _train]):
            task(words)


@routine
def _train(words: Pointer) -> None:
    member = Member(words)
    call, net = member.call, member.net
    for step in loop(call.count):
        positions = call.positions + call.bounds[step]
        batch = call.bounds[step + 1] - call.bounds[step]
        weight = 1 / batch.to(real())
        step_key = child_key(call.dropout_seed, call.first_step + step)
        update_now = (batch <= net.chunk) & net.clips.equals(0)
        total = Variable(constant(0, real()))
        for first in loop(batch, net.chunk):
            rows = at_most(batch - first, net.chunk)
            _read_batch(words, positions + first, rows)
            forward(words, rows, step_key, first)
            total.value += total_loss(member, rows, weight)
            backward(member, rows, step, first > 0, update_now)
        with when(~update_now):
            clip_and_update(member, step)
        call.out[step] = total.value * weight


@routine
def _read_batch(words: Pointer, positions: Pointer, rows: Value) -> None:
    member = Member(words)
    call, net = member.call, member.net
    inputs = member.layer(0)
    for place in loop(rows):
        row = call.rows[positions[place].to(INT64)]
        copy(member.values(inputs).at(place).data, call.x + row * inputs.outputs, inputs.outputs)
    for k in loop(call.label_size):
        for place in loop(rows):
            label = call.labels[positions[place].to(INT64) * call.label_size + k]
            member.working[net.labels + k * net.chunk + place] = label


@routine
def _predict(words: Pointer) -> None:
    member = Member(words)
    call, net = member.call, member.net
    inputs = member.layer(0)
    last = member.layer(net.depth)
    for first in loop(call.count, net.chunk):
        rows = at_most(call.count - first, net.chunk)
        for place in loop(rows):
            row = call.rows[first + place]
            copy(member.values(inputs).at(place).data, call.x + row * inputs.outputs, inputs.outputs)
        forward(words, rows, 0, 0)
        for place in loop(rows):
            copy(call.out + (first + place) * last.outputs, member.values(last).at(place).data, last.outputs)
