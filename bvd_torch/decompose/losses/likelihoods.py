"""The four negative log-likelihoods: categorical, Bernoulli, Poisson and Gaussian. ``bregman`` has their formula."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import classwise, inputs
from ..call import Call, Shared, compute, read_call
from ..prepared import Prepared, Terms
from ..spec import FromRun, LossSpec, Predictions, class_zero, register
from ..terms import Decomposition
from .bregman import Family

_CERTAIN = -1e4  # a logit that adds nothing to any term beside the label 0


def cross_entropy(
    logits: Any,
    target: Any,
    *,
    from_logits: bool | None = None,
    weights: Any = None,
    groups: Any = None,
    clusters: Any = None,
    mask: Any = None,
    ignore_index: int | None = None,
    class_dim: int | None = -1,
    unbiased: bool = True,
    validate: bool = True,
) -> Decomposition:
    """Split cross-entropy, in nats, as Pfau (2013) does. Differentiable.

    With q a member's softmax, q* ∝ exp(mean log q) and f the distribution of the class:
    ``bias = KL(f ‖ q*)``, ``variance = mean KL(q* ‖ q)`` and ``noise = H(f)``.

    Args:
        logits: ``(members, points, classes)``.
        target: labels ``(points,)``, or the true class distribution ``(points, classes)``.
        from_logits: false means that ``logits`` holds probabilities, and true that it does not. The default refuses
            rows that look like probabilities.
        weights: P(x), ``(points,)``, on any scale.
        groups: each member's group, ``(members,)``. It acts on the error bars and on the jackknife.
        clusters: each point's cluster, ``(points,)``; error bars then treat a cluster as one draw.
        mask: boolean ``(members, points)``, false where a member does not count.
        ignore_index: a target value that marks a point to leave out.
        class_dim: for dense logits ``(members, items, ...)``, their axis of classes. The other axes are points,
            and each item is a cluster.
        unbiased: correct for the finite number of members by the jackknife. False gives the plug-in estimate, whose
            variance is too low by about 1 / N of itself, and whose bias is too high by as much.
        validate: false skips the checks that read values, so that nothing waits for the device.

    >>> print(cross_entropy(torch.tensor([[[1e4, 0.0]], [[0.0, 1e4]]]), torch.tensor([0]), unbiased=False))
    cross-entropy loss 5000 = bias 0.6931 + variance 4999 + noise 0 (plug-in estimate; the bias includes the noise)
    """
    shared = Shared(weights, groups, clusters, mask, ignore_index, class_dim, unbiased, validate)
    return compute(read_call(CROSS_ENTROPY, logits, shared, target=target, from_logits=from_logits))


class Categorical(Family):
    """θ is the log probabilities. A target is labels ``(points, 1)`` or a distribution ``(points, classes)``."""

    normalized = True

    def natural(self, outputs: Tensor, target: Tensor) -> Tensor:
        return classwise.log_softmax(outputs)

    def log_partition(self, theta: Tensor) -> Tensor:
        return theta.logsumexp(-1)

    def loss(self, theta: Tensor, target: Tensor) -> Tensor:
        return _cross_entropy(classwise.log_softmax(theta), target)

    def noise(self, target: Tensor) -> Tensor | None:
        return _entropy(target.to(inputs.working_dtype(target))) if target.is_floating_point() else None

    def terms(self, center: Tensor, variance: Tensor, target: Tensor) -> Terms:
        # This form of the loss stays defined where members rule out every class between them, and q* does not exist.
        return super().terms(center, variance, target) | {"loss": _cross_entropy(center, target)}

    def gaps(self, theta: Tensor, center: Tensor, step: Tensor) -> Tensor | None:
        """Compute ``log(1 + Σ q* (exp δ − 1))``, which keeps its digits in float32. δ is the change of the center."""
        if theta.dtype != torch.float32:
            return super().gaps(theta, center, step)
        step = step.float()
        central = classwise.log_softmax(center)
        floored = central.clamp(min=-40)  # what is taken off here goes into δ, so that q* cannot underflow
        ratios = (theta * step).add_(central - floored - step * center).exp_()
        ratios = ratios - 1 if ratios.requires_grad else ratios.sub_(1)
        gaps = ratios.mul_(floored.exp()).sum(-1).double().add_(1).log()
        return gaps if center.abs().amax() < 1e3 and gaps.amin() > -9 else None


def _cross_entropy(log_q: Tensor, target: Tensor) -> Tensor:
    if target.is_floating_point():
        return -(target * log_q.where(target > 0, 0)).sum(-1).to(log_q.dtype)
    return -log_q.gather(-1, target.expand(*log_q.shape[:-1], 1))[..., 0]


def _entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.where(probabilities > 0, 1).log()).sum(-1) + 0.0  # never -0


def _prepare_cross_entropy(call: Call, from_logits: bool | None = None) -> Prepared:
    logits = call.predictions
    target = inputs.read_classes("target", call.target, inputs.count_classes(logits), call.validate)
    if call.validate and from_logits is None:
        inputs.check_logits(logits, "Pass from_logits=False if that is what they are, and else from_logits=True")
    elif call.validate and not from_logits:
        inputs.check_members_finite(logits)
        inputs.check_probabilities(logits, "with from_logits=False, predictions")
    family = Categorical(torch.log if call.spec.converts(call.options) else None)
    return family.prepare(
        call, logits, target, "cross-entropy", noise="estimated" if target.is_floating_point() else None
    )


def _logits_of_run(run: Predictions, options: Mapping[str, Any]) -> FromRun:
    run.check_logits(options)
    return run.outputs, {"target": run.best_target(options), "from_logits": True}


def _needs_logits(run: Predictions) -> str | None:
    if run.output == "logits":
        return None
    other = "binary_cross_entropy" if run.output == "binary_logits" else "squared"
    return f"cross-entropy needs logits over classes, but this run's outputs are {run.output!r}; use {other}"


def binary_cross_entropy(
    logits: Any,
    target: Any,
    *,
    from_logits: bool | None = None,
    weights: Any = None,
    groups: Any = None,
    clusters: Any = None,
    mask: Any = None,
    ignore_index: int | None = None,
    class_dim: int | None = -1,
    unbiased: bool = True,
    validate: bool = True,
) -> Decomposition:
    """Split binary cross-entropy, in nats, summed over labels and averaged over points. Differentiable.

    With q a member's sigmoid, q* the sigmoid of the members' mean logit and f the probability of the label:
    ``bias = KL(f ‖ q*)``, ``variance = mean KL(q* ‖ q)`` and ``noise = H(f)``.

    ``logits`` is ``(members, points)`` or ``(members, points, labels)``. ``target`` has the shape of one member's
    logits, and holds 0 and 1 or true probabilities. The other arguments are those of ``cross_entropy``. By default,
    logits that all lie between 0 and 1 are refused, as they look like probabilities.

    >>> binary_cross_entropy(torch.tensor([[2.0], [-2.0]]), torch.tensor([1]), unbiased=False).bias
    tensor(0.6931)
    """
    shared = Shared(weights, groups, clusters, mask, ignore_index, class_dim, unbiased, validate)
    return compute(read_call(BINARY_CROSS_ENTROPY, logits, shared, target=target, from_logits=from_logits))


class Bernoulli(Family):
    """θ is the log odds of the less likely label, so that A keeps its digits where members are sure and right."""

    def natural(self, outputs: Tensor, target: Tensor) -> Tensor:
        return outputs.where(target <= 0.5, -outputs)

    def log_partition(self, theta: Tensor) -> Tensor:
        return -F.logsigmoid(-theta).sum(-1)

    def loss(self, theta: Tensor, target: Tensor) -> Tensor:
        return self.log_partition(theta) - (target.where(target <= 0.5, 1 - target) * theta).sum(-1)

    def noise(self, target: Tensor) -> Tensor:
        return _entropy(torch.cat([target, 1 - target], -1))


def _prepare_binary(call: Call, from_logits: bool | None = None) -> Prepared:
    outputs, target = _read_values(call)
    if call.validate and (at := inputs.first_where((target < 0) | (target > 1))):
        raise ValueError(f"target must be 0, 1 or a probability, but holds {target[at].item():g} at point {at[0]}")
    if call.validate and from_logits is None:
        values = inputs.sample_points(outputs)
        if (values > 0).any() and ((values >= 0) & (values <= 1) | (values == _CERTAIN)).all():
            raise ValueError(
                "logits are needed, but the outputs all lie between 0 and 1, as probabilities do. Pass "
                "from_logits=False if that is what they are, and else from_logits=True"
            )
    elif call.validate and not from_logits and (at := inputs.first_where((outputs <= 0) | (outputs >= 1))):
        raise ValueError(
            "with from_logits=False, predictions must be probabilities strictly between 0 and 1, so that their logits "
            f"are finite, but member {at[0]} has {outputs[at].item():g} at point {at[1]}; clamp them, or pass logits"
        )
    family = Bernoulli(torch.logit if call.spec.converts(call.options) else None)
    noise = "if positive" if target.is_floating_point() else None
    target = target.to(inputs.working_dtype(outputs, target))
    return family.prepare(call, outputs, target, "binary cross-entropy", noise=noise)


def poisson(
    log_rates: Any,
    counts: Any,
    *,
    log_input: bool | None = None,
    weights: Any = None,
    groups: Any = None,
    clusters: Any = None,
    mask: Any = None,
    ignore_index: int | None = None,
    class_dim: int | None = -1,
    unbiased: bool = True,
    validate: bool = True,
) -> Decomposition:
    """Split Poisson loss, in nats, summed over outputs and averaged over points. Differentiable.

    The loss is half the deviance, ``D(y, λ) = λ − y + y log(y / λ)``: the negative log-likelihood less that of the
    rate λ = y. With λ* the members' geometric mean, ``bias = D(y, λ*)`` and ``variance = mean λ − λ*``.

    ``log_rates`` is ``(members, points)`` or ``(members, points, outputs)``, and ``counts`` has the shape of one
    member's. ``log_input=False`` means that it holds the rates themselves. By default, outputs that look like rates
    are refused: none is negative, and their mean is that of the counts. The other arguments are those of
    ``cross_entropy``.

    >>> poisson(torch.tensor([[1.0], [4.0]]).log(), torch.tensor([2]), unbiased=False).variance
    tensor(0.5000)
    """
    shared = Shared(weights, groups, clusters, mask, ignore_index, class_dim, unbiased, validate)
    return compute(read_call(POISSON, log_rates, shared, target=counts, log_input=log_input))


class Poisson(Family):
    """θ is the log rates."""

    float64 = True

    def log_partition(self, theta: Tensor) -> Tensor:
        return theta.exp().sum(-1)

    def loss(self, theta: Tensor, target: Tensor) -> Tensor:
        counts = target.to(theta.dtype)
        return (theta.exp() - counts + counts * (counts.where(counts > 0, 1).log() - theta)).sum(-1)


def _prepare_poisson(call: Call, log_input: bool | None = None) -> Prepared:
    outputs, counts = _read_values(call)
    if call.validate:
        inputs.check_not_negative(counts, "counts")
    if call.validate and log_input is None:
        if outputs[:, :1].amin() >= 0 and outputs.amin() >= 0:  # the first point mostly settles it
            mean = float(outputs.detach().mean(dtype=torch.float32))
            if 2 / 3 * mean < counts.float().mean() < 3 / 2 * mean:
                raise ValueError(
                    f"log rates are needed, but the outputs look like rates: none is negative, and their mean, "
                    f"{mean:.3g}, is near that of the counts. Pass log_input=False if that is what they are, and else "
                    "log_input=True"
                )
    elif call.validate and not log_input and (at := inputs.first_where(outputs <= 0)):
        raise ValueError(f"rates must be positive, but member {at[0]} has {outputs[at].item():g} at point {at[1]}")
    return Poisson(torch.log if call.spec.converts(call.options) else None).prepare(call, outputs, counts, "Poisson")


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
    shared = Shared(weights, groups, clusters, mask, ignore_index, class_dim, unbiased, validate)
    return compute(read_call(GAUSSIAN_NLL, outputs, shared, target=target))


class Gaussian(Family):
    """θ is ``(μ / σ², 1 / σ²)``, with μ measured from the target, so that a common offset costs no digits."""

    float64 = True

    def natural(self, outputs: Tensor, target: Tensor) -> Tensor:
        means, log_variances = outputs.chunk(2, -1)
        precisions = (-log_variances).exp()
        return torch.cat([(means - target) * precisions, precisions], -1)

    def log_partition(self, theta: Tensor) -> Tensor:
        weighted_means, precisions = theta.chunk(2, -1)
        return (weighted_means * (weighted_means / precisions) - precisions.log()).sum(-1) / 2

    def loss(self, theta: Tensor, target: Tensor) -> Tensor:
        """Compute the negative log density. The target is at 0, where that is A and a constant."""
        return self.log_partition(theta) + target.shape[-1] * math.log(2 * math.pi) / 2


def _prepare_gaussian(call: Call) -> Prepared:
    limits = {"loss": (-math.inf, math.inf), "bias": (-math.inf, math.inf)}
    return Gaussian().prepare(call, *_read_values(call, per_target=2), "Gaussian NLL", limits=limits)


def _read_values(call: Call, per_target: int = 1) -> tuple[Tensor, Tensor]:
    """Read the outputs as ``(members, points, per_target * k)`` and the target as ``(points, k)``."""
    outputs = call.predictions[:, :, None] if call.predictions.ndim == 2 else call.predictions
    target = call.target.reshape(len(call.target), -1)
    if outputs.shape[2] != per_target * target.shape[1]:
        rule = "a mean and a log variance" if per_target == 2 else "one output"
        raise ValueError(
            f"predictions must have {rule} for each of the {target.shape[1]} target(s) of a point, but have "
            f"{outputs.shape[2]} output(s) along class_dim"
        )
    if call.validate:
        inputs.check_finite(target, "target")
    return outputs, target


def _needs_output(output: str, loss: str, run: Predictions) -> str | None:
    if run.output == output:
        return None
    return f"{loss} needs a learner with output={output!r}, but this run's outputs are {run.output!r}"


CROSS_ENTROPY = LossSpec(
    function=cross_entropy,
    label="cross-entropy (nats)",
    prepare=_prepare_cross_entropy,
    why_not=_needs_logits,
    from_run=_logits_of_run,
    placeholder_target=class_zero,
    running_losses=Categorical().running_losses,
    conversion=("from_logits", False),
)
BINARY_CROSS_ENTROPY = LossSpec(
    function=binary_cross_entropy,
    label="binary cross-entropy (nats)",
    prepare=_prepare_binary,
    why_not=partial(_needs_output, "binary_logits", "binary cross-entropy"),
    from_run=lambda run, _: (run.outputs, {"target": run.expected_values(), "from_logits": True}),
    running_losses=Bernoulli().running_losses,
    conversion=("from_logits", False),
    neutral=(0, _CERTAIN),
)
POISSON = LossSpec(
    function=poisson,
    label="half Poisson deviance (nats)",
    prepare=_prepare_poisson,
    why_not=partial(_needs_output, "log_rate", "Poisson loss"),
    from_run=lambda run, _: (run.outputs, {"target": run.target, "log_input": True}),
    default_for="log_rate",
    running_losses=Poisson().running_losses,
    conversion=("log_input", False),
    neutral=(1, 0),
)
GAUSSIAN_NLL = LossSpec(
    function=gaussian_nll,
    label="Gaussian negative log-likelihood (nats)",
    prepare=_prepare_gaussian,
    why_not=partial(_needs_output, "gaussian", "the Gaussian negative log-likelihood"),
    placeholder_target=lambda outputs: outputs[0, :, : outputs.shape[2] // 2] if outputs.ndim == 3 else outputs[0],
    default_for="gaussian",
    running_losses=Gaussian().running_losses,
    neutral=(0, 0, -math.log(2 * math.pi)),
)
register(CROSS_ENTROPY, BINARY_CROSS_ENTROPY, POISSON, GAUSSIAN_NLL)
