"""Control flow of the generated code.

Numba's own vectoriser cannot keep a tile of a matrix product in registers, and typing a kernel of this size would take
most of its compilation. So the kernel's functions run once, at compile time, on ``Value`` objects, and emit LLVM
instructions. ``for i in loop(n)`` and ``with when(condition)`` emit a loop and a branch, whose body is seen once.
Python's own ``for`` and ``if`` unroll and choose at compile time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from .values import BUILDER, BYTE, INT32, Pointer, Value, alike, call_llvm


def on_stack(element: ir.Type, count: int = 1) -> Pointer:
    """Reserve memory for the length of the call."""
    builder = BUILDER.get()
    block = builder.block
    builder.position_at_start(builder.function.entry_basic_block)
    memory = builder.alloca(element, count)
    builder.position_at_end(block)
    return Pointer(memory, element)


class Variable:
    """A value that a loop or a branch changes. It ends up in a register."""

    def __init__(self, initial: Value | int) -> None:
        first = Value(*alike(initial))
        self._slot = on_stack(first.type).llvm
        self.value = first

    @property
    def value(self) -> Value:
        return Value(BUILDER.get().load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        BUILDER.get().store(new.llvm, self._slot)


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    builder = BUILDER.get()
    test, body, after = (builder.append_basic_block(name) for name in ("test", "body", "after"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().llvm, body, after)
    builder.position_at_end(body)
    yield
    # The loops are unrolled by hand where that pays. More of it, or vectorising, only lengthens the compilation.
    hints = [builder.module.add_metadata([f"llvm.loop.{hint}"]) for hint in ("disable_nonforced", "unroll.disable")]
    loop_id = builder.module.add_metadata([f"loop {len(builder.module.metadata)}"])
    loop_id.operands = (loop_id, *hints)
    builder.branch(test).set_metadata("llvm.loop", loop_id)
    builder.position_at_end(after)


def loop(stop: Value | int, step: Value | int = 1, *, start: Value | int = 0) -> Iterator[Value]:
    """Emit a loop over ``range(start, stop, step)``, for a positive step."""
    index = Variable(start)
    with repeat_while(lambda: index.value < stop):
        yield index.value
        index.value += step


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with BUILDER.get().if_then(condition.llvm):
        yield


def cases(selector: Value, options: Sequence[Any]) -> Iterator[Any]:
    """Emit the body once for each option. The one at the place ``selector`` runs."""
    builder = BUILDER.get()
    after = builder.append_basic_block("after")
    switch = builder.switch(selector.llvm, after)
    for place, option in enumerate(options):
        branch = builder.append_basic_block("case")
        switch.add_case(place, branch)
        builder.position_at_end(branch)
        yield option
        builder.branch(after)
    builder.position_at_end(after)


@contextmanager
def subnormals_as_zero() -> Iterator[None]:
    """Treat subnormal numbers as zero within the block, since on x86 each can cost a hundred cycles."""
    if not BUILDER.get().module.triple.startswith("x86"):
        yield
        return
    saved, changed = on_stack(INT32), on_stack(INT32)
    call_llvm("llvm.x86.sse.stmxcsr", ir.VoidType(), saved.cast(BYTE).llvm)
    flush_to_zero, denormals_are_zero = 1 << 15, 1 << 6
    changed[0] = saved[0] | flush_to_zero | denormals_are_zero
    call_llvm("llvm.x86.sse.ldmxcsr", ir.VoidType(), changed.cast(BYTE).llvm)
    yield
    call_llvm("llvm.x86.sse.ldmxcsr", ir.VoidType(), saved.cast(BYTE).llvm)
