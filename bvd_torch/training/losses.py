"""Training losses for one member and for a block."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._utils.choices import DEFAULT_LOSSES
from .._utils.python_state import own_copy
from .checks.tensor_hooks import TensorHookGuard
from .errors import refused_by_torch
from .forward import Forward

LossFunction = Callable[[Tensor, Tensor], Tensor]
Randomness = Literal["different", "same"]
_NEGLIGIBLE = 1e-20


class Loss:
    """A config's loss, ready for ``device`` and ``dtype``. One that is an object is this block's own copy.

    A built-in loss is summed over outputs, and averaged over the rows and positions that are not ignored.
    """

    def __init__(
        self,
        loss: str | LossFunction | None,
        forward: Forward,
        dtype: torch.dtype,
        device: torch.device,
        randomness: Randomness = "different",
    ) -> None:
        loss = own_copy(loss)
        if isinstance(loss, nn.Module):  # it may hold class weights
            loss.to(device, dtype)
        self.custom: LossFunction | None = loss if callable(loss) else None
        self._built_in = None if callable(loss) else loss or DEFAULT_LOSSES[forward.head.name]
        self._head = forward.head
        self._class_dim = forward.class_dim
        self._randomness = randomness

    @property
    def name(self) -> str | None:
        """That of a built-in loss, if each row has one target that counts."""
        return self._built_in if self._head.is_plain else None

    def of_member(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The mean over a batch."""
        if self.custom is None:
            if self.name == "cross_entropy":
                return F.cross_entropy(outputs, labels)
            return self.of_block(outputs[None], labels[None])[0]
        if self._head.positions:  # the user's loss gets the layouts of the user's model and of y
            outputs = outputs[..., 0] if self._head.outputs == 1 else outputs.movedim(-1, self._class_dim or -1)
            labels = labels if self._head.classifies else labels[..., 0]
        value = self.custom(outputs, labels)
        if not isinstance(value, Tensor) or value.ndim != 0:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"loss must return a 0-dim tensor for a batch, but returns {found}")
        return value

    def of_block(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each member's loss ``(members,)``. The gradient of their sum is each one's own, undivided."""
        if self.custom is not None:
            with refused_by_torch(), TensorHookGuard():
                return torch.func.vmap(self.of_member, randomness=self._randomness)(outputs, labels)
        if self.name == "cross_entropy":
            # With the batch last, the softmax over a few classes runs along whole vectors.
            return F.log_softmax(outputs.mT, 1).gather(1, labels[:, None]).sum((1, 2)) / -outputs.shape[1]
        if self.name is not None:
            return _FORMULAS[self.name](outputs, labels).sum(2).sum(1) / outputs.shape[1]
        losses, counts = self.of_rows(outputs, labels)
        return losses.sum(1) / counts.sum(1).clamp(min=1)

    def of_rows(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """A built-in loss summed within each row, and the positions that count there: both ``(members, batch)``."""
        assert self._built_in is not None
        counted = self._head.counts(labels)
        terms = _FORMULAS[self._built_in](outputs, labels.where(counted, 0))
        counted = counted[..., None] if self._head.classifies else counted
        counts = counted.any(-1, keepdim=True).flatten(2).sum(2)
        return terms.where(counted, 0).flatten(2).sum(2), counts

    def with_grad_output(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """``of_block``, and the gradient of its sum by the outputs in memory of its own."""
        batch = outputs.shape[1]
        if self.name == "cross_entropy":
            losses, grad_output = _cross_entropy(outputs.mT, labels[:, None])
            return losses, grad_output.mT.mul_(1 / batch)
        if self.name == "squared":
            if labels.is_floating_point():
                errors = outputs - labels
            else:
                errors = outputs.mT.clone().scatter_(1, labels[:, None], -1.0, reduce="add").mT
            return errors.square().sum((1, 2)) / batch, errors.mul_(2 / batch)
        with torch.enable_grad(), nullcontext() if self.custom is None else refused_by_torch():
            outputs = outputs.detach().requires_grad_()
            losses = self.of_block(outputs, labels)
            return losses.detach(), torch.autograd.grad(losses.sum(), outputs)[0].clone()


def _cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Mean losses and the softmax less the one-hot labels, for logits ``(members, classes, batch)``."""
    probabilities = logits.softmax(1)
    # The log of the softmax's denominator, from the one class whose probability cannot underflow.
    log_partition = logits.amax(1, keepdim=True) - probabilities.amax(1, keepdim=True).log_()
    losses = log_partition.sub_(logits.gather(1, labels)).mean((1, 2))
    if logits.is_cpu and logits.dtype == torch.float32:
        # A confident net's least probabilities are subnormal, which slows every later product on Intel CPUs.
        F.threshold(probabilities, _NEGLIGIBLE, 0.0, inplace=True)
    return losses, probabilities.scatter_(1, labels, -1.0, reduce="add")


def _negative_log_softmax(logits: Tensor, labels: Tensor) -> Tensor:
    return -logits.log_softmax(-1).gather(-1, labels[..., None])


def _squared_error(outputs: Tensor, labels: Tensor) -> Tensor:
    """Class numbers stand for one-hot rows."""
    if not labels.is_floating_point():
        labels = (labels[..., None] == torch.arange(outputs.shape[-1], device=labels.device)).to(outputs.dtype)
    return (outputs - labels).square()


def _gaussian_nll(outputs: Tensor, labels: Tensor) -> Tensor:
    means, log_variances = outputs.chunk(2, -1)
    return (log_variances + (means - labels).square() * (-log_variances).exp()) / 2


# Each gives terms along a last axis, whose sum is the loss at a position. Constants are left out, as in torch.
_FORMULAS: dict[str, LossFunction] = {
    "cross_entropy": _negative_log_softmax,
    "squared": _squared_error,
    "binary_cross_entropy": partial(F.binary_cross_entropy_with_logits, reduction="none"),
    "poisson": partial(F.poisson_nll_loss, reduction="none"),
    "gaussian_nll": _gaussian_nll,
}
