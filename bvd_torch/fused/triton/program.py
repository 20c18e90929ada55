"""The Triton program that takes one member through many steps, reading and writing its state once.

Triton unrolls the loops over layers and keeps each tile of a tuple in registers. ``NET`` is a ``Tiling``. ``settings``
holds the dropout probability of the input and of each layer, each layer's negative slope, and the norm to clip at.
"""

# Triton reads annotations as the types of a kernel's arguments, so only constants have one. It has no starred tuples.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="var-annotated,assignment,misc"
# ruff: noqa: RUF005

import triton
import triton.language as tl

from ..coefficients import Coefficients

_FIELDS = tl.constexpr(len(Coefficients._fields))


@triton.jit
def _sigmoid(z):
    small = tl.exp(-tl.abs(z))
    return tl.where(z < 0, small, 1.0) / (1 + small)


@triton.jit
def _tanh(z):
    """Compute tanh, which Triton's interpreter lacks. Near zero a series avoids the cancellation."""
    square = z * z
    series = z * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 1e-3, series, 2 * _sigmoid(2 * z) - 1)


@triton.jit
def activate(z, negative_slope, KIND: tl.constexpr):
    """Return the activation and its derivative. A NaN stays one, which ``tl.maximum`` would not ensure."""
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
    """Return ``(places, units)`` factors: 0 for a dropped unit, and 1 / (1 - probability) for a kept one."""
    places, units = tl.broadcast(places, units)
    zero = tl.zeros_like(units)
    bits, _, _, _ = tl.philox(seed, units, places, zero + site, zero + step)
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * (1 / 2**23)
    return tl.where(uniform < probability, 0.0, 1 / (1 - probability))


@triton.jit
def loss_terms(z, labels, positions, live, NET: tl.constexpr):
    """Return terms that sum to each row's loss, and their gradient. ``positions`` and ``live`` are ``(rows, 1)``.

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
    """Return a tensor and its moments after one step. ``coefficients`` points to the fields of ``Coefficients``."""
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


@triton.jit
def _product(left, right, addend=None):
    """Multiply at full precision. Triton's default is TF32, whose tiles take more registers, and so spill."""
    return tl.dot(left, right, addend, input_precision="ieee", out_dtype=left.dtype)


@triton.jit
def _addresses(base, NET: tl.constexpr, TENSOR: tl.constexpr):
    rows = tl.arange(0, NET.shapes[TENSOR][0])[:, None]
    columns = tl.arange(0, NET.shapes[TENSOR][1])[None, :]
    return base + NET.offsets[TENSOR] + rows * NET.shapes[TENSOR][1] + columns


@triton.jit
def _load_tensors(base, NET: tl.constexpr):
    tensors = ()
    for i in tl.static_range(len(NET.shapes)):
        tensors += (tl.load(_addresses(base, NET, i)),)
    return tensors


@triton.jit
def _store_tensors(base, tensors, NET: tl.constexpr):
    for i in tl.static_range(len(NET.shapes)):
        tl.store(_addresses(base, NET, i), tensors[i])


@triton.jit
def _gather(x, rows, live, NET: tl.constexpr):
    columns = tl.arange(0, NET.widths[0])[None, :]
    return tl.load(x + rows.to(tl.int64) * NET.units[0] + columns, live & (columns < NET.units[0]), 0.0)


@triton.jit
def _layer(a, parameters, settings, NET: tl.constexpr, LAYER: tl.constexpr):
    """Return a layer's output before dropout, and the derivative of its activation."""
    z = _product(a, parameters[2 * LAYER]) + parameters[2 * LAYER + 1]
    value, derivative = activate(z, tl.load(settings + NET.depth + 1 + LAYER), tl.constexpr(NET.activations[LAYER]))
    if NET.units[LAYER + 1] < NET.widths[LAYER + 1]:
        value = tl.where(tl.arange(0, NET.widths[LAYER + 1])[None, :] < NET.units[LAYER + 1], value, 0.0)
    return value, derivative


@triton.jit
def _forward(a, parameters, settings, seed, step, places, NET: tl.constexpr):
    """Return the input and each layer's output in training mode, and each output's derivative."""
    if NET.drops[0]:
        a *= dropout_scale(tl.load(settings), seed, step, 0, places, tl.arange(0, NET.widths[0])[None, :])
    values = (a,)
    derivatives = ()
    for i in tl.static_range(len(NET.activations)):
        value, derivative = _layer(values[i], parameters, settings, NET, i)
        if NET.drops[i + 1]:
            units = tl.arange(0, NET.widths[i + 1])[None, :]
            scale = dropout_scale(tl.load(settings + i + 1), seed, step, i + 1, places, units)
            value *= scale
            derivative *= scale
        values += (value,)
        derivatives += (derivative,)
    return values, derivatives


@triton.jit
def _transposed(weight):
    """Copy the transpose into rows of its own. In Triton's view, all columns share a bank of shared memory.

    Adding an empty product is what makes the compiler lay it out again.
    """
    left = tl.zeros((weight.shape[1], 16), weight.dtype)
    right = tl.zeros((16, weight.shape[0]), weight.dtype)
    return _product(left, right, tl.trans(weight))


