"""The decomposition that negative log-likelihoods of exponential families share (Pfau 2013).

Let θ be a member's natural parameter, A the log-partition function, and q* the prediction at the members' mean θ.
The variance is ``mean A(θ) − A(mean θ)``, which needs no label. The loss of q* is the bias plus the noise.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import classwise, inputs
from ..call import Call
from ..ensembles import running_mean
from ..prepared import Kind, MomentFormula, Prepared, Terms
from ..stats.groups import Groups, Moments, Partition, group_members, sums_without_each


class Family(ABC):
    """A family has functions of θ, which is ``(..., points, width)``. They sum over the last axis.

    ``link`` turns the outputs into logits or log rates first, where they are probabilities or rates.
    """

    normalized = False  # whether A is 0 at every member's θ
    float64 = False  # whether A is so much larger than the variance that float32 would lose it

    def __init__(self, link: Callable[[Tensor], Tensor] | None = None) -> None:
        self.link = link

    def natural(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Return the θ of outputs. It may be reflected or shifted by the target, to keep digits."""
        return outputs

    @abstractmethod
    def log_partition(self, theta: Tensor) -> Tensor:
        """Return A(θ)."""

    @abstractmethod
    def loss(self, theta: Tensor, target: Tensor) -> Tensor:
        """Return the loss of the prediction with parameter θ."""

    def noise(self, target: Tensor) -> Tensor | None:
        """Return the part of the loss that no prediction can remove, or None where the target cannot tell."""
        return None

    def terms(self, center: Tensor, variance: Tensor, target: Tensor) -> Terms:
        """Compute the terms from the variance and the members' mean θ, which is ``center``."""
        central_loss = self.loss(center, target)
        terms = {"loss": central_loss + variance, "bias": central_loss, "variance": variance}
        if (noise := self.noise(target)) is None:
            return terms
        return terms | {"bias": central_loss - noise.to(center.dtype), "noise": noise.to(center.dtype)}

    def gaps(self, theta: Tensor, center: Tensor, step: Tensor) -> Tensor | None:
        """Return ``A(center + step (θ − center)) − A(center)``, or None if an outlier would cost its digits."""
        center = center.double()
        moved = theta.to(torch.float64, copy=True).mul_(step).add_(center * (1 - step))
        return self.log_partition(moved) - self.log_partition(center) if center.abs().amax() < 1e9 else None

    def prepare(self, call: Call, outputs: Tensor, target: Tensor, title: str, **kind: Any) -> Prepared:
        """Prepare the decomposition of checked outputs. A single member always gets the plug-in estimate."""
        unbiased = call.unbiased and len(outputs) > 1
        return Prepared(
            kind=Kind(title, "jackknife" if unbiased else "plug-in", bregman=True, **kind),
            formula=self._formula,
            predictions=outputs,
            target=target,
            groups=group_members(call.groups, len(outputs), unbiased),
            dtype=inputs.working_dtype(outputs, call.target),
            cost=len(outputs) * outputs.shape[2] * (4 if unbiased or classwise.are_few(outputs) else 1),
            logits=self.normalized,
            from_moments=MomentFormula(self._theta_and_partition, self._terms_of_means),
        )

    def running_losses(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Return the losses of ensembles that average θ."""
        return self.loss(running_mean(self._theta(outputs, target, inputs.working_dtype(outputs))), target)

    def _theta(self, outputs: Tensor, target: Tensor, dtype: torch.dtype) -> Tensor:
        outputs = outputs.to(inputs.widest_dtype(outputs) if self.float64 else dtype)
        return self.natural(outputs if self.link is None else self.link(outputs), target)

    def _formula(self, part: Prepared) -> Terms:
        groups = part.groups
        theta = self._theta(part.predictions, part.target, part.dtype)
        center = groups.mean(theta)
        own = theta.new_zeros(theta.shape[:2]) if self.normalized else self.log_partition(theta)
        variance = -self.log_partition(center) if self.normalized else groups.mean(own) - self.log_partition(center)
        terms = self.terms(center, variance, part.target)
        if groups.unbiased:
            corrected = _corrected_variance(self, groups, theta, center, own, variance)
            corrected = corrected.where(variance.isfinite(), variance)
            terms |= {"variance": corrected, "bias": terms["bias"] + (variance - corrected)}
        return {name: values.to(part.dtype) for name, values in terms.items()}

    def _theta_and_partition(self, part: Prepared) -> Tensor:
        """Return each member's θ and then, unless it is 0, its A(θ). Their means give the plug-in estimate."""
        theta = self._theta(part.predictions, part.target, part.dtype)
        return theta if self.normalized else torch.cat([theta, self.log_partition(theta)[..., None]], -1)

    def _terms_of_means(self, part: Prepared, moments: Moments) -> Terms:
        mean = moments.mean
        center, mean_partition = (mean, 0) if self.normalized else (mean[:, :-1], mean[:, -1])
        return self.terms(center, mean_partition - self.log_partition(center), part.target)


def _corrected_variance(
    family: Family, groups: Groups, theta: Tensor, center: Tensor, own: Tensor, plug_in: Tensor
) -> Tensor:
    """Return the jackknife estimate: over members, within each group, or over each factor of a crossing.

    ``own`` is each member's A(θ), and ``center`` and ``plug_in`` are the mean θ and the variance under ``groups``.
    """
    visible = None if groups.mask is None else groups.visible(theta)
    if groups.partition is not None:
        return _within_groups(family, groups, groups.partition, theta, own, visible)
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


def _within_groups(
    family: Family, groups: Groups, partition: Partition, theta: Tensor, own: Tensor, visible: Tensor | None
) -> Tensor:
    """Pool the groups' jackknife estimates by their degrees of freedom. Groups of one size are worked out at once."""
    weighted = own.new_zeros(partition.size, own.shape[1])
    for numbers, members in partition.by_size():
        seen = None if visible is None else _side_by_side(visible, members)
        degrees = len(members[0]) - 1 if seen is None else (seen.sum(0) - 1).clamp(min=0)
        variances = _jackknife(family, _side_by_side(theta, members), _side_by_side(own, members), seen)
        variances = variances if seen is None else variances.where(seen.sum(0) > 1, 0)
        weighted[_index(numbers, own)] = variances.to(own.dtype) * degrees
    total = sums_without_each(weighted) if groups.leave_out else weighted.sum(0)
    return total / groups.degrees(total).clamp(min=1)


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
        # Taking a member out of the mean is several times faster than adding up the others. But an outlier or an
        # infinity costs its digits, and finding that out would make a device wait.
        if classwise.eager_on_cpu(theta):
            count = members.count(own, own.ndim)
            gaps = family.gaps(theta, center, (1 / (1 - count.double())).where(count > 1, 0)[..., None])
            if gaps is not None and inputs.is_finite(gaps.sum()):
                return plug_in + (count - 1) * members.mean(gaps)
    visible = torch.ones_like(own) if visible is None else visible
    shape = levels or [len(theta)]
    theta = theta.to(inputs.widest_dtype(theta)).unflatten(0, shape)
    return members.mean(own) - _at_the_mean(family, theta, visible.unflatten(0, shape), len(shape))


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
