"""Labels: the task that they imply, their class numbers, and the truth behind them.

There are three kinds. *Values* are a regression's. *Class labels* are of any sortable type, and are numbered here.
*Class numbers*, such as those of pixels and tokens, number a model's outputs already, and some may be ignored.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils.arguments import check_choice, check_int
from ..decompose import inputs
from .features import check_not_sparse

DEFAULT_IGNORE_INDEX = -100  # as in torch's losses
_FEW_CLASSES = 20


class LabelReader:
    """A reader of the kind of labels that ``y`` and the other arguments of ``Data`` imply."""

    def __init__(
        self,
        y: Any,
        task: str | None,
        ignore_index: int | None = None,
        num_classes: int | None = None,
        beside_frame: bool = False,
    ) -> None:
        check_not_sparse(y, "y")
        task = _infer_task(y, beside_frame) if task is None else task
        check_choice(task, "task", ("classification", "regression"))
        self.options: dict[str, Any] = {"task": task, "ignore_index": ignore_index, "num_classes": num_classes}
        self._read: Any = read_labels
        if task == "regression":
            self._read = read_values
        elif ignore_index is not None or num_classes is not None or label_array(y).shape[1:] not in ((), (1,)):
            self._read = read_class_numbers

    def read(self, y: Any, name: str, rows: int) -> Any:
        """Read the labels of ``rows`` rows as a tensor, or as a list of those that are yet to be numbered."""
        labels = self._read(y, name)
        if len(labels) != rows:
            raise ValueError(f"{name} has {len(labels)} rows but {name.replace('y', 'x')} has {rows}")
        return labels

    def fields(self, y: Any, y_eval: Any, expected: Any, noise: Any) -> dict[str, Any]:
        """Return the fields of ``Data`` that follow from what ``read`` gave and from the truth at the points."""
        task, ignore_index, num_classes = self.options.values()
        classes = None
        if isinstance(y, Tensor):
            _check_same_outputs(y, y_eval, "y_eval")
        if task == "regression":
            if num_classes is not None:
                raise ValueError(f"num_classes={num_classes} is for classification, but the task is regression")
            expected, noise = _read_truth(expected, noise, y_eval)
            ignore_index = find_ignore_index(ignore_index)
        elif self._read is read_class_numbers:
            if expected is not None or noise is not None:
                raise ValueError("expected and noise do not go with dense labels, ignore_index or num_classes")
            ignore_index = find_ignore_index(ignore_index, y, y_eval)
            classes = tuple(range(_count_classes({"y": y, "y_eval": y_eval}, ignore_index, num_classes)))
        else:
            if noise is not None:
                raise ValueError("noise is for regression; in classification it follows from expected")
            expected = None if expected is None else _read_distribution(expected, len(y_eval))
            count = None if expected is None else expected.shape[1]
            classes, y, y_eval = number_classes(y, y_eval, count)
        labels = {"y": y, "y_eval": y_eval, "task": task, "classes": classes, "ignore_index": ignore_index}
        return labels | {"expected": expected, "noise": noise}


def read_like(y: Any, name: str, pool: Tensor, classes: tuple[Any, ...] | None, ignore_index: int | None) -> Tensor:
    """Read further labels in the form that the ``pool``'s have: as values, or as positions in ``classes``."""
    if classes is not None and pool.ndim == 1 and ignore_index is None:
        numbers = {label: number for number, label in enumerate(classes)}
        labels = read_labels(y, name)
        for row, label in enumerate(labels):
            if label not in numbers:
                raise ValueError(
                    f"{name} has the unknown class {label!r} at row {row}; the classes are {classes!r:.200}"
                )
        return torch.tensor([numbers[label] for label in labels], device="cpu")
    read = read_values(y, name).to(pool.dtype) if classes is None else read_class_numbers(y, name)
    _check_same_outputs(pool, read, name)
    if classes is not None:
        check_class_numbers(read, name, len(classes), ignore_index)
    return read


def _check_same_outputs(y: Tensor, other: Tensor, name: str) -> None:
    if y.shape[1:] != other.shape[1:]:
        raise ValueError(
            f"a row of y has shape {tuple(y.shape[1:])} but one of {name} {tuple(other.shape[1:])}: the outputs differ"
        )


def label_array(values: Any) -> np.ndarray:
    """Convert labels of any type to an array, reading them by position."""
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = inputs.as_tensor(values, "y")
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    array = np.asarray(values)
    # NumPy would turn a NaN or a number among text into text.
    return np.asarray(values, dtype=object) if array.dtype.kind == "U" else array


def _infer_task(y: Any, beside_frame: bool) -> str:
    """Infer the task from the dtype. Beside a data frame, integers are as likely a price as a class."""
    if str(getattr(y, "dtype", "")) == "category":
        return "classification"
    array = label_array(y)
    if beside_frame and array.dtype.kind in "iu":
        return task_of_numbers(array, "y", "task='classification' or 'regression'")
    floats = array.dtype == object and array.size > 0 and all(isinstance(v, float) for v in array.flat)
    return "regression" if array.dtype.kind == "f" or floats else "classification"


