"""Training losses for one member and for a block."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._utils import torch_compat
from .._utils.choices import DEFAULT_LOSSES
from ..data.labels import DEFAULT_IGNORE_INDEX
from ..identity import own_copy
from .augment import MixedLabels
from .forward import Forward, Head

LossFunction = Callable[[Tensor, Tensor], Tensor]
_TORCH_MODULES: dict[Callable[..., Tensor], type[nn.Module]] = {
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    F.mse_loss: nn.MSELoss,
}


class Loss:
    """A config's loss, ready for ``device`` and ``dtype``. One that is an object is this block's own copy.

    A built-in loss is summed over outputs, and averaged over the rows and positions that are not ignored. torch's
    own losses are taken as built-in ones where they compute the same.
    """

    def __init__(
        self, loss: str | LossFunction | None, forward: Forward, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._forward = forward
        self._head = head = forward.head
        self.custom: LossFunction | None = None
        self._built_in = _as_built_in(loss, head)
        if self._built_in is None:
            self.custom = own_copy(loss)
            if isinstance(self.custom, nn.Module):  # it may hold class weights
                self.custom.to(device, dtype)
        self.is_over_classes = bool(_torch_settings(loss, F.cross_entropy) or _torch_settings(loss, F.nll_loss))
        # Those losses of torch's need the classes second, wherever the model has them.
        self._class_dim = 1 if self.is_over_classes else forward.class_dim or -1

    @property
    def name(self) -> str | None:
        """The name of the loss, if it is built in and each row has one target that counts."""
        return self._built_in if self._head.is_plain else None

    def of_member(self, outputs: Tensor, labels: Tensor | MixedLabels) -> Tensor:
        """Return one member's mean loss over a batch."""
        if isinstance(labels, MixedLabels):
            return labels.blend(partial(self.of_member, outputs))
        if self.custom is None:
            if self.name == "cross_entropy":
                return F.cross_entropy(outputs, labels)
            return self.of_block(outputs[None], labels[None])[0]
        value = self.custom(*self._as_the_user_has_them(outputs, labels))
        if not isinstance(value, Tensor) or value.ndim != 0:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"loss must return a 0-dim tensor for a batch, but returns {found}; take its mean")
        return value

    def _as_the_user_has_them(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Lay the outputs and the labels out as the user's loss expects them."""
        forward = self._forward
        if forward.label_shape is not None:
            labels = labels.reshape(len(labels), *forward.label_shape)
        if forward.raw_in_training:
            return outputs, labels
        if forward.output_shape is not None:
            return outputs.reshape(len(outputs), *forward.output_shape), labels
        return outputs.movedim(-1, self._class_dim), labels

    def of_block(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return a built-in loss for each member ``(members,)``, of outputs ``(members, batch, ...)``."""
        if self.name == "cross_entropy":
            # With the batch last, the softmax over a few classes runs along whole vectors.
            return F.log_softmax(outputs.mT, 1).gather(1, labels[:, None]).sum((1, 2)) / -outputs.shape[1]
        if self.name is not None:
            return _FORMULAS[self.name](outputs, labels).sum(2).sum(1) / outputs.shape[1]
        losses, counts = self.of_rows(outputs, labels)
        return losses.sum(1) / counts.sum(1).clamp(min=1)

    def of_rows(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return a built-in loss summed within each row, and how many positions count: both ``(members, batch)``."""
        assert self._built_in is not None
        counted = self._head.counts(labels)
        terms = _FORMULAS[self._built_in](outputs, labels.where(counted, 0))
        counted = counted[..., None] if self._head.classifies else counted
        counts = counted.any(-1, keepdim=True).flatten(2).sum(2)
        return terms.where(counted, 0).flatten(2).sum(2), counts


def _as_built_in(loss: Any, head: Head) -> str | None:
    """Return the name of the built-in loss that computes the same, if there is one."""
    if not callable(loss):
        name: str = loss or DEFAULT_LOSSES[head.name]
        if head.name == "probabilities" and name != "squared":
            return "cross_entropy_of_probabilities" if head.classifies else "binary_cross_entropy_of_probabilities"
        return name
    if head.classifies:
        settings = _torch_settings(loss, F.cross_entropy)
        ignored = DEFAULT_IGNORE_INDEX if head.ignore_index is None else head.ignore_index
        return "cross_entropy" if _is_plain_mean(settings) and settings["ignore_index"] == ignored else None
    if head.outputs > 1 or head.ignore_index is not None:  # torch averages over outputs, and ignores no values
        return None
    if _is_plain_mean(_torch_settings(loss, F.binary_cross_entropy_with_logits)):
        return "binary_cross_entropy"
    return "squared" if _is_plain_mean(_torch_settings(loss, F.mse_loss)) else None


def _torch_settings(loss: Any, function: Callable[..., Tensor]) -> dict[str, Any]:
    """Return the arguments that the loss gives this function of torch's, or nothing if it calls another."""
    if (
        type(loss) is _TORCH_MODULES[function]
        and "forward" not in vars(loss)
        and not torch_compat.has_forward_hooks(loss)
    ):
        return vars(loss) | dict(loss.named_buffers())
    if loss is function:
        loss = partial(function)
    if type(loss) is not partial or loss.func is not function or loss.args:
        return {}
    return {name: p.default for name, p in inspect.signature(loss).parameters.items()}


def _is_plain_mean(settings: dict[str, Any]) -> bool:
    unset = all(settings.get(name) is None for name in ("weight", "pos_weight", "size_average", "reduce"))
    return unset and settings.get("reduction") == "mean" and not settings.get("label_smoothing")


def _negative_log_softmax(logits: Tensor, labels: Tensor) -> Tensor:
    return -logits.log_softmax(-1).gather(-1, labels[..., None])


def _negative_log(probabilities: Tensor, labels: Tensor) -> Tensor:
    return -probabilities.gather(-1, labels[..., None]).clamp(min=torch.finfo(probabilities.dtype).tiny).log()


def _squared_error(outputs: Tensor, labels: Tensor) -> Tensor:
    """Square the errors. Class numbers stand for one-hot rows."""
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
    "cross_entropy_of_probabilities": _negative_log,
    "binary_cross_entropy_of_probabilities": partial(F.binary_cross_entropy, reduction="none"),
    "poisson": partial(F.poisson_nll_loss, reduction="none"),
    "gaussian_nll": _gaussian_nll,
}
