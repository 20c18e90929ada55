"""The decomposition that negative log-likelihoods of exponential families share (Pfau 2013).

Let θ be a member's natural parameter, A the log-partition function, and q* the prediction at the members' mean θ.
The variance is ``mean A(θ) − A(mean θ)``, which needs no label. The loss of q* is the bias plus the noise.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import classwise, inputs
from ..prepared import Inputs, Kind, RunningMean, Terms
from ..stats.groups import Groups, group_members
from ..stats.moments import Moments
from ..stats.partition import Partition, sums_without_each


@dataclass(frozen=True, kw_only=True)
class Family:
    """Functions of ``(..., points, width)``. All but ``natural`` sum over the last axis.

    Attributes:
        natural: θ, from a member's outputs and the target. It may reflect or shift θ by the target, to keep digits.
        log_partition: A(θ).
        loss: of the prediction with parameter θ, given the target.
        noise: the part of the loss that no prediction can remove, or None where the target cannot tell.
        mean_loss: where A is 0 at every member's θ, the members' mean loss from their mean θ. It stays defined
            where members rule out every class between them, and q* does not exist.
        float64: whether A is so much larger than the variance that float32 would lose it.
    """

    natural: Callable[[Tensor, Tensor], Tensor]
    log_partition: Callable[[Tensor], Tensor]
    loss: Callable[[Tensor, Tensor], Tensor]
    noise: Callable[[Tensor], Tensor | None] | None = None
    mean_loss: Callable[[Tensor, Tensor], Tensor] | None = None
    float64: bool = False

    @property
    def normalized(self) -> bool:
        return self.mean_loss is not None

    def parameters(self, outputs: Tensor, truth: Tensor, dtype: torch.dtype) -> Tensor:
        """Each member's θ."""
        wide = self.float64 and outputs.device.type != "mps"
        return self.natural(outputs.to(torch.float64 if wide else dtype), truth)

    def running_losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """The losses of ensembles that average θ."""
        theta = self.parameters(outputs, truth, inputs.working_dtype(outputs))
        return self.loss(theta.cumsum(0) / torch.arange(1, len(theta) + 1).view(-1, 1, 1), truth)


def bregman_inputs(
    family: Family, kind: Kind, outputs: Tensor, truth: Tensor, groups: Any, unbiased: bool, dtype: torch.dtype
) -> Inputs:
    """``kind`` is that of the plug-in estimate."""
    return Inputs(
        kind=replace(kind, estimate="jackknife") if unbiased else kind,
        formula=partial(_formula, family),
        predictions=outputs,
        truth=(truth,),
        groups=group_members(groups, len(outputs), unbiased),
        dtype=dtype,
        cost=len(outputs) * outputs.shape[2] * (4 if unbiased or classwise.are_few(outputs) else 1),
        logits=family.normalized,
        running_mean=RunningMean(partial(_summarize, family), partial(_running_terms, family)),
    )


def read_values(outputs: Tensor, target: Tensor, validate: bool, per_target: int = 1) -> tuple[Tensor, Tensor]:
    """Outputs as ``(members, points, per_target * k)`` and the target as ``(points, k)``."""
    outputs = outputs[:, :, None] if outputs.ndim == 2 else outputs
    truth = target.reshape(len(target), -1)
    if outputs.shape[2] != per_target * truth.shape[1]:
        rule = "a mean and a log variance" if per_target == 2 else "one output"
        raise ValueError(
            f"predictions must have {rule} for each of the {truth.shape[1]} target(s) of a point, but have "
            f"{outputs.shape[2]} output(s) along class_dim"
        )
    if validate:
        inputs.check_finite(truth, "target")
    return outputs, truth


def _terms(family: Family, center: Tensor, variance: Tensor, truth: Tensor) -> Terms:
    """``center`` is the members' mean θ."""
    central_loss = family.loss(center, truth)
    loss = central_loss + variance if family.mean_loss is None else family.mean_loss(center, truth)
    terms = {"loss": loss, "variance": variance}
    noise = None if family.noise is None else family.noise(truth)
    if noise is None:
        return terms | {"bias": central_loss}
    return terms | {"bias": central_loss - noise.to(center.dtype), "noise": noise.to(center.dtype)}