@triton.jit
def _backward(delta, values, derivatives, transposes, gradients, NET: tl.constexpr):
    """Add these rows' share to ``gradients``. The compiler drops what no trained tensor needs.

    The weights' gradients come last. LLVM moves their arithmetic there anyway, and would spill the operands until then.
    """
    deltas = (delta * derivatives[NET.depth - 1],)
    for i in tl.static_range(len(transposes) - 1, -1, -1):
        delta = _product(deltas[0], transposes[i])
        deltas = (delta * derivatives[i],) + deltas
    biases = [tl.sum(tile, 0, keep_dims=True) for tile in deltas]
    sums = ()
    for i in tl.static_range(len(deltas)):
        weight = _product(tl.trans(values[i]), deltas[i], gradients[2 * i])
        sums += (weight, gradients[2 * i + 1] + biases[i])
    return sums


@triton.jit
def _clip_factor(gradients, clip_norm, NET: tl.constexpr):
    squares = tl.zeros_like(clip_norm)
    for i in tl.static_range(len(NET.shapes)):
        if NET.groups[i] >= 0:
            squares += tl.sum(tl.sum(gradients[i] * gradients[i], 1), 0)
    factor = clip_norm / (tl.sqrt(squares) + 1e-6)
    return tl.where(factor > 1, 1.0, factor)


@triton.jit
def _optimize(parameters, first, second, gradients, settings, coefficients, NET: tl.constexpr):
    if NET.clips:
        factor = _clip_factor(gradients, tl.load(settings + 2 * NET.depth + 1), NET)
        gradients = [gradient * factor for gradient in gradients]
    new_parameters = ()
    new_first = ()
    new_second = ()
    for i in tl.static_range(len(NET.shapes)):
        if NET.groups[i] >= 0:
            group = coefficients + NET.groups[i] * _FIELDS
            p, m, v = update(parameters[i], first[i], second[i], gradients[i], group, NET.adam)
        else:
            p, m, v = parameters[i], first[i], second[i]
        new_parameters += (p,)
        new_first += (m,)
        new_second += (v,)
    return new_parameters, new_first, new_second


@triton.jit(do_not_specialize=["label_stride", "length", "first_step", "steps", "groups"])
def train(
    state,  # (members, slots, NET.size)
    new_state,  # the same tensor. Under one name, the addresses of the loads would take up registers until the stores.
    settings,
    x,  # (rows, inputs)
    labels,  # (members, label_stride)
    seeds,  # (members,)
    active,  # (members,)
    rows,  # (members, length): the batches end to end, as rows of x
    positions,  # (members, length): the same, as positions in the member's labels
    bounds,  # (steps + 1,), from 0 to length
    coefficients,  # (steps, groups, fields)
    losses,  # (members, steps), written
    label_stride,
    length,
    first_step,
    steps,
    groups,
    NET: tl.constexpr,
):
    member = tl.program_id(0).to(tl.int64)
    if tl.load(active + member) == 0:
        return
    state += member * NET.slots * NET.size
    new_state += member * NET.slots * NET.size
    labels += member * label_stride
    rows += member * length
    positions += member * length
    losses += member * steps
    seed = tl.load(seeds + member)

    parameters = _load_tensors(state, NET)
    first = _load_tensors(state + NET.size, NET)
    second = _load_tensors(state + (NET.slots - 1) * NET.size, NET)  # unused by SGD
    tl.assume(steps > 0)
    for step in tl.range(steps, disable_licm=True):  # what is hoisted out of this loop would spill
        start = tl.load(bounds + step)
        batch_size = tl.load(bounds + step + 1) - start
        tl.assume(batch_size > 0)
        transposes = ()
        for i in tl.static_range(1, len(NET.activations)):
            transposes += (_transposed(parameters[2 * i]),)
        gradients = [tl.zeros_like(tensor) for tensor in parameters]
        terms = tl.full((NET.rows, NET.widths[NET.depth]), 0, state.dtype.element_ty)
        for part in range(0, batch_size, NET.rows):
            places = part + tl.arange(0, NET.rows)[:, None]
            live = places < batch_size
            at = tl.load(positions + start + places, live, 0)
            inputs = _gather(x, tl.load(rows + start + places, live, 0), live, NET)
            values, derivatives = _forward(inputs, parameters, settings, seed, first_step + step, places, NET)
            new_terms, delta = loss_terms(values[NET.depth], labels, at, live, NET)
            terms += new_terms
            gradients = _backward(delta / batch_size, values, derivatives, transposes, gradients, NET)
        tl.store(losses + step, tl.sum(tl.sum(terms, 1), 0) / batch_size)
        table = coefficients + step * groups * _FIELDS
        parameters, first, second = _optimize(parameters, first, second, gradients, settings, table, NET)

    _store_tensors(new_state, parameters, NET)
    _store_tensors(new_state + NET.size, first, NET)
    if NET.adam:
        _store_tensors(new_state + 2 * NET.size, second, NET)
