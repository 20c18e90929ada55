"""The processor's vectors, and the numbers and pointers of the generated code. An operation on one emits LLVM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

from llvmlite import ir

BUILDER: ContextVar[ir.IRBuilder] = ContextVar("builder")
TARGET: ContextVar[Target] = ContextVar("target")
BYTE, INT32, INT64, FLOAT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.DoubleType()
# How far a long pass looks ahead. Left to the processor, BatchNorm of a large tensor takes half as long again.
STREAM_LINES = 64


@dataclass(frozen=True)
class Target:
    itemsize: int  # 4 or 8
    vector_bytes: int
    registers: int

    @property
    def lanes(self) -> int:
        return self.vector_bytes // self.itemsize

    @property
    def line(self) -> int:
        """The floats in a line of the cache."""
        return 64 // self.itemsize

    @property
    def tile_vectors(self) -> int:
        """The width of the widest tile of a matrix product."""
        return 4 if self.registers >= 32 else 2


@cache
def processor() -> tuple[str, str, str]:
    """Return the triple, name and features that Numba compiles for. They follow ``NUMBA_CPU_NAME`` and its like."""
    from numba.core.registry import cpu_target

    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features


def vector_registers() -> tuple[int, int]:
    """Return the size in bytes of the processor's vector registers, and their number."""
    triple, _, features = processor()
    if "+avx512f" in features.split(","):
        return 64, 32
    if "+avx" in features.split(","):
        return 32, 16
    return 16, 16 if triple.startswith("x86") else 32  # SSE, or NEON


def native_target(itemsize: int) -> Target:
    return Target(itemsize, *vector_registers())


def lanes() -> int:
    return TARGET.get().lanes


def real() -> ir.Type:
    """Return the type of the weights."""
    return ir.FloatType() if TARGET.get().itemsize == 4 else FLOAT64


def vector_of(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, lanes())


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _is_integer(kind: ir.Type) -> bool:
    return isinstance(_element(kind), ir.IntType)


def _operator(on_integers: str, on_floats: str = "", *, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        left, right = alike(other, self) if reflected else alike(self, other)
        if _is_integer(left.type):
            return Value(getattr(BUILDER.get(), on_integers)(left, right))
        # A product and a sum may become one instruction. Nothing is reordered, and NaN is kept.
        return Value(getattr(BUILDER.get(), on_floats)(left, right, flags=["contract"]))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        compare = BUILDER.get().icmp_signed if _is_integer(self.type) else BUILDER.get().fcmp_ordered
        return Value(compare(symbol, *alike(self, other)))

    return apply


class Value:
    """A scalar or a vector. Beside a vector, a scalar or a Python number stands for each lane. ``>>`` is unsigned."""

    def __init__(self, llvm: ir.Value) -> None:
        self.llvm = llvm
        self.type = llvm.type

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", reflected=True)
    __truediv__ = _operator("", "fdiv")
    __rtruediv__ = _operator("", "fdiv", reflected=True)
    __floordiv__ = _operator("sdiv")
    __mod__ = _operator("srem")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __neg__(self) -> Value:
        return 0 - self if _is_integer(self.type) else Value(BUILDER.get().fneg(self.llvm))

    def __invert__(self) -> Value:
        return Value(BUILDER.get().not_(self.llvm))

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the code runs; use when() or where()")

    def _shaped(self, element: ir.Type) -> ir.Type:
        return vector_of(element) if isinstance(self.type, ir.VectorType) else element

    def to(self, element: ir.Type) -> Value:
        """Convert to another type. Integers are widened with zeros, and floats are cut to integers."""
        builder, source = BUILDER.get(), _element(self.type)
        if not _is_integer(source) and _is_integer(element):
            convert = builder.fptosi
        elif not _is_integer(source):
            convert = builder.fpext if element == FLOAT64 else builder.fptrunc
        elif not _is_integer(element):
            convert = builder.sitofp
        else:
            convert = builder.zext if element.width > source.width else builder.trunc
        return Value(convert(self.llvm, self._shaped(element)))

    def view(self, element: ir.Type) -> Value:
        """Read the same bits as another type."""
        return Value(BUILDER.get().bitcast(self.llvm, self._shaped(element)))


def constant(number: float | Sequence[float], kind: ir.Type) -> Value:
    if isinstance(kind, ir.VectorType) and not isinstance(number, Sequence):
        number = [number] * kind.count
    return Value(ir.Constant(kind, number))


def splat(scalar: Value | float) -> Value:
    if not isinstance(scalar, Value):
        return constant(scalar, vector_of(real()))
    first = Value(BUILDER.get().insert_element(ir.Constant(vector_of(scalar.type), None), scalar.llvm, INT32(0)))
    return shuffle(first, first, [0] * lanes())


def shuffle(first: Value, second: Value, picks: Sequence[int]) -> Value:
    """Pick lanes of the two vectors, which are numbered end to end."""
    return Value(BUILDER.get().shuffle_vector(first.llvm, second.llvm, constant(list(picks), vector_of(INT32)).llvm))


def alike(*operands: Any) -> list[ir.Value]:
    """Bring the operands to one type. Python numbers alone are 64-bit integers."""
    kinds = [operand.type for operand in operands if isinstance(operand, Value)] or [INT64]
    kind = next((kind for kind in kinds if isinstance(kind, ir.VectorType)), kinds[0])
    values = [operand if isinstance(operand, Value) else constant(operand, kind) for operand in operands]
    return [value.llvm if value.type == kind else splat(value).llvm for value in values]


def where(condition: Value, chosen: Any, otherwise: Any) -> Value:
    return Value(BUILDER.get().select(condition.llvm, *alike(chosen, otherwise)))


def at_least(value: Value, floor: Any) -> Value:
    """Raise a value to a floor. NaN stays NaN."""
    return where(value < floor, floor, value)


def at_most(value: Value, ceiling: Any) -> Value:
    return where(value > ceiling, ceiling, value)


def intrinsic(name: str, *operands: Value) -> Value:
    """Call one of LLVM's functions of floats, such as "sqrt"."""
    kind = operands[0].type
    suffix = (f"v{kind.count}" if isinstance(kind, ir.VectorType) else "") + _element(kind).intrinsic_name
    return Value(call_llvm(f"llvm.{name}.{suffix}", kind, *(operand.llvm for operand in operands)))


def call_llvm(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    builder = BUILDER.get()
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), arguments)


