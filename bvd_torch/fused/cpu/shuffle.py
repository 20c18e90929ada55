"""NumPy's shuffle under PCG64, draw for draw. NumPy branches on each rejected draw, and so is much slower."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from .compiler import Int, Table, call_now
from .emit import Variable, loop, repeat_while, when
from .values import INT32, INT64, Pointer, Value, native_target

_INT128 = ir.IntType(128)
_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645


class Permutations:
    """Those that a new ``np.random.Generator(np.random.PCG64(...))`` would give."""

    def __init__(self, generator: np.random.Generator) -> None:
        state = generator.bit_generator.state["state"]
        halves = [half for name in ("state", "inc") for half in divmod(state[name], 2**64)]
        self._generator = np.array([*halves, 2**64 - 1], np.uint64)

    def __call__(self, count: int, size: int) -> np.ndarray:
        out = np.empty((count, size), np.int32)
        call_now(_permute, native_target(4), self._generator, out, np.empty(size, np.int32), count, size)
        return out


def _permute(_: Pointer, saved: Table, results: Table, picks: Table, count: Int, size: Int) -> None:
    """Emit the shuffles. ``saved`` has the halves of the state and the increment, and a spare 32-bit draw or -1."""
    state = Variable(saved[0].to(_INT128) << 64 | saved[1].to(_INT128))
    increment = saved[2].to(_INT128) << 64 | saved[3].to(_INT128)
    spare = Variable(saved[4])

    def draw() -> Value:
        """Draw 32 bits: the low half of each 64-bit output, and then its high half."""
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

    for permutation in loop(count):
        # Fisher and Yates from the end. A draw is cut to the bits of the place, and rejected if it is beyond it.
        place = Variable(size - 1)
        mask = Variable(2**31 - 1)
        with repeat_while(lambda: mask.value > 0):  # noqa: B023
            with repeat_while(lambda: place.value > mask.value >> 1):  # noqa: B023
                pick = draw() & mask.value
                picks[place.value] = pick.to(INT32)
                place.value -= (pick <= place.value).to(INT64)
            mask.value >>= 1
        # Swapping afterwards, with every address known, keeps the processor from guessing which accesses overlap.
        out = results + permutation * size
        for position in loop(size):
            out[position] = position.to(INT32)
        for done in loop(size - 1):
            last = size - 1 - done
            other = picks[last].to(INT64)
            out[last], out[other] = out[other], out[last]
    saved[0] = (state.value >> 64).to(INT64)
    saved[1] = state.value.to(INT64)
    saved[4] = spare.value
