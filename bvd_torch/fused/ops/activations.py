"""Functions of one element. Each formula gives the value and the derivative, which is kept for the backward pass."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..cpu import functions
from ..cpu.elementwise import Formula, apply, scale_gradient
from ..cpu.program import Plan
from ..cpu.values import Value, at_least, at_most, intrinsic, splat, where
from ..graph import Op, View
from ..tracing import Tracer, matches, refuse, rewrites
from .operands import in_lanes

Pair = tuple[Value, Value]


@dataclass(frozen=True)
class Activation(Op):
    x: View
    formula: Formula
    numbers: tuple[float, ...] = ()

    def forward(self, plan: Plan) -> None:
        derivative = plan.saved[self.out.storage] = plan.like(self.out) if plan.wants(self.x) else None
        apply(plan, self.formula, [plan[self.out], derivative], [plan[self.x]], self.numbers)

    def backward(self, plan: Plan) -> None:
        scale_gradient(plan, self.out, self.x, plan.saved[self.out.storage])


def activation(formula: Formula, tracer: Tracer, input: Any, *numbers: float) -> View:
    if any(isinstance(number, Tensor) for number in numbers):
        refuse(f"{formula.__name__} with a tensor as its setting")
    x = in_lanes(tracer, input)
    once = x.without_repeats()
    return tracer.add(Activation(tracer.new_like(once), once, formula, tuple(map(float, numbers)))).expand(x.shape)


def relu(x: Value) -> Pair:
    return at_least(x, 0), where(x <= 0, 0, splat(1))


def leaky_relu(x: Value, negative_slope: Value) -> Pair:
    slope = where(x > 0, splat(1), negative_slope)
    return x * slope, slope


def tanh(x: Value) -> Pair:
    y = functions.tanh(x)
    return y, 1 - y * y


def sigmoid(x: Value) -> Pair:
    y = functions.sigmoid(x)
    return y, y * (1 - y)


def gelu(x: Value) -> Pair:
    cdf, density = functions.normal_cdf_and_density(x)
    return x * cdf, cdf + x * density


def gelu_tanh(x: Value) -> Pair:
    """Approximate GELU as torch does, with sigmoid(2 u) for (1 + tanh(u)) / 2."""
    scale, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
    gate = functions.sigmoid(scale * x * (1 + cubic * x * x))
    return x * gate, gate + x * gate * (1 - gate) * scale * (1 + 3 * cubic * x * x)


def silu(x: Value) -> Pair:
    gate = functions.sigmoid(x)
    return x * gate, gate + x * gate * (1 - gate)


def elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Pair:
    power = alpha * functions.exp(x * input_scale)
    return scale * where(x > 0, x, power - alpha), scale * where(x > 0, 1, power * input_scale)


def softplus(x: Value, beta: Value, threshold: Value) -> Pair:
    linear = x * beta > threshold
    return where(linear, x, functions.softplus(x * beta) / beta), where(linear, 1, functions.sigmoid(x * beta))


def clamp(x: Value, low: Value, high: Value, at_the_ends: Value) -> Pair:
    """Limit x to a range. At its ends, torch's ``clamp`` passes the gradient and ``hardtanh`` does not."""
    inside = where((x < low) | (x > high), 0, splat(1))
    return at_most(at_least(x, low), high), where(x.equals(low) | x.equals(high), at_the_ends, inside)


def exp(x: Value) -> Pair:
    y = functions.exp(x)
    return y, y


def log(x: Value) -> Pair:
    return functions.log(x), 1 / x


def log1p(x: Value) -> Pair:
    """Compute log(1 + x), with a ratio that makes up for the rounding of 1 + x."""
    rounded = 1 + x
    return where(rounded.equals(1), x, functions.log(rounded) * (x / (rounded - 1))), 1 / rounded


def trunc(x: Value) -> Pair:
    return intrinsic("trunc", x), splat(0)


def sqrt(x: Value) -> Pair:
    y = intrinsic("sqrt", x)
    return y, 0.5 / y


