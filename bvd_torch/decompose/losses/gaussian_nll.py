"""The decomposition of the Gaussian negative log-likelihood."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .. import inputs
from ..call import shared_options
from ..compute import decompose
from ..prepared import Inputs, Kind
from ..spec import LossSpec, needs_output
from ..terms import Decomposition
from .bregman import Family, bregman_inputs, read_values


def gaussian_nll(
    outputs: Any,
    target: Any,
    *,
    weights: Any = None,
    groups: Any = None,
    clusters: Any = None,
    mask: Any = None,
    ignore_index: int | None = None,
    class_dim: int | None = -1,
    unbiased: bool = True,
    validate: bool = True,
) -> Decomposition:
    """Split ``(y − μ)² / (2σ²) + log σ + ½ log 2π``, summed over targets and averaged over points. Differentiable.

    The central prediction q* has the members' mean precision 1 / σ², and their precision-weighted mean.
    ``variance = mean KL(q* ‖ q)``, and ``bias`` is the loss of q*. That includes the noise's entropy, so the bias
    and the loss can be negative.

    ``outputs`` is ``(members, points, 2 * k)``: k means, then k log variances. ``target`` is ``(points, k)``, or
    ``(points,)`` for k = 1. The other arguments are those of ``cross_entropy``.

    >>> gaussian_nll(torch.tensor([[[1.0, 0.0]], [[3.0, 0.0]]]), torch.tensor([2.0])).variance
    tensor(1.)
    """
    shared = shared_options(weights, groups, clusters, mask, ignore_index, class_dim, unbiased, validate)
    return decompose(SPEC, outputs, target=target, **shared)


def prepare(
    outputs: Tensor, target: Tensor, *, groups: Any = None, unbiased: bool = True, validate: bool = True
) -> Inputs:
    outputs, truth = read_values(outputs, target, validate, per_target=2)
    unbounded = (-math.inf, math.inf)
    kind = Kind(
        "Gaussian NLL",
        estimate="plug-in",
        bregman=True,
        noise_known=False,
        limits={"loss": unbounded, "bias": unbounded},
    )
    return bregman_inputs(GAUSSIAN, kind, outputs, truth, groups, unbiased, inputs.working_dtype(outputs, truth))


def _natural(outputs: Tensor, truth: Tensor) -> Tensor:
    """Return ``(μ / σ², 1 / σ²)``, with μ measured from the target, so that a common offset costs no digits."""
    means, log_variances = outputs.chunk(2, -1)
    precisions = (-log_variances).exp()
    return torch.cat([(means - truth) * precisions, precisions], -1)


def _log_partition(theta: Tensor) -> Tensor:
    weighted_means, precisions = theta.chunk(2, -1)
    return (weighted_means * (weighted_means / precisions) - precisions.log()).sum(-1) / 2


def _loss(theta: Tensor, truth: Tensor) -> Tensor:
    """Compute the negative log density. The target is at 0, where that is A and a constant."""
    return _log_partition(theta) + truth.shape[-1] * math.log(2 * math.pi) / 2


def _first_means(outputs: Tensor) -> Tensor:
    return outputs[0, :, : outputs.shape[2] // 2] if outputs.ndim == 3 else outputs[0]


GAUSSIAN = Family(natural=_natural, log_partition=_log_partition, loss=_loss, float64=True)
SPEC = LossSpec(
    name="gaussian_nll",
    label="Gaussian negative log-likelihood (nats)",
    function=gaussian_nll,
    prepare=prepare,
    why_not=needs_output("gaussian", "the Gaussian negative log-likelihood"),
    from_run=lambda run, options: (run.outputs, {"target": run.target}),
    default_for="gaussian",
    placeholder_target=_first_means,
    neutral=(0, (0, -math.log(2 * math.pi))),
    running_losses=GAUSSIAN.running_losses,
)
