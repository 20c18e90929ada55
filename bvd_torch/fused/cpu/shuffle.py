"""NumPy's shuffle under PCG64, draw for draw. NumPy branches on each rejected draw, which makes it the slower."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from llvmlite import ir

from .compiler import compiled
from .emit import Variable, loop, repeat_while, when
from .records import Int, Int32s, Int64s, pack, unpack
from .target import native_target
from .values import INT32, INT64, Pointer, Value

_INT128 = ir.IntType(128)
_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645


class _Call(NamedTuple):
    generator: Int64s  # the halves of the state and of the increment, then a spare 32-bit draw or -1
    out: Int32s
    picks: Int32s  # working memory for one permutation
    count: Int
    size: Int


class Permutations:
    """Those that a new ``np.random.Generator(np.random.PCG64(...))`` would give."""

    def __init__(self, generator: np.random.Generator) -> None:
        state = generator.bit_generator.state["state"]
        halves = [half for name in ("state", "inc") for half in divmod(state[name], 2**64)]
        self._generator = np.array([*halves, 2**64 - 1], np.uint64)
        self._permute = compiled(_permute, native_target(4))

    def __call__(self, count: int, size: int) -> np.ndarray:
        out = np.empty((count, size), np.int32)
        call = _Call(self._generator, out, np.empty(size, np.int32), count, size)
        self._permute(pack(call))
        return out


def _permute(words: Pointer) -> None:
    call = unpack(_Call, words)
    saved = call.generator
    state = Variable(saved[0].to(_INT128) << 64 | saved[1].to(_INT128))
    increment = saved[2].to(_INT128) << 64 | saved[3].to(_INT128)
    spare = Variable(saved[4])

    def draw() -> Value:
        """The low half of each 64-bit output, then its high half."""
        result = Variable(spare.value)
        spare.value |= -1
        with when(result.value < 0):
            state.value = state.value * _MULTIPLIER + increment
            high = (state.value >> 64).to(INT64)
            folded = high ^ state.value.to(INT64)
            turn = high >> 58
            output = folded >> turn | folded << (-turn & 63)
            result.value = output.to(INT32).to(INT64)
            spare.value = output >> 32
        return result.value

    for permutation in loop(call.count):
        # Fisher and Yates from the end. A draw is cut to the bits of the place, and rejected if it is beyond it.
        place = Variable(call.size - 1)
        mask = Variable(2**31 - 1)
        with repeat_while(lambda: mask.value > 0):  # noqa: B023
            with repeat_while(lambda: place.value > mask.value >> 1):  # noqa: B023
                pick = draw() & mask.value
                call.picks[place.value] = pick.to(INT32)
                place.value -= (pick <= place.value).to(INT64)
            mask.value >>= 1
        # Swapping afterwards, with every address known, keeps the processor from guessing which accesses overlap.
        out = call.out + permutation * call.size
        for position in loop(call.size):
            out[position] = position.to(INT32)
        for done in loop(call.size - 1):
            last = call.size - 1 - done
            other = call.picks[last].to(INT64)
            out[last], out[other] = out[other], out[last]
    saved[0] = (state.value >> 64).to(INT64)
    saved[1] = state.value.to(INT64)
    saved[4] = spare.value