def absolute(x: Value) -> Pair:
    return intrinsic("fabs", x), where(x > 0, 1, where(x < 0, -1, splat(0)))


def erf(x: Value) -> Pair:
    cdf, density = functions.normal_cdf_and_density(x * math.sqrt(2))
    return 2 * cdf - 1, density * math.sqrt(8)


def power(x: Value, exponent: Value) -> Pair:
    logarithm = functions.log(x)
    return functions.exp(logarithm * exponent), exponent * functions.exp(logarithm * (exponent - 1))


for _formula in (relu, tanh, sigmoid, silu, exp, log, log1p, sqrt, erf):
    matches(_formula.__name__)(partial(activation, _formula))
matches("abs")(partial(activation, absolute))
matches("leaky_relu")(lambda t, input, negative_slope=0.01: activation(leaky_relu, t, input, negative_slope))
matches("gelu")(lambda t, input, approximate="none": activation(gelu if approximate == "none" else gelu_tanh, t, input))
matches("elu")(lambda t, input, alpha=1.0: activation(elu, t, input, alpha, 1, 1))
matches("celu")(lambda t, input, alpha=1.0: activation(elu, t, input, alpha, 1, 1 / alpha))
matches("selu")(lambda t, input: activation(elu, t, input, 1.6732632423543772, 1.0507009873554805, 1))
matches("softplus")(lambda t, input, beta=1.0, threshold=20.0: activation(softplus, t, input, beta, threshold))
matches("hardtanh")(lambda t, input, min_val=-1.0, max_val=1.0: activation(clamp, t, input, min_val, max_val, 0))


@matches("clamp", "clip")
def _clamp(tracer: Tracer, input: Tensor, min: Any = None, max: Any = None) -> View:
    result = activation(clamp, tracer, input, -math.inf if min is None else min, math.inf if max is None else max, 1)
    is_float = isinstance(min, float) or isinstance(max, float)
    return result._replace(dtype=None if is_float else tracer.view(input).dtype)


@matches("pow")
def _pow(tracer: Tracer, input: Tensor, exponent: Any) -> Any:
    if isinstance(exponent, Tensor) or not isinstance(input, Tensor):
        refuse("a power whose exponent is a tensor")
    if exponent != int(exponent) or not 0 < abs(exponent) <= 16:
        if exponent == int(exponent):
            refuse(f"the power {exponent}")
        return activation(power, tracer, input, exponent)
    with tracer:
        result = math.prod([input] * (abs(int(exponent)) - 1), start=input.clone())
        return result if exponent > 0 else 1 / result


@rewrites("prelu")
def _prelu(input: Tensor, weight: Tensor) -> Tensor:
    return torch.where(input > 0, input, input * weight.reshape(-1, *[1] * (input.ndim - 2)))


@rewrites("glu")
def _glu(input: Tensor, dim: int = -1) -> Tensor:
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


rewrites("relu6")(lambda input: F.hardtanh(input, 0.0, 6.0))
rewrites("hardsigmoid")(lambda input: F.hardtanh(input / 6 + 0.5, 0.0, 1.0))
rewrites("hardswish")(lambda input: input * F.hardsigmoid(input))
rewrites("mish")(lambda input: input * F.softplus(input, threshold=math.inf).tanh())
rewrites("logsigmoid")(lambda input: F.softplus(input, -1.0, math.inf))
rewrites("softsign")(lambda input: input / (input.abs() + 1))
rewrites("tanhshrink")(lambda input: input - input.tanh())
rewrites("threshold")(lambda input, threshold, value: torch.where(input <= threshold, value, input))
rewrites("clamp_min")(lambda input, min: input.clamp(min=min))
rewrites("clamp_max")(lambda input, max: input.clamp(max=max))
rewrites("square")(lambda input: input * input)
rewrites("reciprocal")(lambda input: 1 / input)
rewrites("rsqrt")(lambda input: 1 / input.sqrt())
