"""A program is a list of compiled instructions with their arguments, which a small loop runs for each step.

Python plans it once for a graph and a batch size: which instructions run, with which tables, and where each tensor lies
in a thread's working memory. So shapes are only ever arguments, and nothing is compiled for a net.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from llvmlite import ir

from ..graph import Shape, Storage, View, new_view
from .compiler import Address, Instruction, Int, Reals, Table, compiled, flatten, pack, unflatten, words_at
from .emit import Variable, loop, repeat_while, subnormals_as_zero
from .values import BUILDER, INT64, Pointer, Target, Value, lanes, splat

if TYPE_CHECKING:
    from .state import Layout

# The places in ``Call.cursor``: the counters of the loops, and a flag for an index that is out of range.
STEP, FIRST_ROW, TILE, FAULT = range(4)
# Each buffer is followed by these lines of the cache, so that buffers of one size do not compete for the same sets.
STAGGER_LINES = 5
_NO_INTEGERS = np.empty(0, np.int64)
_NO_REALS = np.empty(0, np.float32)


class Call(NamedTuple):
    """What a member's steps, or its batches of predictions, are given."""

    working: Reals = _NO_REALS
    state: Reals = _NO_REALS
    cursor: Table = _NO_INTEGERS
    programs: Table = _NO_INTEGERS  # the address of each step's
    steps: Int = 0
    out: Reals = _NO_REALS  # a loss for each step, or the outputs for each row
    x: Int = 0  # an address, of floats or bytes
    rows: Table = _NO_INTEGERS  # of x, for each position
    positions: Table = np.empty(0, np.int32)
    bounds: Table = _NO_INTEGERS  # where each step's positions begin
    labels: Reals = _NO_REALS
    draws: Table = _NO_INTEGERS  # for each of the steps' positions, one for each augmentation
    mixes: Reals = _NO_REALS  # as in ``Steps``
    coefficients: Reals = _NO_REALS
    averages: Reals = _NO_REALS
    first_step: Int = 0
    dropout_seed: Int = 0

    @staticmethod
    def at(words: Pointer) -> Call:
        """Read the call in the emitted code."""
        return unflatten(flatten(Call(), []), words_at(words), words)  # type: ignore[no-any-return]


def run_steps(words: Pointer, call: Call) -> None:
    with subnormals_as_zero():
        for step in loop(call.steps):
            call.cursor[STEP] = step
            _run(words, Pointer.at(call.programs[step], INT64))


def _run(call: Pointer, program: Pointer) -> None:
    """Emit the loop over a program. Each instruction is an address, a length and arguments, and 0 ends the list."""
    function = ir.FunctionType(ir.VoidType(), [call.llvm.type] * 2)
    place = Variable(0)
    with repeat_while(lambda: ~program[place.value].equals(0)):
        here = program + place.value
        BUILDER.get().call(Pointer.at(here[0], function).llvm, [call.llvm, (here + 2).llvm])
        place.value += here[1]


def _repeat(words: Pointer, body: Table, counter: Int, start: Int, stop: Int, step: Int) -> None:
    for index in loop(stop, step, start=start):
        Call.at(words).cursor[counter] = index
        _run(words, body)


@dataclass(eq=False)
class Buffer:
    """A piece of memory, which is free for others before its first use and after its last."""

    size: int = 0
    start: int | None = None
    in_state: bool = False
    first: int = -1
    last: int = -1


class Array(NamedTuple):
    """A view as it lies in memory, with strides in floats. Results are added to it if it ``adds``."""

    data: Address
    shape: Shape
    strides: Shape
    adds: bool = False

    def offsets(self, dims: Sequence[int] | slice = slice(None)) -> np.ndarray:
        """List where each element of these dimensions lies, in the order of their indices."""
        dims = range(len(self.shape))[dims] if isinstance(dims, slice) else dims
        return offsets(tuple(self.shape[dim] for dim in dims), tuple(self.strides[dim] for dim in dims))


@lru_cache(maxsize=256)
def offsets(shape: Shape, strides: Shape) -> np.ndarray:
    found = np.zeros(1, np.int64)
    for size, stride in zip(shape, strides, strict=True):
        found = np.add.outer(found, np.arange(size) * stride).ravel()
    return found


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def row_stride(width: int, unit: int) -> int:
    """Pad a row to whole units. Rows that are a large power of two apart would compete for a few sets of the cache."""
    stride = round_up(width, unit)
    return stride + 16 * (stride % 128 == 0)


@dataclass(frozen=True, eq=False)
class Program:
    words: np.ndarray
    working_size: int
    tables: list[Any]  # whose addresses are among the words