def _formula(family: Family, groups: Groups, dtype: torch.dtype, outputs: Tensor, truth: Tensor) -> Terms:
    theta = family.parameters(outputs, truth, dtype)
    center = groups.mean(theta)
    variance = -family.log_partition(center)
    if not family.normalized:
        variance = variance + groups.mean(family.log_partition(theta))
    terms = _terms(family, center, variance, truth)
    if groups.unbiased:
        corrected = _corrected_variance(family, groups, theta, variance)
        terms |= {"variance": corrected, "bias": terms["bias"] + (variance - corrected)}
    return terms if theta.dtype == dtype else {name: values.to(dtype) for name, values in terms.items()}


def _corrected_variance(family: Family, groups: Groups, theta: Tensor, plug_in: Tensor) -> Tensor:
    """The jackknife estimate: over members, within each group, or over each factor of a crossing."""
    visible = groups.visible(theta).expand(theta.shape[:2])
    own = torch.zeros_like(visible) if family.normalized else family.log_partition(theta) * visible
    if groups.partition is not None:
        sizes = groups.partition.sum(visible)
        grid, filled = _side_by_side(groups.partition, theta)
        at_the_mean = _jackknife(family, theta[grid], visible[grid] * filled[..., None], 1)
        variances = groups.partition.sum(own) / sizes.clamp(min=1) - at_the_mean
        weighted = variances.where(sizes > 1, 0) * (sizes - 1)
        total = sums_without_each(weighted) if groups.leave_out else weighted.sum(0)
        return total / groups.degrees(total).clamp(min=1)

    levels = [groups.members] if groups.crossing is None else [n for n in groups.crossing.levels if n > 1]
    count = visible.sum(0)
    variance = own.sum(0) / count - _jackknife(
        family, theta.unflatten(0, levels), visible.unflatten(0, levels), len(levels)
    )
    if not groups.leave_out:
        return variance
    # A jackknife of the jackknife would cost the members squared. Scaling the left-out plug-in values instead is
    # exact for a quadratic A and independent members.
    whole = own.sum(0) / count - family.log_partition(replace(groups, leave_out=False).mean(theta))
    rest = groups.count(theta)
    ratio = (variance / (whole * count / (count - 1).clamp(min=1))).where(whole > 0, 1)
    return plug_in * rest / (rest - 1).clamp(min=1) * ratio


def _side_by_side(partition: Partition, like: Tensor) -> tuple[Tensor, Tensor]:
    """The members as ``(largest group, groups)``, and 0 where that is only padding."""
    members: list[list[int]] = [[] for _ in range(partition.size)]
    for member, group in enumerate(partition.numbers):
        members[group].append(member)
    largest = max(map(len, members))
    grid = torch.tensor([group + [-1] * (largest - len(group)) for group in members], device="cpu").T
    grid = grid.to(like.device, non_blocking=True)
    return grid, (grid >= 0).to(like.dtype)


def _jackknife(family: Family, theta: Tensor, visible: Tensor, factors: int) -> Tensor:
    """The estimate of A(E θ), for members along the first ``factors`` axes.

    Each factor with n levels applies ``n·a − (n − 1)·mean a₍₋ᵢ₎``, which removes the bias of order 1 / n.
    """
    axes = range(factors)
    anywhere = theta.flatten(0, factors - 1)[0].detach()  # a valid θ, for a mean of no members

    def estimate(sums: Tensor, counts: Tensor, factor: int) -> Tensor:
        if factor == factors:
            counts = counts[..., None]
            return family.log_partition((sums / counts.clamp(min=1)).where(counts > 0, anywhere))
        others = [axis for axis in axes if axis != factor]
        seen = visible.amax(others, keepdim=True) if others else visible
        n = seen.sum(factor, keepdim=True)
        whole = estimate(sums.sum(factor, keepdim=True), counts.sum(factor, keepdim=True), factor + 1)
        without = estimate(sums_without_each(sums, factor), sums_without_each(counts, factor), factor + 1)
        return whole + (n - 1) * ((whole - without) * seen).sum(factor, keepdim=True) / n.clamp(min=1)

    return estimate(theta.where(visible[..., None] > 0, 0), visible, 0).flatten(0, factors - 1)[0]


def _summarize(family: Family, member: Tensor, truth: Tensor) -> Tensor:
    """θ, and then A(θ) unless it is 0."""
    theta = family.natural(member, truth)
    return theta if family.normalized else torch.cat([theta, family.log_partition(theta)[:, None]], 1)


def _running_terms(family: Family, summaries: Moments, truth: Tensor) -> Terms:
    mean = summaries.mean
    if family.normalized:
        return _terms(family, mean, -family.log_partition(mean), truth)
    center = mean[:, :-1]
    return _terms(family, center, mean[:, -1] - family.log_partition(center), truth)
