"""torch's losses. Any other is traced like a module, so it may be written from these and the other operations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..cpu import functions
from ..cpu.compiler import Int
from ..cpu.elementwise import Lines, put
from ..cpu.emit import Variable
from ..cpu.program import Plan
from ..cpu.values import Pointer, Value, at_least, splat, where
from ..graph import Op, View
from ..tracing import Tracer, matches, operation, refuse, rewrites
from .arithmetic import arithmetic
from .operands import aligned, dims_of, distinct
from .softmax import largest


@dataclass(frozen=True)
class NegativeLogLikelihood(Op):
    """Gives minus the score of the label, after a log-softmax if the scores are ``"logits"``.

    A label is only ever compared, and never used as an index. One that is no class gives 0, and no gradient.
    """

    scores: View
    labels: View
    dim: int
    kind: str  # or "as given"

    def forward(self, plan: Plan) -> None:
        powers = plan.saved[self.out.storage] = plan.new(self.scores.shape), plan.new(self.out.shape)
        arrays = plan[self.scores], plan[self.labels], plan[self.out], *powers
        plan.add(_forward, self.kind, Lines.of(plan, (self.dim,), *arrays))

    def backward(self, plan: Plan) -> None:
        target = plan.gradient_to(self.scores)
        arrays = target, plan[self.labels], plan.gradient(self.out), *plan.saved[self.out.storage]
        plan.add(_backward, self.kind, Lines.of(plan, (self.dim,), *arrays), int(target.adds))


def _forward(_: Pointer, kind: str, lines: Lines) -> None:
    for starts in lines():
        _scores, label, out, _powers, totals = starts
        top = largest(lines, starts) if kind == "logits" else 0
        total, picked, number = (Variable(splat(0)) for _ in range(3))
        for score, _label, _out, power, _total in lines.along(starts):
            shifted = score.load() - top
            picked.value = where(label.load().equals(number.value), shifted, picked.value)
            number.value += 1
            if kind == "logits":
                exponential = functions.exp(shifted)
                power.store(0, exponential)
                total.value += exponential
        is_class = (label.load() >= 0) & (label.load() < number.value)
        totals.store(0, where(is_class, total.value, 0))
        out.store(
            0, where(is_class, functions.log(total.value) - picked.value, 0) if kind == "logits" else -picked.value
        )


def _backward(_: Pointer, kind: str, lines: Lines, adds: Int) -> None:
    for starts in lines():
        _targets, label, gradient, _powers, total = (start.load() for start in starts)
        scale = where(total.equals(0), 0, gradient / total)
        number = Variable(splat(0))
        for target, _label, _gradient, power, _total in lines.along(starts):
            picked = where(label.equals(number.value), gradient, 0)
            number.value += 1
            put(target, power.load() * scale - picked if kind == "logits" else -picked, adds > 0)


def _likelihood(kind: str, tracer: Tracer, scores: Tensor, labels: Tensor, dim: int) -> View:
    """Add the loss of each label. ``labels`` has one element along ``dim``, and so has the result."""
    x, y = aligned(tracer, [scores, labels])
    (dim,) = dims_of(x, dim, "picking a class")
    x = distinct(tracer, x)
    if y.shape != x.narrow(dim, 0, 1).shape:
        refuse("gather, except of one element along its dimension")
    return tracer.add(NegativeLogLikelihood(tracer.new(y.shape, x), x, y, dim, kind))


_of_logits = operation(partial(_likelihood, "logits"))
_minus_picked = operation(partial(_likelihood, "as given"))
rewrites("gather")(lambda input, dim, index: -_minus_picked(input, index, dim))


def _reduced(losses: Tensor, reduction: str = "mean", size_average: Any = None, reduce: Any = None) -> Tensor:
    if size_average is not None or reduce is not None or reduction not in ("mean", "sum", "none"):
        refuse("a loss with size_average or reduce, or with a reduction other than mean, sum or none")
    return losses if reduction == "none" else getattr(losses, reduction)()  # type: ignore[no-any-return]


def _classification(
    of_scores: Callable[..., Tensor],
    tracer: Tracer,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    **reduction: Any,
) -> Tensor:
    least, greatest = tracer.ranges.get(tracer.view(target).storage, (ignore_index, ignore_index))
    with tracer:
        classes = input.shape[1]
        weights = None if weight is None else weight.reshape(classes, *[1] * (input.ndim - 2))
        if target.is_floating_point():
            soft = target * (1 - label_smoothing) + label_smoothing / classes if label_smoothing else target
            return _reduced(-(input.log_softmax(1) * (soft if weights is None else soft * weights)).sum(1), **reduction)
        labels = target.unsqueeze(1)
        counted = labels != ignore_index if least <= ignore_index <= greatest else None
        labels = labels if counted is None else labels.where(counted, -1)
        losses, shares = of_scores(input, labels, 1), counted
        if weights is not None:
            shares = -_minus_picked(weights.expand_as(input), labels, 1)
            losses = losses * shares
        if label_smoothing:
            spread = input.log_softmax(1) if weights is None else input.log_softmax(1) * weights
            losses = losses * (1 - label_smoothing) - spread.mean(1, keepdim=True) * label_smoothing
        losses = (losses if counted is None else losses.where(counted, 0)).squeeze(1)
        if shares is None or reduction.get("reduction", "mean") != "mean":
            return _reduced(losses, **reduction)
        return _reduced(losses, **reduction | {"reduction": "sum"}) / shares.sum()


matches(F.cross_entropy)(partial(_classification, _of_logits))
matches(F.nll_loss)(partial(_classification, _minus_picked))


def _squared_error(x: Value, y: Value) -> tuple[Value, ...]:
    return (x - y) * (x - y), 2 * (x - y), 2 * (y - x)


def _logistic(x: Value, y: Value) -> tuple[Value, ...]:
    return functions.softplus(x) - y * x, functions.sigmoid(x) - y, -x


def _binary_cross_entropy(p: Value, y: Value) -> tuple[Value, ...]:
    """Compute the loss of a probability, within torch's bounds on the logarithm and the gradient."""
    log_p, log_q = (at_least(functions.log(share), -100) for share in (p, 1 - p))
    return -(y * log_p + (1 - y) * log_q), (p - y) / at_least(p * (1 - p), 9.999999960041972e-13), log_q - log_p


