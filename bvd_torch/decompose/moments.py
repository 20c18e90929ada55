"""The second moments behind both losses, computed a slice of points at a time."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .groups import Groups

# Temporaries of this many elements stay in a CPU's cache; a GPU needs larger ones to stay busy.
_CPU_ELEMENTS = 2**20
_GPU_ELEMENTS = 2**26


def by_slices(
    compute: Callable[..., tuple[Tensor, ...]], predictions: Tensor, *per_point: Tensor, cost: int
) -> tuple[Tensor, ...]:
    """Call ``compute`` on slices of the points and join its ``(points,)`` results.

    ``cost`` is the number of temporary elements that one point needs.
    """
    budget = _CPU_ELEMENTS if predictions.device.type == "cpu" else _GPU_ELEMENTS
    step = max(1, budget // cost)
    if step >= predictions.shape[1] or torch.compiler.is_compiling():
        return compute(predictions, *per_point)
    slices = zip(predictions.split(step, 1), *(values.split(step) for values in per_point), strict=True)
    return tuple(torch.cat(results) for results in zip(*(compute(*part) for part in slices), strict=True))


def as_rows(target: Tensor, outputs: int, dtype: torch.dtype) -> Tensor:
    """A target as ``(points, outputs)``: labels ``(points,)`` become one-hot rows."""
    if target.ndim == 2:
        return target.to(dtype)
    return (target[:, None] == torch.arange(outputs, device=target.device)).to(dtype)


def error_and_spread(outputs: Tensor, target: Tensor, groups: Groups) -> tuple[Tensor, Tensor, Tensor]:
    """For outputs ``(members, points, k)`` and a target ``(points, k)``, three ``(points,)`` tensors:

    the mean of ‖h − target‖², its part that is bias, and its part that is variance.
    """
    offset, overall = _centre(outputs)
    distance = (outputs[0] - target + offset).square().sum(-1)
    plug_in = overall / len(outputs)
    variance = groups.spread(lambda part: _centre(part)[1], outputs, overall)
    return distance + plug_in, distance + (plug_in - variance), variance


def _centre(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The mean less the first member, and Σ‖h − h̄‖².

    Subtracting a member first is exact for nearby values, so a large common offset costs no digits.
    """
    shifted = outputs - outputs[0]
    offset = shifted.mean(0)
    return offset, shifted.sub_(offset).square().sum(0).sum(-1)