def task_of_numbers(values: np.ndarray, name: str, choice: str) -> str:
    """Tell whether numbers are class labels or regression targets. Where they could be either, ``choice`` must say.

    An integer dtype speaks for classes, so integers are never taken for regression targets.
    """
    distinct = np.unique(values)
    count = len(distinct)
    few = count <= _FEW_CLASSES
    numbered = count > 0 and distinct[0] in (0, 1) and int(distinct[-1]) - int(distinct[0]) == count - 1
    if values.dtype.kind != "f":
        if few or (numbered and 5 * count <= len(values)):
            return "classification"
    elif (distinct != distinct.round()).any() or count > max(3, len(values) / 2) or not (few or numbered):
        return "regression"
    elif few and (numbered or count == 2 or np.abs(distinct).max() < 100):
        return "classification"
    raise ValueError(
        f"{name} has {count:,} different whole numbers in {len(values):,} rows, which could be class labels or "
        f"regression targets; say which with {choice}"
    )


def read_values(y: Any, name: str) -> Tensor:
    """Read regression labels as floats, ``(rows,)``, ``(rows, outputs)`` or dense ``(rows, ...)``."""
    values = inputs.as_tensor(y, name).detach().cpu()
    if values.ndim == 0 or 0 in values.shape[1:]:
        raise ValueError(f"{name} must be (rows,), (rows, outputs) or (rows, ...), but has shape {tuple(values.shape)}")
    inputs.check_finite(values, name, "row")
    values = values.to(inputs.working_dtype(values))
    return values[:, 0] if values.shape[1:] == (1,) else values


def _read_truth(expected: Any, noise: Any, y_eval: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Return a regression's expected labels and their variance ``(points,)``, estimated if it is not given."""
    if expected is None:
        if noise is not None:
            raise ValueError("noise needs expected, the expected label; if y_eval is noiseless, pass it as that")
        return None, None
    means = read_values(expected, "expected")
    if means.shape != y_eval.shape:
        raise ValueError(f"expected has shape {tuple(means.shape)} but y_eval has {tuple(y_eval.shape)}")
    if noise is None:
        return means, (y_eval - means).square().reshape(len(means), -1).sum(1)
    return means, inputs.noise_per_point(noise, means.new_empty(len(means), dtype=torch.float64), True).detach()


def read_labels(y: Any, name: str) -> list[Any]:
    """Read class labels as Python values."""
    array = label_array(y)
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"classification needs one label a row, but {name} has shape {array.shape}; pass class "
            "labels, or task='regression' for several outputs"
        )
    labels = array.ravel().tolist()
    if array.dtype.kind in "biu" or set(map(type, labels)) <= {str, int}:
        return labels
    labels = [value.item() if isinstance(value, np.generic) else value for value in labels]
    for row, label in enumerate(labels):
        if label is None or (label == label) is not True:
            raise ValueError(f"every row needs a label, but {name} holds {label!r} at row {row}")
    return labels


def number_classes(pool: list[Any], points: list[Any], count: int | None) -> tuple[tuple[Any, ...], Tensor, Tensor]:
    """Return the sorted classes, and both sets of labels as positions among them.

    ``count`` is the number of classes where a true distribution gives it.
    """
    try:
        classes = sorted({*pool, *points})
    except TypeError:
        examples = {type(label): label for label in reversed(pool + points)}
        raise ValueError(f"labels must be of one sortable type, but include {list(examples.values())}") from None
    if count is not None and count != len(classes):
        if not set(classes) <= set(range(count)):
            raise ValueError(f"expected has {count} columns but the labels hold {len(classes)} classes")
        classes = list(range(count))
    if len(classes) < 2:
        raise ValueError(f"classification needs at least 2 classes, but every label is {classes[0]!r}")
    numbers = {label: number for number, label in enumerate(classes)}
    y, y_eval = (torch.from_numpy(np.fromiter(map(numbers.get, labels), np.int64)) for labels in (pool, points))
    return tuple(classes), y, y_eval


def _read_distribution(expected: Any, points: int) -> Tensor:
    rows = inputs.as_tensor(expected, "expected").detach().cpu()
    if rows.ndim != 2 or len(rows) != points:
        raise ValueError(f"expected must be the class distribution ({points}, classes), not {tuple(rows.shape)}")
    inputs.check_probabilities(rows, "expected")
    return rows.to(inputs.working_dtype(rows))


def read_class_numbers(y: Any, name: str) -> Tensor:
    """Read class numbers ``(rows, ...)`` as int64."""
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


def _count_classes(sets: dict[str, Tensor], ignore_index: int | None, num_classes: int | None) -> int:
    """Count the classes: 0 up to the largest label, unless ``num_classes`` says that there are more."""
    if num_classes is None:
        num_classes = 1 + max(int(_counted(labels, name, ignore_index).max()) for name, labels in sets.items())
    count = check_int(num_classes, "the number of classes", least=2)
    for name, labels in sets.items():
        check_class_numbers(labels, name, count, ignore_index)
    return count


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


def absent_classes(
    labels: Tensor, others: Tensor, classes: tuple[Any, ...] | None, *, counted: bool = True
) -> str | None:
    """Say how many members' ``labels`` ``(members, size)`` lack a class that is among ``others``, if any do."""
    if classes is None or labels.ndim != 2 or labels.is_floating_point():
        return None
    if min(labels.min(), others.min()) < 0 or max(labels.max(), others.max()) >= len(classes):  # some are ignored
        return None
    seen = labels.new_zeros(len(labels), len(classes), dtype=torch.bool).scatter_(1, labels, True)
    lacking = ~seen & (others.bincount(minlength=len(classes)) > 0)
    if not lacking.any():
        return None
    names = [repr(classes[number]) for number in lacking.any(0).nonzero()[:, 0].tolist()]
    which = f"the class {names[0]}" if len(names) == 1 else f"one of {len(names)} classes, such as {names[0]}"
    how_many = f"{int(lacking.any(1).sum())} of {len(labels)}" if counted else "some"
    return f"{how_many} members have no training row of {which}"
