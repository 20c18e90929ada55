"""Activations, dropout, losses and updates, as Triton functions of tiles. ``spec.py`` defines each."""

# Triton reads annotations as the types of a kernel's arguments, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def _sigmoid(z):
    small = tl.exp(-tl.abs(z))
    return tl.where(z < 0, small, 1.0) / (1 + small)


@triton.jit
def _tanh(z):
    """Triton's own is missing from its interpreter. Near zero a series avoids the cancellation."""
    square = z * z
    series = z * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 1e-3, series, 2 * _sigmoid(2 * z) - 1)


@triton.jit
def activate(z, negative_slope, KIND: tl.constexpr):
    """The activation and its derivative. A NaN stays one, which ``tl.maximum`` would not ensure."""
    one = tl.full(z.shape, 1, z.dtype)
    if KIND == "relu":
        value = tl.where(z <= 0, 0.0, z)
        derivative = tl.where(z <= 0, 0.0, one)
    elif KIND == "leaky_relu":
        derivative = tl.where(z > 0, one, negative_slope)
        value = z * derivative
    elif KIND == "tanh":
        value = _tanh(z)
        derivative = 1 - value * value
    elif KIND == "sigmoid":
        value = _sigmoid(z)
        derivative = value * (1 - value)
    elif KIND == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)  # 1 / sqrt(2)
        value = z * cdf
        derivative = cdf + z * tl.exp(-0.5 * z * z) * 0.3989422804014327  # 1 / sqrt(2 pi)
    elif KIND == "gelu_tanh":
        scaled = z * 1.5957691216057308  # 2 sqrt(2 / pi)
        gate = _sigmoid(scaled * (1 + 0.044715 * z * z))
        value = z * gate
        derivative = gate + gate * (1 - gate) * scaled * (1 + 3 * 0.044715 * z * z)
    elif KIND == "silu":
        gate = _sigmoid(z)
        value = z * gate
        derivative = gate + value * (1 - gate)
    else:
        tl.static_assert(KIND == "identity")
        value = z
        derivative = one
    return value, derivative


@triton.jit
def dropout_scale(probability, seed, step, site, places, units):
    """0 for a dropped unit and 1 / (1 - probability) for a kept one, ``(places, units)``."""
    places, units = tl.broadcast(places, units)
    zero = tl.zeros_like(units)
    bits, _, _, _ = tl.philox(seed, units, places, zero + site, zero + step)
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * (1 / 2**23)
    return tl.where(uniform < probability, 0.0, 1 / (1 - probability))


@triton.jit
def loss_terms(z, labels, positions, live, NET: tl.constexpr):
    """Terms that sum to each row's loss, and their gradient. ``positions`` and ``live`` are ``(rows, 1)``.

    A class is compared with the column numbers and is never an address. Rows and columns of padding give zeros.
    """
    KIND: tl.constexpr = NET.loss
    WIDTH: tl.constexpr = NET.units[NET.depth]
    columns = tl.arange(0, z.shape[1])[None, :]
    valid = live & (columns < WIDTH)
    if KIND == "cross_entropy":
        chosen = columns == tl.load(labels + positions, live, 0).to(tl.int32)
        shifted = tl.where(columns < WIDTH, z, float("-inf"))
        shifted -= tl.max(shifted, 1, keep_dims=True)
        odds = tl.exp(shifted)
        total = tl.sum(odds, 1, keep_dims=True)
        terms = tl.where(chosen, tl.log(total) - shifted, 0.0)
        gradient = odds / total - chosen.to(z.dtype)
    elif KIND == "gaussian_nll":
        half: tl.constexpr = WIDTH // 2
        is_mean = columns < half
        target = tl.where(is_mean, columns, columns - half)
        y = tl.load(labels + positions.to(tl.int64) * half + target, valid, 0.0)
        partner = tl.gather(z, tl.broadcast_to(tl.where(is_mean, columns + half, target), z.shape), 1)
        error = tl.where(is_mean, z, partner) - y
        weighted = error * tl.exp(-tl.where(is_mean, partner, z))
        terms = 0.5 * tl.where(is_mean, weighted * error, z)
        gradient = tl.where(is_mean, weighted, 0.5 - 0.5 * weighted * error)
    else:
        y = tl.load(labels + positions.to(tl.int64) * WIDTH + columns, valid, 0.0)
        if KIND == "squared":
            terms = (z - y) * (z - y)
            gradient = 2 * (z - y)
        elif KIND == "binary_cross_entropy":
            terms = tl.where(z < 0, 0.0, z) - y * z + tl.log(1 + tl.exp(-tl.abs(z)))
            gradient = _sigmoid(z) - y
        else:
            tl.static_assert(KIND == "poisson")
            rate = tl.exp(z)
            terms = rate - y * z
            gradient = rate - y
    return tl.where(valid, terms, 0.0), tl.where(valid, gradient, 0.0)


@triton.jit
def update(p, m, v, g, coefficients, ADAM: tl.constexpr):
    """A tensor and its moments after one step. ``coefficients`` points to the fields of ``Coefficients``."""
    decay = tl.load(coefficients)
    beta1 = tl.load(coefficients + 1)
    gain1 = tl.load(coefficients + 2)
    moment_rate = tl.load(coefficients + 3)
    g += decay * p
    m = beta1 * m + gain1 * g
    if ADAM:
        beta2 = tl.load(coefficients + 5)
        gain2 = tl.load(coefficients + 6)
        correction = tl.load(coefficients + 7)
        eps = tl.load(coefficients + 8)
        shrink = tl.load(coefficients + 9)
        v = beta2 * v + gain2 * g * g
        p = shrink * p - moment_rate * m / (correction * tl.sqrt(v) + eps)
    else:
        grad_rate = tl.load(coefficients + 4)
        p = p - grad_rate * g - moment_rate * m
    return p, m, v
