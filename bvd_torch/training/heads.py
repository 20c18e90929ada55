"""Output heads: what a model's outputs mean, which labels go with them, and how far off they are."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from ..data import Data


@dataclass(frozen=True)
class Head:
    """A member's outputs are ``(batch, *positions, outputs)``. Only dense targets, such as pixels, have positions.

    If it ``classifies``, labels are class numbers ``(batch, *positions)``. Otherwise they are values with one more
    axis, of one for each output or, under ``"gaussian"``, for each mean.
    """

    name: str
    outputs: int
    classifies: bool
    positions: tuple[int, ...] = ()
    ignore_index: int | None = None

    @classmethod
    def of(cls, name: str | None, data: Data, row_size: int | None = None) -> Head:
        """Return the head of that name. None means logits for classes, and values for regression.

        ``row_size`` is the number of outputs that the model gives a row. It tells a probability for each class from
        one for each binary label.
        """
        name = name or ("logits" if data.task == "classification" else "values")
        shape = tuple(data.y.shape[1:])
        binary = name == "binary_logits" or (
            name == "probabilities" and (not data.classes or (len(data.classes) == 2 and row_size == prod(shape)))
        )
        _check_task(name, data)
        if data.classes and not binary:
            return cls(name, len(data.classes), True, shape, data.ignore_index)
        outputs, positions = (shape[0], ()) if len(shape) == 1 else (1, shape)
        head = cls(name, 2 * outputs if name == "gaussian" else outputs, False, positions, data.ignore_index)
        head.check_labels(data.y, "y")
        head.check_labels(data._also_at(list(data.eval_sets.values())).y_eval, "y_eval or an evaluation set")
        return head

    @property
    def is_plain(self) -> bool:
        """Whether each row has one target, which counts."""
        return not self.positions and self.ignore_index is None

    @property
    def is_binary(self) -> bool:
        """Whether each output is for a binary label of its own."""
        return self.name == "binary_logits" or (self.name == "probabilities" and not self.classifies)

    def check_labels(self, labels: Tensor, what: str) -> None:
        if not self.is_binary and self.name != "log_rate":
            return
        wrong = (labels < 0) | (labels > 1) if self.is_binary else labels < 0
        if (wrong := wrong & self.counts(labels)).any():
            rule = "labels from 0 to 1" if self.is_binary else "counts of at least 0"
            raise ValueError(f"output={self.name!r} needs {rule}, but {what} holds {labels[wrong][0].item():g}")

    def shape_labels(self, labels: Tensor, dtype: torch.dtype) -> Tensor:
        """Shape labels that are in the form of ``Data.y``, with two leading axes for members and rows."""
        return labels if self.classifies else labels.reshape(*labels.shape[:2], *self.positions, -1).to(dtype)

    def counts(self, labels: Tensor) -> Tensor:
        """Return where a label is not ``ignore_index``."""
        return torch.ones_like(labels, dtype=torch.bool) if self.ignore_index is None else labels != self.ignore_index

    def means(self, outputs: Tensor) -> Tensor:
        """Return the expected labels that outputs predict."""
        if self.name == "logits":
            return outputs.softmax(-1)
        if self.name == "binary_logits":
            return outputs.sigmoid()
        if self.name == "log_rate":
            return outputs.exp()
        return outputs.chunk(2, -1)[0] if self.name == "gaussian" else outputs

    def errors(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each member's summed error, and the number that this is averaged over.

        The error is that a label is wrong, or else the squared error of the predicted means, summed over outputs.
        It is NaN for a member whose outputs are not finite.
        """
        counted = self.counts(labels)
        if self.classifies:
            errors = (outputs.max(-1).indices != labels) & counted
        elif self.is_binary:
            errors = ((outputs > (0 if self.name == "binary_logits" else 0.5)) != (labels > 0.5)) & counted
        else:
            errors = (self.means(outputs.double()) - labels).square().where(counted, 0).sum(-1)
            counted = counted.any(-1)
        flat = outputs.flatten(1)
        finite = flat.amax(1).isfinite() & flat.amin(1).isfinite()
        return errors.flatten(1).sum(1).double().where(finite, torch.nan), counted.flatten(1).sum(1)


def _check_task(name: str, data: Data) -> None:
    if name == "logits" and not data.classes:
        raise ValueError(
            "cross_entropy, or any model that gives logits, needs classes, but the task is regression; for float "
            "labels that are classes, give Data task='classification', and for one-hot rows y.argmax(1)"
        )
    if name in ("log_rate", "gaussian") and data.classes:
        raise ValueError(f"output={name!r} is for regression, but the labels are classes; give Data task='regression'")
    if name == "binary_logits" and data.classes and len(data.classes) != 2:
        raise ValueError(f"output='binary_logits' needs two classes, but the data has {len(data.classes)}")
