"""The strongest way we know to train small MLPs without this library.

All of a member's steps are one compiled ``scan``. Each core is a device with a share of the members, which it takes
together (``vmap``) or in turn (``map``). It does the same whole job as the other contenders.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import numpy as np
import torch
from jax import numpy as jnp

from .cases import Case
from .contenders import ADAM_RATE, MOMENTUM, RATE

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # torch needs the GPU's memory too
jax.config.update("jax_num_cpu_devices", torch.get_num_threads())

Tree = Any


def _logits(layers: Tree, x: jax.Array) -> jax.Array:
    for depth, (weight, bias) in enumerate(layers):
        x = (jax.nn.relu(x) if depth else x) @ weight + bias
    return x


def _cross_entropy(layers: Tree, x: jax.Array, y: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(_logits(layers, x)), y[:, None], axis=1).mean()


def _sgd(layers: Tree, moments: Tree, gradients: Tree, _: jax.Array) -> tuple[Tree, Tree]:
    moments = jax.tree.map(lambda m, g: MOMENTUM * m + g, moments, gradients)
    return jax.tree.map(lambda p, m: p - RATE * m, layers, moments), moments


def _adam(layers: Tree, moments: Tree, gradients: Tree, step: jax.Array) -> tuple[Tree, Tree]:
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], gradients)
    second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, moments[1], gradients)
    rate = ADAM_RATE / (1 - 0.9**step)
    correction = 1 / (1 - 0.999**step)
    layers = jax.tree.map(lambda p, m, v: p - rate * m / (jnp.sqrt(correction * v) + 1e-8), layers, first, second)
    return layers, (first, second)


def _member(adam: bool, data: Tree, own: Tree) -> tuple[jax.Array, jax.Array]:
    """Its outputs at the points, and its training error."""
    x, y, points = data
    layers, rows, batches = own

    def take_step(state: Tree, numbered: Tree) -> tuple[Tree, None]:
        step, batch = numbered
        gradients = jax.grad(_cross_entropy)(state[0], x[batch], y[batch])
        return (_adam if adam else _sgd)(state[0], state[1], gradients, step), None

    zeros = jax.tree.map(jnp.zeros_like, layers)
    start = layers, (zeros, zeros) if adam else zeros
    (layers, _), _ = jax.lax.scan(take_step, start, (jnp.arange(1.0, len(batches) + 1), batches))
    return _logits(layers, points), (_logits(layers, x[rows]).argmax(1) != y[rows]).mean()


def _arguments(case: Case, device: torch.device) -> tuple[Tree, Tree]:
    """The data, and ``(devices, members on each, ...)`` weights, rows and batches."""
    each = -(-case.members // (len(jax.devices("cpu")) if device.type == "cpu" else 1))
    shape = -(-case.members // each), each
    draws = np.random.default_rng(0)

    def uniform(fan_in: int, *size: int) -> np.ndarray:
        values = draws.random((*shape, *size), np.float32)
        values -= 0.5
        values *= 2 / fan_in**0.5
        return values

    layers = [(uniform(inputs, inputs, outputs), uniform(inputs, outputs)) for inputs, outputs in pairwise(case.widths)]
    rows = np.array([draws.choice(len(case.data.y), case.size, case.bootstrap) for _ in np.ndindex(shape)], np.int32)
    epochs = draws.permuted(np.broadcast_to(rows[:, None], (len(rows), case.epochs, case.size)), axis=2)
    data = tuple(tensor.numpy() for tensor in (case.data.x, case.data.y.int(), case.data.x_eval))
    return data, (layers, rows.reshape(*shape, -1), epochs.reshape(*shape, case.steps, case.batch_size))


def compile_job(case: Case, device: torch.device, way: str) -> tuple[Callable[[], float], float]:
    """The whole job, which returns its zero-one loss; and the seconds that its compilation took."""

    def share(data: Tree, members: Tree) -> Tree:
        train = partial(_member, case.adam, data)
        return jax.vmap(train)(members) if way == "vmap" else jax.lax.map(train, members)

    arguments = _arguments(case, device)
    start = time.perf_counter()
    with jax.default_matmul_precision({"tf32": "tensorfloat32"}.get(case.precision, case.precision)):
        program = jax.pmap(share, in_axes=(None, 0), backend=device.type).lower(*arguments).compile()
    seconds = time.perf_counter() - start

    def job() -> float:
        outputs, _ = jax.device_get(program(*_arguments(case, device)))
        votes = outputs.argmax(-1).reshape(-1, outputs.shape[-2])[: case.members]
        return float((votes != case.data.y_eval.numpy()).mean())

    return job, seconds
