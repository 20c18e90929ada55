"""Class labels that number a model's output channels: those of pixels and tokens, some of which may be ignored."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils.arguments import check_int
from .labels import label_array

# torch's losses leave out labels with this value.
DEFAULT_IGNORE_INDEX = -100


def is_dense(y: Any) -> bool:
    return label_array(y).shape[1:] not in ((), (1,))


def read_class_numbers(y: Any, name: str) -> Tensor:
    """``(rows, ...)`` as int64."""
    array = label_array(y)
    if array.ndim == 0 or array.dtype.kind not in "biuf" or (array.dtype.kind == "f" and (array % 1 != 0).any()):
        raise ValueError(
            f"with several labels a row, ignore_index or num_classes, {name} must hold class numbers, but is "
            f"{array.dtype} of shape {array.shape}; for several values a row, give task='regression'"
        )
    numbers = torch.from_numpy(array.astype(np.int64))
    return numbers[:, 0] if numbers.shape[1:] == (1,) else numbers


def find_ignore_index(ignore_index: Any, *labels: Tensor) -> int | None:
    """Without one, torch's default counts as ignored if any label has it."""
    if ignore_index is not None:
        return check_int(ignore_index, "ignore_index", least=-(2**63))
    return DEFAULT_IGNORE_INDEX if any((own == DEFAULT_IGNORE_INDEX).any() for own in labels) else None


def count_classes(y: Tensor, y_eval: Tensor, ignore_index: int | None, num_classes: Any) -> int:
    """The classes are 0 up to the largest label, unless ``num_classes`` says that there are more."""
    check_shape(y_eval, "y_eval", y)
    named = {"y": y, "y_eval": y_eval}
    if num_classes is None:
        num_classes = 1 + max(int(_counted(labels, name, ignore_index).max()) for name, labels in named.items())
    count = check_int(num_classes, "the number of classes", least=2)
    for name, labels in named.items():
        check_class_numbers(labels, name, count, ignore_index)
    return count


def check_shape(labels: Tensor, name: str, y: Tensor) -> None:
    if labels.shape[1:] != y.shape[1:]:
        raise ValueError(f"a row of y has shape {tuple(y.shape[1:])} but one of {name} {tuple(labels.shape[1:])}")


def check_class_numbers(labels: Tensor, name: str, count: int, ignore_index: int | None) -> None:
    counted = _counted(labels, name, ignore_index)
    if len(unknown := counted[(counted < 0) | (counted >= count)]):
        raise ValueError(
            f"{name} has the unknown class {int(unknown[0])}; the classes are 0 to {count - 1}. If such labels are "
            f"to be left out, give Data ignore_index={int(unknown[0])}"
        )


def _counted(labels: Tensor, name: str, ignore_index: int | None) -> Tensor:
    counted = labels.flatten() if ignore_index is None else labels[labels != ignore_index]
    if not len(counted):
        raise ValueError(f"every label of {name} is the ignore_index, {ignore_index}")
    return counted