_squares, _of_binary_logits, _of_probabilities = (
    operation(partial(arithmetic, formula)) for formula in (_squared_error, _logistic, _binary_cross_entropy)
)


def _weighted(losses: Tensor, weight: Tensor | None = None, **reduction: Any) -> Tensor:
    return _reduced(losses if weight is None else losses * weight, **reduction)


def _unweighted(losses: Tensor, weight: Tensor | None = None, **reduction: Any) -> Tensor:
    if weight is not None:
        refuse("a regression loss with weights")
    return _reduced(losses, **reduction)


@rewrites(F.binary_cross_entropy_with_logits)
def _binary_with_logits(input: Tensor, target: Tensor, pos_weight: Tensor | None = None, **options: Any) -> Tensor:
    losses = _of_binary_logits(input, target)
    return _weighted(
        losses if pos_weight is None else losses - (pos_weight - 1) * target * F.logsigmoid(input), **options
    )


@rewrites(F.huber_loss)
def _huber(input: Tensor, target: Tensor, delta: float = 1.0, **options: Any) -> Tensor:
    size = (input - target).abs()
    return _unweighted(torch.where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta)), **options)


@rewrites(F.smooth_l1_loss)
def _smooth_l1(input: Tensor, target: Tensor, beta: float = 1.0, **options: Any) -> Tensor:
    return _huber(input, target, beta, **options) / beta if beta else _unweighted((input - target).abs(), **options)


@rewrites(F.poisson_nll_loss)
def _poisson(
    input: Tensor, target: Tensor, log_input: bool = True, full: bool = False, eps: float = 1e-8, **options: Any
) -> Tensor:
    if full:
        refuse("poisson_nll_loss with full=True")
    return _reduced(input.exp() - target * input if log_input else input - target * (input + eps).log(), **options)


rewrites(F.mse_loss)(lambda input, target, **options: _unweighted(_squares(input, target), **options))
rewrites(F.l1_loss)(lambda input, target, **options: _unweighted((input - target).abs(), **options))
rewrites(F.binary_cross_entropy)(
    lambda input, target, **options: _weighted(_of_probabilities(input, target), **options)
)
