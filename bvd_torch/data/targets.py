"""The labels of the pool and of the points, read together, as each kind of task needs them.

Dense class labels, those of pixels and tokens, number a model's output channels, and some may be ignored.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils.arguments import check_choice, check_int
from . import features
from .labels import infer_task, label_array, number_classes, read_distribution, read_labels, read_truth, read_values

# torch's losses leave out labels with this value.
DEFAULT_IGNORE_INDEX = -100


@dataclass(frozen=True, eq=False)
class Targets:
    """The fields mean what they do on ``Data``."""

    y: Tensor
    y_eval: Tensor
    classes: tuple[Any, ...] | None = None
    expected: Tensor | None = None
    noise: Tensor | None = None
    ignore_index: int | None = None


@dataclass(frozen=True)
class LabelReader:
    """``numbered`` says that the labels are class numbers already, and are not to be numbered."""

    task: str
    numbered: bool
    ignore_index: int | None
    num_classes: int | None

    @classmethod
    def of(
        cls, y: Any, task: str | None, ignore_index: int | None, num_classes: int | None, *, beside_frame: bool
    ) -> LabelReader:
        features.check_not_sparse(y, "y")
        task = infer_task(y, beside_frame=beside_frame) if task is None else task
        check_choice(task, "task", ("classification", "regression"))
        declared = ignore_index is not None or num_classes is not None
        numbered = task == "classification" and (declared or is_dense(y))
        return cls(task, numbered, ignore_index, num_classes)

    def read(self, y: Any, name: str, rows: int) -> Any:
        """Read labels as a tensor, or as a list of those that are yet to be numbered."""
        read: Any
        if self.task == "regression":
            read = read_values(y, name)
        else:
            read = read_class_numbers(y, name) if self.numbered else read_labels(y, name)
        if len(read) != rows:
            raise ValueError(f"{name} has {len(read)} rows but {name.replace('y', 'x')} has {rows}")
        return read

    def combine(self, y: Any, y_eval: Any, expected: Any, noise: Any) -> Targets:
        """Join what ``read`` gave for each side with the truth at the points, if that is known."""
        if self.task == "regression":
            if y.shape[1:] != y_eval.shape[1:]:
                raise ValueError(f"y has shape {tuple(y.shape)} but y_eval {tuple(y_eval.shape)}: outputs differ")
            if self.num_classes is not None:
                raise ValueError("num_classes is for classification, but the task is regression")
            expected, noise = read_truth(expected, noise, y_eval)
            ignore_index = find_ignore_index(self.ignore_index)
            return Targets(y, y_eval, expected=expected, noise=noise, ignore_index=ignore_index)
        if self.numbered:
            if expected is not None or noise is not None:
                raise ValueError("expected and noise do not go with dense labels, ignore_index or num_classes")
            ignore_index = find_ignore_index(self.ignore_index, y, y_eval)
            count = count_classes(y, y_eval, ignore_index, self.num_classes)
            return Targets(y, y_eval, tuple(range(count)), ignore_index=ignore_index)
        if noise is not None:
            raise ValueError("noise is for regression; in classification it follows from expected")
        expected = None if expected is None else read_distribution(expected, len(y_eval))
        classes, y, y_eval = number_classes(y, y_eval, None if expected is None else expected.shape[1])
        return Targets(y, y_eval, classes, expected)


def is_dense(y: Any) -> bool:
    return label_array(y).shape[1:] not in ((), (1,))


def read_class_numbers(y: Any, name: str) -> Tensor:
    """Read labels ``(rows, ...)`` as int64."""
    array = label_array(y)
    if array.ndim == 0 or array.dtype.kind not in "biuf" or (array.dtype.kind == "f" and (array % 1 != 0).any()):
        raise ValueError(
            f"with several labels a row, ignore_index or num_classes, {name} must hold class numbers, but is "
            f"{array.dtype} of shape {array.shape}; for several values a row, give task='regression'"
        )
    numbers = torch.from_numpy(array.astype(np.int64))
    return numbers[:, 0] if numbers.shape[1:] == (1,) else numbers


def find_ignore_index(ignore_index: Any, *labels: Tensor) -> int | None:
    """Return ``ignore_index``, or without one torch's default if any label has it."""
    if ignore_index is not None:
        return check_int(ignore_index, "ignore_index", least=-(2**63))
    return DEFAULT_IGNORE_INDEX if any((own == DEFAULT_IGNORE_INDEX).any() for own in labels) else None


def count_classes(y: Tensor, y_eval: Tensor, ignore_index: int | None, num_classes: Any) -> int:
    """Count the classes: 0 up to the largest label, unless ``num_classes`` says that there are more."""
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
