"""Control flow of the generated code.

Numba's own vectoriser cannot keep a tile of a matrix product in registers, and typing a kernel of this size would take
most of its compilation. So the kernel's functions run once, at compile time, on ``Value`` objects, and emit LLVM
instructions. ``for i in loop(n)`` and ``with when(condition)`` emit a loop and a branch, whose body is seen once.
Python's own ``for`` and ``if`` unroll and choose at compile time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .values import BUILDER, INT32, Pointer, Value, alike


class Variable:
    """A value that a loop or a branch changes. It ends up in a register."""

    def __init__(self, initial: Value | int) -> None:
        self._slot = cgutils.alloca_once_value(BUILDER.get(), *alike(initial))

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
    """``range(start, stop, step)`` for a positive step."""
    index = Variable(start)
    with repeat_while(lambda: index.value < stop):
        yield index.value
        index.value += step


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with BUILDER.get().if_then(condition.llvm):
        yield


def cases(selector: Value, options: Sequence[Any]) -> Iterator[Any]:
    """Emits the body for each option. The one at the place ``selector`` runs."""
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


def routine(body: Callable[..., None]) -> Callable[..., None]:
    """Emit a function once, and a call wherever it is used.

    It takes values, pointers, Python integers, and named tuples of those.
    """

    @wraps(body)
    def call(*arguments: Any) -> None:
        caller = BUILDER.get()
        passed = [llvm for argument in arguments for llvm in _flatten(argument)]
        name = f"{body.__module__}.{body.__name__}"
        if name not in caller.module.globals:
            function = ir.Function(caller.module, ir.FunctionType(ir.VoidType(), [v.type for v in passed]), name)
            function.linkage = "internal"
            function.attributes.add("noinline")
            token = BUILDER.set(ir.IRBuilder(function.append_basic_block()))
            received = iter(function.args)
            body(*(_rebuild(argument, received) for argument in arguments))
            BUILDER.get().ret_void()
            BUILDER.reset(token)
        caller.call(caller.module.globals[name], passed)

    return call


def _flatten(argument: Any) -> list[ir.Value]:
    if isinstance(argument, tuple):
        return [llvm for field in argument for llvm in _flatten(field)]
    return [argument.llvm] if isinstance(argument, Pointer) else alike(argument)


def _rebuild(like: Any, received: Iterator[ir.Value]) -> Any:
    if isinstance(like, tuple):
        return type(like)(*(_rebuild(field, received) for field in like))
    return Pointer(next(received), like.element) if isinstance(like, Pointer) else Value(next(received))


@contextmanager
def subnormals_as_zero() -> Iterator[None]:
    """On x86 a subnormal operand can cost a hundred cycles. The thread's own mode is put back afterwards."""
    builder = BUILDER.get()
    if not builder.module.triple.startswith("x86"):
        yield
        return

    def control_register(action: str, slot: ir.Value) -> None:
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.sse.{action}")
        builder.call(function, [builder.bitcast(slot, cgutils.voidptr_t)])

    saved = cgutils.alloca_once(builder, INT32)
    control_register("stmxcsr", saved)
    flush_to_zero, denormals_are_zero = 1 << 15, 1 << 6
    changed = Value(builder.load(saved)) | flush_to_zero | denormals_are_zero
    control_register("ldmxcsr", cgutils.alloca_once_value(builder, changed.llvm))
    yield
    control_register("ldmxcsr", saved)
