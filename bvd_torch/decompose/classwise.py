"""Operations over the last axis, that of the classes, each by the layout that is fastest for their number."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

# A CPU's kernels work along the innermost axis, and an AVX-512 vector holds this many floats.
_VECTOR = 16
# From this many classes, NumPy's argmax on one thread is ahead of torch's on two.
_NUMPY_CLASSES = 64


def eager_on_cpu(scores: Tensor) -> bool:
    """Tell whether values can be read at no cost, and code may branch on them."""
    return scores.device.type == "cpu" and not torch.compiler.is_compiling()


def are_few(scores: Tensor) -> bool:
    """Tell whether the classes fill no vector, so that it pays to lay the points innermost."""
    return scores.shape[-1] < _VECTOR and eager_on_cpu(scores)


def softmax(logits: Tensor) -> Tensor:
    return logits.mT.softmax(-2).mT if are_few(logits) else logits.softmax(-1)


def log_softmax(logits: Tensor) -> Tensor:
    return logits.mT.log_softmax(-2).mT if are_few(logits) else logits.log_softmax(-1)


def first_max(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Compute ``scores.max(-1)``, for ``(members, points, classes)`` without gradients.

    A NaN is the greatest score, and its class is then any valid one.
    """
    classes = scores.shape[-1]
    if not eager_on_cpu(scores) or scores.dtype not in (torch.float32, torch.float64):
        return scores.max(-1)
    if are_few(scores):
        by_class = scores.mT.clone(memory_format=torch.contiguous_format)
        top = by_class.amax(1, keepdim=True)
        classes_after = torch.arange(classes - 1, -1, -1, dtype=scores.dtype, device="cpu")
        after_the_first = by_class.eq_(top).mul_(classes_after[:, None]).amax(1)
        return top[:, 0], after_the_first.neg_().add_(classes - 1).long()
    if classes < _NUMPY_CLASSES:
        return scores.max(-1)
    # A member at a time, or NumPy would copy the whole slice.
    indices = torch.from_numpy(np.stack([member.argmax(-1) for member in scores.numpy()]))
    return scores.gather(2, indices[:, :, None])[:, :, 0], indices


def squared_norm(rows: Tensor) -> Tensor:
    """Sum squares along the last axis. A norm needs no temporary, but is slow on strides and not smooth at 0."""
    if rows.requires_grad or torch.compiler.is_compiling() or rows.stride(-1) != 1:
        return rows.square().sum(-1)
    return torch.linalg.vector_norm(rows, dim=-1).square_()


def one_hot(labels: Tensor, classes: int, dtype: torch.dtype) -> Tensor:
    """Encode labels as one-hot rows. Unlike torch's own, it does not read the labels to check them."""
    return (labels[..., None] == torch.arange(classes, device=labels.device)).to(dtype)