class Plan:
    """Collects the instructions of one step, or of one batch of predictions, for ``batch`` rows.

    ``rows`` of them are in work at once, and each element of a tensor takes ``pitch`` floats for those. The lanes
    beyond the rows repeat the last row, and their gradients are always zero.
    """

    def __init__(self, layout: Layout, batch: int, *, training: bool) -> None:
        self.layout = layout
        self.target: Target = layout.target
        self.lanes = self.target.lanes
        self.batch = batch
        self.training = training
        self.updated: set[str] = set()  # the weights that an operation has updated itself
        self.reached: set[str] = set()  # those that have a gradient
        self._lists: list[list[list[Any]]] = [[]]
        self._bodies: list[tuple[np.ndarray, list[list[Any]]]] = []
        self._buffers: list[Buffer] = []
        self._clock = 0
        self._in_tile_loop = False
        self.begin(batch, set())

    def begin(self, rows: int, differentiable: set[Storage]) -> None:
        """Start the passes over a part of the batch. Gradients are wanted for the ``differentiable`` storages."""
        self.rows = rows
        self.pitch = round_up(rows, self.lanes)
        self.saved: dict[Storage, Any] = {}  # what an operation keeps for its backward pass, by its output
        self._differentiable = differentiable
        self._values: dict[Storage, Address] = {}
        self._gradients: dict[Storage, Address] = {}

    def add(self, instruction: Instruction, *arguments: Any) -> None:
        words: list[Any] = []
        function = compiled(instruction, flatten(arguments, words), self.target)
        self._clock += not self._in_tile_loop
        for word in words:
            if isinstance(word, Address):
                word.buffer.first = self._clock if word.buffer.first < 0 else word.buffer.first
                word.buffer.last = self._clock
        self._lists[-1].append([function.address, 2 + len(words), *words])

    @contextmanager
    def repeat(self, counter: int, start: int, stop: int, step: int = 1) -> Iterator[None]:
        """Run the instructions within for each value of a counter. Buffers last from one tile to the next."""
        self._lists.append([])
        self._clock += 1
        self._in_tile_loop = counter == TILE
        yield
        self._in_tile_loop = False
        body = self._lists.pop()
        words = np.zeros(sum(map(len, body)) + 1, np.int64)
        self._bodies.append((words, body))
        self.add(_repeat, words, counter, start, stop, step)

    def scratch(self, floats: int) -> Address:
        self._buffers.append(Buffer(round_up(floats, self.target.line) + STAGGER_LINES * self.target.line))
        return Address(self._buffers[-1])

    def new(self, shape: Shape, order: Sequence[int] | None = None, *, padded: bool = True) -> Array:
        """Make room for a tensor that is not in the graph."""
        return self.like(new_view(0, shape, order, padded=padded))

    def like(self, view: View) -> Array:
        """Make room for a tensor that lies as this view does."""
        return self._in_lanes(view, self.scratch(view.storage.size * self.pitch))

    def __getitem__(self, view: View) -> Array:
        """Find a view's values."""
        if view.storage.is_weight:
            return self.layout.array(view)
        if view.storage not in self._values:
            self._values[view.storage] = self.scratch(view.storage.size * self.pitch)
        return self._in_lanes(view, self._values[view.storage])

    def _in_lanes(self, view: View, start: Address, adds: bool = False) -> Array:
        strides = tuple(stride * self.pitch for stride in view.strides)
        return Array(start + view.offset * self.pitch, view.shape, strides, adds)

    def wants(self, view: View | None) -> bool:
        """Tell whether a view's gradient is needed."""
        return view is not None and view.storage in self._differentiable

    def has_gradient(self, view: View) -> bool:
        return view.storage in self._gradients

    def gradient(self, view: View) -> Array:
        """Find the gradient of an operation's output, which its backward pass may overwrite."""
        return self._in_lanes(view, self._gradients[view.storage])

    def gradient_to(self, view: View, *, adds: bool = False) -> Array:
        """Say where a view's gradient goes. The first is stored, unless it ``adds``, and later ones are added."""
        if view.storage.is_weight:
            self.reached.add(str(view.storage.name))
            return self.layout.array(view, gradient=True)
        first = view.storage not in self._gradients
        adds = adds or not first or not view.is_whole
        if first:
            self._gradients[view.storage] = self.scratch(view.storage.size * self.pitch)
            if adds:
                self.fill(self._gradients[view.storage], view.storage.size * self.pitch)
        return self._in_lanes(view, self._gradients[view.storage], adds)

    def hand_over(self, out: View, view: View) -> bool:
        """Let a view that has no gradient yet take the memory of an output's, if the two lie alike."""
        if possible := view.lies_like(out) and view.storage not in self._gradients:
            self._gradients[view.storage] = self._gradients[out.storage]
        return possible

    def fill(self, start: Address, floats: int, value: float = 0.0) -> None:
        self.add(_fill, start, floats, value)

    def finish(self) -> Program:
        """Give each buffer its place, and pack the instructions."""
        size = self._allocate()
        words = np.zeros(sum(map(len, self._lists[0])) + 1, np.int64)
        lists = [*self._bodies, (words, self._lists[0])]
        for packed, instructions in lists:
            packed[:-1] = pack([_resolved(word) for instruction in instructions for word in instruction])
        return Program(words, size, lists)

    def _allocate(self) -> int:
        """Place each buffer where one of its size was freed most recently, which may still be in the cache."""
        events = [(buffer.first, False, place) for place, buffer in enumerate(self._buffers) if buffer.first >= 0]
        events += [(self._buffers[place].last, True, place) for _, _, place in events]
        free: dict[int, list[int]] = defaultdict(list)
        size = self.layout.changing  # the weights' gradients come first
        for _, ends, place in sorted(events):
            buffer = self._buffers[place]
            if ends:
                free[buffer.size].append(buffer.start or 0)
            elif free[buffer.size]:
                buffer.start = free[buffer.size].pop()
            else:
                buffer.start = size
                size += buffer.size
        return size


def _resolved(word: Any) -> Any:
    return (word.buffer.start + word.offset) << 1 | word.buffer.in_state if isinstance(word, Address) else word


def _fill(_: Pointer, out: Reals, count: Int, value: Value) -> None:
    for at in loop(count, lanes()):
        out.store(at, splat(value))
