"""The strongest way we know to train small MLPs and ResNets without this library.

All of a member's steps are one compiled ``scan``. Each core is a device with a share of the members, which it takes
together (``vmap``) or in turn (``map``). A ResNet's step is compiled alone (``steps``), as its convolutions are many
times slower within a ``scan`` on a CPU. It does the same whole job as the other contenders.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import numpy as np
import torch
from jax import numpy as jnp

from . import jax_resnet
from .cases import Case
from .contenders import ADAM_RATE, MOMENTUM, RATE

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # torch needs the GPU's memory too
jax.config.update("jax_num_cpu_devices", torch.get_num_threads())

Tree = Any


def _mlp_logits(layers: Tree, statistics: Tree, x: jax.Array, training: bool) -> tuple[jax.Array, Tree]:
    for depth, (weight, bias) in enumerate(layers):
        x = (jax.nn.relu(x) if depth else x) @ weight + bias
    return x, statistics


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


def _model(case: Case) -> Any:
    return _mlp_logits if case.widths else jax_resnet.logits


def _start(case: Case, layers: Tree, statistics: Tree) -> Tree:
    zeros = jax.tree.map(jnp.zeros_like, layers)
    return layers, (zeros, zeros) if case.adam else zeros, statistics


def _step(case: Case, data: Tree, state: Tree, step: jax.Array, batch: jax.Array) -> Tree:
    (x, y, _), (layers, moments, statistics) = data, state

    def cross_entropy(layers: Tree) -> tuple[jax.Array, Tree]:
        logits, updated = _model(case)(layers, statistics, x[batch], True)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[batch][:, None], axis=1).mean(), updated

    gradients, updated = jax.grad(cross_entropy, has_aux=True)(layers)
    return *(_adam if case.adam else _sgd)(layers, moments, gradients, step), updated


def _predict(case: Case, data: Tree, state: Tree, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return a member's outputs at the points, and its training error."""
    (x, y, points), (layers, _, statistics) = data, state
    at_points, at_rows = (_model(case)(layers, statistics, inputs, False)[0] for inputs in (points, x[rows]))
    return at_points, (at_rows.argmax(1) != y[rows]).mean()


def _member(case: Case, data: Tree, own: Tree) -> tuple[jax.Array, jax.Array]:
    start, rows, batches = own
    numbered = jnp.arange(1.0, len(batches) + 1), batches
    state, _ = jax.lax.scan(lambda state, at: (_step(case, data, state, *at), None), _start(case, *start), numbered)
    return _predict(case, data, state, rows)


def _step_by_step(case: Case, device: torch.device) -> Callable[[Tree, Tree], Tree]:
    step, predict = (jax.pmap(partial(function, case), backend=device.type) for function in (_step, _predict))

    def program(data: Tree, members: Tree) -> Tree:
        devices, turns = members[1].shape[:2]
        data = jax.pmap(lambda data, _: data, in_axes=(None, 0), backend=device.type)(data, np.zeros(devices))
        outputs = []
        for turn in range(turns):
            start, rows, batches = jax.tree.map(lambda values: values[:, turn], members)  # noqa: B023
            state = _start(case, *start)
            for number, batch in enumerate(batches.swapaxes(0, 1), 1):
                state = step(data, state, np.full(devices, number, np.float32), batch)
            outputs.append(predict(data, state, rows)[0])
        return np.stack(outputs, 1), None

    return program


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
    start: Tree = layers, ()
    if not layers:
        members = [jax_resnet.tensors_of(case.model()) for _ in np.ndindex(shape)]
        start = jax.tree.map(lambda *own: np.stack(own).reshape(*shape, *own[0].shape), *members)
    rows = np.array([draws.choice(len(case.data.y), case.size, case.bootstrap) for _ in np.ndindex(shape)], np.int32)
    epochs = draws.permuted(np.broadcast_to(rows[:, None], (len(rows), case.epochs, case.size)), axis=2)
    data = tuple(tensor.numpy() for tensor in (case.data.x, case.data.y.int(), case.data.x_eval))
    return data, (start, rows.reshape(*shape, -1), epochs.reshape(*shape, case.steps, case.batch_size))


def compile_job(case: Case, device: torch.device, way: str) -> tuple[Callable[[], float], float]:
    """The whole job, which returns its zero-one loss; and the seconds that its compilation took."""

    def share(data: Tree, members: Tree) -> Tree:
        train = partial(_member, case, data)
        return jax.vmap(train)(members) if way == "vmap" else jax.lax.map(train, members)

    arguments = _arguments(case, device)
    start = time.perf_counter()
    with jax.default_matmul_precision({"tf32": "tensorfloat32"}.get(case.precision, case.precision)):
        program: Any = _step_by_step(case, device)
        if way == "steps":
            program(*_arguments(replace(case, epochs=1), device))
        else:
            program = jax.pmap(share, in_axes=(None, 0), backend=device.type).lower(*arguments).compile()
    seconds = time.perf_counter() - start

    def job() -> float:
        outputs, _ = jax.device_get(program(*_arguments(case, device)))
        votes = outputs.argmax(-1).reshape(-1, outputs.shape[-2])[: case.members]
        return float((votes != case.data.y_eval.numpy()).mean())

    return job, seconds
