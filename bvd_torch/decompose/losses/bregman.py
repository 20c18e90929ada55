"""The decomposition that negative log-likelihoods of exponential families share (Pfau 2013).

Let θ be a member's natural parameter, A the log-partition function, and q* the prediction at the members' mean θ.
The variance is ``mean A(θ) − A(mean θ)``, which needs no label. The loss of q* is the bias plus the noise.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import classwise, inputs
from ..prepared import Inputs, Kind, RunningMean, Terms
from ..stats.groups import Groups, Moments, group_members, sums_without_each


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
        gaps: given θ, a center and a step, ``A(center + step (θ − center)) − A(center)``, where that has a form that
            keeps its digits in float32.
        float64: whether A is so much larger than the variance that float32 would lose it.
    """

    natural: Callable[[Tensor, Tensor], Tensor]
    log_partition: Callable[[Tensor], Tensor]
    loss: Callable[[Tensor, Tensor], Tensor]
    noise: Callable[[Tensor], Tensor | None] | None = None
    mean_loss: Callable[[Tensor, Tensor], Tensor] | None = None
    gaps: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    float64: bool = False

    @property
    def normalized(self) -> bool:
        return self.mean_loss is not None

    def parameters(self, outputs: Tensor, truth: Tensor, dtype: torch.dtype) -> Tensor:
        """Return each member's θ."""
        return self.natural(outputs.to(inputs.widest_dtype(outputs) if self.float64 else dtype), truth)

    def running_losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        """Return the losses of ensembles that average θ."""
        theta = self.parameters(outputs, truth, inputs.working_dtype(outputs))
        return self.loss(theta.cumsum(0) / torch.arange(1, len(theta) + 1, device=theta.device).view(-1, 1, 1), truth)


def bregman_inputs(
    family: Family, kind: Kind, outputs: Tensor, truth: Tensor, groups: Any, unbiased: bool, dtype: torch.dtype
) -> Inputs:
    """Prepare a family's decomposition. ``kind`` is that of the plug-in estimate, which a single member always gets."""
    unbiased = unbiased and len(outputs) > 1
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
    """Read outputs as ``(members, points, per_target * k)`` and the target as ``(points, k)``."""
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
    """Compute the terms from the variance and the members' mean θ, which is ``center``."""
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
    own = theta.new_zeros(theta.shape[:2]) if family.normalized else family.log_partition(theta)
    if not family.normalized:
        variance = variance + groups.mean(own)
    terms = _terms(family, center, variance, truth)
    if groups.unbiased:
        corrected = _corrected_variance(family, groups, theta, center, own, variance).where(
            variance.isfinite(), variance
        )
        terms |= {"variance": corrected, "bias": terms["bias"] + (variance - corrected)}
    return terms if theta.dtype == dtype else {name: values.to(dtype) for name, values in terms.items()}


def _corrected_variance(
    family: Family, groups: Groups, theta: Tensor, center: Tensor, own: Tensor, plug_in: Tensor
) -> Tensor:
    """Return the jackknife estimate: over members, within each group, or over each factor of a crossing.

    ``own`` is each member's A(θ), and ``center`` and ``plug_in`` are the mean θ and the variance under ``groups``.
    """
    visible = None if groups.mask is None else groups.visible(theta)
    if groups.partition is not None:
        weighted = own.new_zeros(groups.partition.size, own.shape[1])
        for numbers, members in groups.partition.by_size():
            seen = None if visible is None else _side_by_side(visible, members)
            degrees = len(members[0]) - 1 if seen is None else (seen.sum(0) - 1).clamp(min=0)
            variances = _jackknife(family, _side_by_side(theta, members), _side_by_side(own, members), seen)
            variances = variances if seen is None else variances.where(seen.sum(0) > 1, 0)
            weighted[_index(numbers, own)] = variances.to(own.dtype) * degrees
        total = sums_without_each(weighted) if groups.leave_out else weighted.sum(0)
        return total / groups.degrees(total).clamp(min=1)

    whole = replace(groups, leave_out=False)
    center = whole.mean(theta) if groups.leave_out else center
    levels = [groups.members] if groups.crossing is None else [n for n in groups.crossing.levels if n > 1]
    variance = _jackknife(family, theta, own, visible, levels, center).to(own.dtype)
    if not groups.leave_out:
        return variance
    # A jackknife of the jackknife would cost the members squared. Scaling the left-out plug-in values instead is
    # exact for a quadratic A and independent members.
    count = whole.count(theta)
    rest = groups.count(theta)
    of_all = whole.mean(own) - family.log_partition(center)
    ratio = (variance / (of_all * count / (count - 1).clamp(min=1))).where(of_all > 0, 1)
    return plug_in * rest / (rest - 1).clamp(min=1) * ratio