def lane_numbers() -> Value:
    """Return the vector 0, 1, 2, ... of 32-bit integers."""
    return constant(list(range(lanes())), vector_of(INT32))


def lanes_below(count: Value) -> Value:
    """Tell for each lane whether its number is below ``count``."""
    return lane_numbers() < count.to(INT32)


def sum_of_lanes(vector: Value) -> Value:
    distance = lanes()
    while distance := distance // 2:
        vector = vector + shuffle(vector, vector, [lane ^ distance for lane in range(lanes())])
    return Value(BUILDER.get().extract_element(vector.llvm, INT32(0)))


class Pointer:
    """``pointer[i]`` is one element, and ``load`` and ``store`` move the vector that begins at one."""

    def __init__(self, llvm: ir.Value, element: ir.Type) -> None:
        self.llvm = llvm
        self.element = element

    @classmethod
    def at(cls, address: Value, element: ir.Type) -> Pointer:
        return cls(BUILDER.get().inttoptr(address.llvm, element.as_pointer()), element)

    def __add__(self, offset: Value | int) -> Pointer:
        return Pointer(BUILDER.get().gep(self.llvm, alike(offset)), self.element)

    def cast(self, element: ir.Type) -> Pointer:
        return Pointer(BUILDER.get().bitcast(self.llvm, element.as_pointer()), element)

    def address(self) -> Value:
        return Value(BUILDER.get().ptrtoint(self.llvm, INT64))

    def __getitem__(self, offset: Value | int) -> Value:
        return Value(BUILDER.get().load((self + offset).llvm))

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        BUILDER.get().store(value.llvm, (self + offset).llvm)

    def prefetch(self, lines_ahead: int = 0) -> None:
        """Ask for a later line of the cache. That is only a hint, which may point anywhere."""
        place = self.cast(BYTE) + 64 * lines_ahead
        call_llvm("llvm.prefetch.p0", ir.VoidType(), place.llvm, INT32(0), INT32(3), INT32(1))

    def stream(self, offset: Value | int = 0, direction: int = 1) -> Value:
        """Load a vector in a long pass through memory, and ask for what the pass will need soon."""
        (self + offset).prefetch(direction * STREAM_LINES)
        return self.load(offset)

    def _vector(self, offset: Value | int) -> ir.Value:
        return BUILDER.get().bitcast((self + offset).llvm, vector_of(self.element).as_pointer())

    def load(self, offset: Value | int = 0) -> Value:
        return Value(BUILDER.get().load(self._vector(offset), align=1))

    def store(self, offset: Value | int, vector: Value) -> None:
        BUILDER.get().store(vector.llvm, self._vector(offset), align=1)
