"""Training losses for one member and for a block."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._utils.python_state import own_copy
from .checks.tensor_hooks import TensorHookGuard
from .errors import refused_by_torch

LossFunction = Callable[[Tensor, Tensor], Tensor]
Randomness = Literal["different", "same"]
_NEGLIGIBLE = 1e-20


class Loss:
    """A config's loss, ready for ``device`` and ``dtype``. One that is an object is this block's own copy."""

    def __init__(
        self,
        loss: str | LossFunction | None,
        classifies: bool,
        dtype: torch.dtype,
        device: torch.device,
        randomness: Randomness = "different",
    ) -> None:
        loss = own_copy(loss)
        if isinstance(loss, nn.Module):  # it may hold class weights
            loss.to(device, dtype)
        self.custom: LossFunction | None = loss if callable(loss) else None
        self._randomness = randomness
        self._squared = loss == "squared" or not classifies
        self.name = None if self.custom is not None else "squared" if self._squared else "cross_entropy"

    def of_member(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The mean over a batch, for outputs ``(batch, outputs)``."""
        if self.custom is not None:
            value = self.custom(outputs, labels)
            if not isinstance(value, Tensor) or value.ndim != 0:
                found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
                raise ValueError(f"loss must return a 0-dim tensor for a batch, but returns {found}")
            return value
        if self._squared:
            return squared_errors(outputs, labels).mean()
        return F.cross_entropy(outputs, labels)

    def of_block(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each member's loss ``(members,)``. The gradient of their sum is each one's own, undivided."""
        if self.custom is not None:
            with refused_by_torch(), TensorHookGuard():
                return torch.func.vmap(self.of_member, randomness=self._randomness)(outputs, labels)
        if self._squared:
            return squared_errors(outputs, labels).sum(1) / outputs.shape[1]
        # With the batch last, the softmax over a few classes runs along whole vectors.
        return F.log_softmax(outputs.mT, 1).gather(1, labels[:, None]).sum((1, 2)) / -outputs.shape[1]

    def with_grad_output(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """``of_block``, and the gradient of its sum by the outputs in memory of its own."""
        if self.custom is not None:
            with torch.enable_grad(), refused_by_torch():
                outputs = outputs.detach().requires_grad_()
                losses = self.of_block(outputs, labels)
                return losses.detach(), torch.autograd.grad(losses.sum(), outputs)[0].clone()
        batch = outputs.shape[1]
        if not self._squared:
            losses, grad_output = _cross_entropy(outputs.mT, labels[:, None])
            return losses, grad_output.mT.mul_(1 / batch)
        if labels.is_floating_point():
            errors = outputs - labels
        else:
            errors = outputs.mT.clone().scatter_(1, labels[:, None], -1.0, reduce="add").mT
        return errors.square().sum((1, 2)) / batch, errors.mul_(2 / batch)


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


def squared_errors(outputs: Tensor, labels: Tensor) -> Tensor:
    """Summed over outputs. Class numbers stand for one-hot rows."""
    if not labels.is_floating_point():
        labels = (labels[..., None] == torch.arange(outputs.shape[-1], device=labels.device)).to(outputs.dtype)
    return (outputs - labels).square().sum(-1)
