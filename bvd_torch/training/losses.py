"""Training losses for one member and for a block."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .job import Job

Randomness = Literal["different", "same"]
_NEGLIGIBLE = 1e-20


class Loss:
    """The recipe's loss, ready for ``device`` and ``dtype``."""

    def __init__(self, job: Job, dtype: torch.dtype, device: torch.device) -> None:
        loss = job.config.loss
        if isinstance(loss, nn.Module):  # it may hold class weights, and is the caller's object
            loss = copy.deepcopy(loss).to(device, dtype)
        self.custom: Callable[[Tensor, Tensor], Tensor] | None = loss if callable(loss) else None
        self._squared = loss == "squared" or not job.classifies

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

    def of_block(self, outputs: Tensor, labels: Tensor, randomness: Randomness = "different") -> Tensor:
        """The sum of the members' losses, so that each gets its own gradient, undivided."""
        if self.custom is not None:
            return torch.func.vmap(self.of_member, randomness=randomness)(outputs, labels).sum()
        if self._squared:
            return squared_errors(outputs, labels).sum() / outputs.shape[1]
        # With the batch last, the softmax over a few classes runs along whole vectors.
        return F.log_softmax(outputs.mT, 1).gather(1, labels[:, None]).sum() / -outputs.shape[1]

    def grad_output(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The gradient of ``of_block`` by the outputs, in memory of its own."""
        if self.custom is not None:
            with torch.enable_grad():
                outputs = outputs.detach().requires_grad_()
                return torch.autograd.grad(self.of_block(outputs, labels), outputs)[0].clone()
        if not labels.is_floating_point():
            grad_output = outputs.mT.clone() if self._squared else _probabilities(outputs.mT)
            grad_output = grad_output.scatter_(1, labels[:, None], -1.0, reduce="add").mT
        else:
            grad_output = outputs - labels
        return grad_output.mul_((2 if self._squared else 1) / outputs.shape[1])


def _probabilities(logits: Tensor) -> Tensor:
    """A confident net's least probabilities are subnormal, which slows every later product on Intel CPUs."""
    probabilities = logits.softmax(1)
    if logits.is_cpu and logits.dtype == torch.float32:
        F.threshold(probabilities, _NEGLIGIBLE, 0.0, inplace=True)
    return probabilities


def squared_errors(outputs: Tensor, labels: Tensor) -> Tensor:
    """Summed over outputs. Class numbers stand for one-hot rows."""
    if not labels.is_floating_point():
        labels = (labels[..., None] == torch.arange(outputs.shape[-1], device=labels.device)).to(outputs.dtype)
    return (outputs - labels).square().sum(-1)
