"""What code is generated for: a floating type, and the processor's vector registers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache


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
    """The triple, name and features that Numba compiles for. They follow ``NUMBA_CPU_NAME`` and its like."""
    from numba.core.registry import cpu_target

    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features


def vector_registers() -> tuple[int, int]:
    """Their size in bytes, and their number."""
    triple, _, features = processor()
    if "+avx512f" in features.split(","):
        return 64, 32
    if "+avx" in features.split(","):
        return 32, 16
    return 16, 16 if triple.startswith("x86") else 32  # SSE, or NEON


def native_target(itemsize: int) -> Target:
    return Target(itemsize, *vector_registers())
