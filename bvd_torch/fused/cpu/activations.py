"""Activations and dropout, each with its derivative."""

from __future__ import annotations

import math

from . import functions
from .values import INT32, Value, at_least, constant, lanes, splat, vector_of, where


def activation(name: str, x: Value, negative_slope: Value) -> tuple[Value, Value]:
    """The value and the derivative."""
    match name:
        case "identity":
            return x, splat(1)
        case "relu":
            return at_least(x, 0), where(x <= 0, 0, splat(1))
        case "leaky_relu":
            slope = where(x > 0, splat(1), negative_slope)
            return x * slope, slope
        case "tanh":
            y = functions.tanh(x)
            return y, 1 - y * y
        case "sigmoid":
            y = functions.sigmoid(x)
            return y, y * (1 - y)
        case "gelu":
            cdf, density = functions.normal_cdf_and_density(x)
            return x * cdf, cdf + x * density
        case "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
            scale, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
            gate = functions.sigmoid(scale * x * (1 + cubic * x * x))
            return x * gate, gate + x * gate * (1 - gate) * scale * (1 + 3 * cubic * x * x)
        case "silu":
            gate = functions.sigmoid(x)
            return x * gate, gate + x * gate * (1 - gate)
    raise NotImplementedError(name)


def child_key(key: Value, index: Value | int) -> Value:
    """Output number ``index`` of SplitMix64 seeded with ``key``."""
    z = key + (index + 1) * constant(0x9E3779B97F4A7C15, key.type)
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def _random_bits(key: Value, units: Value) -> Value:
    """32 bits for each unit: MurmurHash3's finaliser, with half of the key added before it and half within."""
    z = (units + key.to(INT32)) * 0x9E3779B1
    z = ((z ^ (z >> 16)) + (key >> 32).to(INT32)) * 0x85EBCA6B
    z = (z ^ (z >> 13)) * 0xC2B2AE35
    return z ^ (z >> 16)


def dropout_mask(row_key: Value, column: Value, threshold: Value, scale: Value) -> Value:
    """For one vector of a row's units: 0 where 31 random bits are below ``threshold``, and otherwise ``scale``."""
    units = constant(list(range(lanes())), vector_of(INT32)) + column.to(INT32)
    return where(_random_bits(row_key, units) >> 1 < threshold.to(INT32), splat(0), scale)
