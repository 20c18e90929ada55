"""What a convolution or BatchNorm can do to its result before storing it: add a skip connection, and apply ReLU."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..cpu.elementwise import apply
from ..cpu.program import Array, Plan
from ..cpu.values import Value, where
from ..graph import Op, View


@dataclass(frozen=True)
class WithEpilogue(Op):
    """``skip`` lies in memory as ``out`` does."""

    skip: View | None = field(default=None, kw_only=True)
    relu: bool = field(default=False, kw_only=True)

    def gradient_before_relu(self, plan: Plan) -> Array:
        gradient = plan.gradient(self.out)
        if self.relu:
            apply(plan, _gated, [gradient], [gradient, plan[self.out]])
        return gradient


def _gated(gradient: Value, y: Value) -> tuple[Value]:
    return (where(y <= 0, 0, gradient),)
