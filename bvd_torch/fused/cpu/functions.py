"""Elementary functions of vectors, accurate to a few roundings. NaN gives NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from .values import TARGET, Value, at_least, at_most, intrinsic, real, splat, where


def _double() -> bool:
    return TARGET.get().itemsize == 8


def _float_format() -> tuple[ir.IntType, int, int]:
    """Return the integer type of the floats' size, the bits of their fraction, and the bias of their exponent."""
    return (ir.IntType(64), 52, 1023) if _double() else (ir.IntType(32), 23, 127)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial, whose coefficients begin with the lowest degree."""
    result = splat(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _reduced_exp(x: Value) -> tuple[Value, Value]:
    """Find s and e with ``exp(x) = 2 s (1 + e)``, where s is a power of two, or 0 or infinite at the type's ends."""
    integer, fraction_bits, bias = _float_format()
    x = at_most(at_least(x, (1 - bias) * math.log(2)), (bias + 2) * math.log(2))
    # Adding this leaves the nearest whole number in the low bits.
    rounder = 1.5 * 2**fraction_bits
    shifted = x * math.log2(math.e) + rounder
    whole = shifted - rounder
    # log(2) in two parts, of which the first has so few bits that its product is exact.
    rest = x - whole * (355 / 512) + whole * 2.1219444005469057e-4
    scale = ((shifted.view(integer) + (bias - 1)) << fraction_bits).view(real())
    taylor = [1 / math.factorial(power) for power in range(1, 14 if _double() else 8)]
    return scale, rest * _polynomial(rest, taylor)


def exp(x: Value) -> Value:
    scale, excess = _reduced_exp(x)
    return scale * (2 * excess + 2)


def _twice_atanh(ratio: Value) -> Value:
    """Compute ``log((1 + ratio) / (1 - ratio))`` for a ratio of at most 1/3."""
    series = [2 / (2 * power + 1) for power in range(17 if _double() else 7)]
    return ratio * _polynomial(ratio * ratio, series)


def log(x: Value) -> Value:
    """Compute the logarithm, by splitting x into a power of two and a fraction from √½ to √2."""
    integer, fraction_bits, bias = _float_format()
    exponent = ((x.view(integer) + int((2 - math.sqrt(2)) * 2**fraction_bits)) >> fraction_bits) - bias
    fraction = (x.view(integer) - (exponent << fraction_bits)).view(real())
    result = exponent.to(real()) * math.log(2) + _twice_atanh((fraction - 1) / (fraction + 1))
    result = where(x > 0, result, where(x.equals(0), splat(-math.inf), math.nan))
    return where(x < math.inf, result, x)


def softplus(x: Value) -> Value:
    small = exp(-intrinsic("fabs", x))
    return at_least(x, 0) + _twice_atanh(small / (small + 2))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def tanh(x: Value) -> Value:
    scale, excess = _reduced_exp(-2 * intrinsic("fabs", x))
    expm1 = 2 * scale * excess + (2 * scale - 1)
    return intrinsic("copysign", expm1 / (expm1 + 2), x)


def normal_cdf_and_density(x: Value) -> tuple[Value, Value]:
    """Compute both from ``exp(-x² / 2)``. The tail is that times nearly a polynomial in ``t = 4 / (4 + |x|)``."""
    farthest = 12.0  # the tail is 2e-33 there

    def smooth_part(ts: np.ndarray) -> np.ndarray:
        return np.array([math.erfc(z / math.sqrt(2)) * math.exp(z * z / 2) / 2 for z in 4 / ts - 4])

    fit = np.polynomial.Chebyshev.interpolate(smooth_part, 19 if _double() else 8, domain=[4 / (4 + farthest), 1])
    offset, factor = fit.mapparms()
    t = 4 / (4 + at_most(intrinsic("fabs", x), farthest))
    bell = exp(-0.5 * x * x)
    tail = bell * _polynomial(t * float(factor) + float(offset), np.polynomial.chebyshev.cheb2poly(fit.coef).tolist())
    return where(x > 0, 1 - tail, tail), bell * (1 / math.sqrt(2 * math.pi))