def _side_by_side(values: Tensor, groups: list[list[int]]) -> Tensor:
    """Arrange the values of some groups of equally many members as ``(members, groups, ...)``."""
    members = [member for group in groups for member in group]
    return values[_index(members, values)].unflatten(0, (len(groups), -1)).transpose(0, 1)


def _index(numbers: list[int], like: Tensor) -> slice | Tensor:
    """Give consecutive numbers as a slice, which needs no copy."""
    if numbers == list(range(numbers[0], numbers[-1] + 1)):
        return slice(numbers[0], numbers[-1] + 1)
    return torch.tensor(numbers, device="cpu").to(like.device, non_blocking=True)


def _jackknife(
    family: Family,
    theta: Tensor,
    own: Tensor,
    visible: Tensor | None,
    levels: Sequence[int] = (),
    center: Tensor | None = None,
) -> Tensor:
    """Return ``mean A(θ)`` less the jackknife estimate of A(E θ), for the members along the first axis."""
    members = Groups(len(theta), unbiased=True, mask=None if visible is None else visible > 0)
    if len(levels) <= 1:
        center = members.mean(theta) if center is None else center
        if visible is not None:  # a mean of no members need not be a valid θ
            center = center.where(visible.sum(0)[..., None] > 0, theta[0].detach())
        plug_in = members.mean(own) - family.log_partition(center)
        if len(theta) == 2 and visible is None:  # one member alone has no variance
            return 2 * plug_in
        count = members.count(own, own.ndim)
        if (gaps := _gaps(family, theta, center, count)) is not None:
            return plug_in + (count - 1) * members.mean(gaps)
    visible = torch.ones_like(own) if visible is None else visible
    shape = levels or [len(theta)]
    theta = theta.to(inputs.widest_dtype(theta)).unflatten(0, shape)
    return members.mean(own) - _at_the_mean(family, theta, visible.unflatten(0, shape), len(shape))


def _gaps(family: Family, theta: Tensor, center: Tensor, count: Tensor) -> Tensor | None:
    """Return how much A(mean θ) grows without each of ``count`` members, by taking that member out of the mean.

    That is several times faster than adding up the others, but an outlier or an infinity costs its digits. The result
    is then None, as it is where finding that out would make a device wait.
    """
    if not classwise.eager_on_cpu(theta):
        return None
    step = (1 / (1 - count.double())).where(count > 1, 0)[..., None]
    if family.gaps is not None and theta.dtype == torch.float32:
        gaps = family.gaps(theta, center, step.float())
        sound = center.abs().amax() < 1e3 and gaps.amin() > -9
    else:
        center = center.double()
        without = theta.to(torch.float64, copy=True).mul_(step).add_(center * (1 - step))
        gaps = family.log_partition(without) - family.log_partition(center)
        sound = center.abs().amax() < 1e9
    return gaps if sound and inputs.is_finite(gaps.sum()) else None


def _at_the_mean(family: Family, theta: Tensor, visible: Tensor, factors: int) -> Tensor:
    """Estimate A(E θ), for members along the first ``factors`` axes.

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
    """Return a member's θ, and then A(θ) unless it is 0."""
    theta = family.natural(member, truth)
    return theta if family.normalized else torch.cat([theta, family.log_partition(theta)[:, None]], 1)


def _running_terms(family: Family, summaries: Moments, truth: Tensor) -> Terms:
    mean = summaries.mean
    if family.normalized:
        return _terms(family, mean, -family.log_partition(mean), truth)
    center = mean[:, :-1]
    return _terms(family, center, mean[:, -1] - family.log_partition(center), truth)
