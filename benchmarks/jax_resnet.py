"""``models.resnet18`` in JAX, with the channels last, on the tensors of torch's module."""

from __future__ import annotations

import jax
import numpy as np
from jax import numpy as jnp
from torch import nn

Tensors = dict[str, jax.Array]
_BLOCKS = range(1, 9)


def tensors_of(module: nn.Module) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the weights, with the filters as (height, width, inputs, outputs), and the running statistics."""
    weights = {name: p.detach().numpy() for name, p in module.named_parameters()}
    weights = {name: w.transpose(2, 3, 1, 0) if w.ndim == 4 else w for name, w in weights.items()}
    return weights, {name: buffer.numpy() for name, buffer in module.named_buffers() if buffer.ndim}


def logits(weights: Tensors, statistics: Tensors, x: jax.Array, training: bool) -> tuple[jax.Array, Tensors]:
    statistics = dict(statistics)

    def convolve(name: str, x: jax.Array, stride: int = 1) -> jax.Array:
        filters = weights[f"{name}.weight"]
        padding = [(len(filters) // 2,) * 2] * 2
        return jax.lax.conv_general_dilated(x, filters, (stride, stride), padding, None, None, ("NHWC", "HWIO", "NHWC"))

    def normalise(name: str, x: jax.Array) -> jax.Array:
        keys = f"{name}.running_mean", f"{name}.running_var"
        mean, variance = (x.mean((0, 1, 2)), x.var((0, 1, 2))) if training else (statistics[key] for key in keys)
        for key, value in zip(keys, (mean, variance), strict=True):
            statistics[key] = 0.9 * statistics[key] + 0.1 * value
        scale = weights[f"{name}.weight"] * jax.lax.rsqrt(variance + 1e-5)
        return jax.nn.relu((x - mean) * scale + weights[f"{name}.bias"])

    x = convolve("0", jnp.moveaxis(x, 1, -1))
    for block in _BLOCKS:
        shrinks = f"{block}.shortcut.weight" in weights
        active = normalise(f"{block}.norm1", x)
        inner = normalise(f"{block}.norm2", convolve(f"{block}.conv1", active, 1 + shrinks))
        x = convolve(f"{block}.conv2", inner) + (convolve(f"{block}.shortcut", active, 2) if shrinks else x)
    return normalise("9", x).mean((1, 2)) @ weights["13.weight"].T + weights["13.bias"], statistics
