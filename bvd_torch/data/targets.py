"""The labels of the pool and of the points, read together, as each kind of task needs them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._utils.arguments import check_choice
from . import dense_labels, features, labels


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
        task = labels.infer_task(y, beside_frame=beside_frame) if task is None else task
        check_choice(task, "task", ("classification", "regression"))
        declared = ignore_index is not None or num_classes is not None
        numbered = task == "classification" and (declared or dense_labels.is_dense(y))
        return cls(task, numbered, ignore_index, num_classes)

    def read(self, y: Any, name: str, rows: int) -> Any:
        """A tensor, or a list of labels that are yet to be numbered."""
        read: Any
        if self.task == "regression":
            read = labels.read_values(y, name)
        else:
            read = dense_labels.read_class_numbers(y, name) if self.numbered else labels.read_labels(y, name)
        if len(read) != rows:
            raise ValueError(f"{name} has {len(read)} rows but {name.replace('y', 'x')} has {rows}")
        return read

    def combine(self, y: Any, y_eval: Any, expected: Any, noise: Any) -> Targets:
        """From what ``read`` gave for each side, and the truth at the points if it is known."""
        if self.task == "regression":
            if y.shape[1:] != y_eval.shape[1:]:
                raise ValueError(f"y has shape {tuple(y.shape)} but y_eval {tuple(y_eval.shape)}: outputs differ")
            if self.num_classes is not None:
                raise ValueError("num_classes is for classification, but the task is regression")
            expected, noise = labels.read_truth(expected, noise, y_eval)
            ignore_index = dense_labels.find_ignore_index(self.ignore_index)
            return Targets(y, y_eval, expected=expected, noise=noise, ignore_index=ignore_index)
        if self.numbered:
            if expected is not None or noise is not None:
                raise ValueError("expected and noise do not go with dense labels, ignore_index or num_classes")
            ignore_index = dense_labels.find_ignore_index(self.ignore_index, y, y_eval)
            count = dense_labels.count_classes(y, y_eval, ignore_index, self.num_classes)
            return Targets(y, y_eval, tuple(range(count)), ignore_index=ignore_index)
        if noise is not None:
            raise ValueError("noise is for regression; in classification it follows from expected")
        expected = None if expected is None else labels.read_distribution(expected, len(y_eval))
        classes, y, y_eval = labels.number_classes(y, y_eval, None if expected is None else expected.shape[1])
        return Targets(y, y_eval, classes, expected)
