"""Calling a user's module on a batch, reading what it returns, and what those outputs mean."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from .._utils import seeds
from .._utils.calling import invoke, output_tensor
from ..data import Data
from ..data.features import Inputs, Normalization, count_rows, tensors_in
from ..decompose.spec import predicted_means
from .device_dataset import DeviceDataset, dataset_of
from .precision import float32_arithmetic


@dataclass(frozen=True)
class Head:
    """What a model's outputs mean, which labels go with them, and how far off they are.

    A member's outputs are ``(batch, *positions, outputs)``. Only dense targets, such as pixels, have positions. If the
    head ``classifies``, labels are class numbers ``(batch, *positions)``. Otherwise they are values with one more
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
        """Refuse labels outside the head's range. ``what`` names them in the message."""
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
            errors = (predicted_means(outputs.double(), self.name) - labels).square().where(counted, 0).sum(-1)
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


@dataclass(frozen=True)
class Forward:
    """Calls one member on a batch, and returns its outputs ``(batch, *positions, outputs)``.

    ``class_dim`` is the axis that holds the outputs in what the model returns for dense targets: 1 or -1.
    The other fields say what the user's own loss is given.
    """

    head: Head
    precision: str
    class_dim: int | None = None
    raw_in_training: bool = False  # what the model returns in training mode, which may be anything
    output_shape: tuple[int, ...] | None = None  # of a row, where it is not the head's
    label_shape: tuple[int, ...] | None = None

    @classmethod
    def reading(
        cls, output: Any, batch: int, head_name: str | None, data: Data, precision: str, class_dim: int | None
    ) -> Forward:
        """Return the ``Forward`` of a model that gave this ``output`` for ``batch`` rows, or refuse its shape."""
        head = Head.of(head_name, data, output_tensor(output).numel() // batch)
        forward = cls(head, precision, class_dim)
        dense = forward.read(output, batch).ndim > 2 and head.outputs > 1
        return cls(head, precision, forward._find_class_dim(output, batch)) if dense else forward

    @property
    def outputs(self) -> int:
        return self.head.outputs

    def __call__(self, module: nn.Module, x: Inputs) -> Tensor:
        if self.precision != "bfloat16":
            return self._call(module, x)
        # The cache of cast weights would outlive a step in a CUDA graph.
        with torch.autocast(tensors_in(x)[0].device.type, torch.bfloat16, cache_enabled=False):
            outputs = self._call(module, x)
        return outputs.float() if isinstance(outputs, Tensor) else outputs

    def _call(self, module: nn.Module, x: Inputs) -> Any:
        output = invoke(module, x)
        return output if self.raw_in_training and module.training else self.read(output, count_rows(x))

    def read(self, output: Any, batch: int) -> Tensor:
        """Bring what the model returned for ``batch`` rows into the head's shape, or refuse it."""
        output = output_tensor(output)
        shape = (batch, *self.head.positions, self.outputs)
        if self.head.positions and self.outputs > 1:
            return output.movedim(self._find_class_dim(output, batch), -1)
        if output.shape == shape:
            return output
        # A language model may keep an axis for its last token, and a convolutional head its 1×1 image.
        if (self.outputs == 1 or output.shape[:1] == (batch,)) and _squeezed(output.shape) == _squeezed(shape):
            return output.reshape(shape)
        raise self._wrong_shape(output, batch, str(shape))

    def _find_class_dim(self, output: Any, batch: int) -> int:
        """Find the axis of the classes.

        Convolutions put the classes after the batch, and sequence models last. A shape that fits both is refused.
        """
        output = output_tensor(output)
        positions = self.head.positions
        layouts = {1: (batch, self.outputs, *positions), -1: (batch, *positions, self.outputs)}
        layouts = {dim: shape for dim, shape in layouts.items() if self.class_dim in (None, dim)}
        fitting = [dim for dim, shape in layouts.items() if output.shape == shape]
        if not fitting:
            raise self._wrong_shape(output, batch, " or ".join(map(str, layouts.values())))
        if len(fitting) > 1:
            raise ValueError(
                f"the model returns shape {tuple(output.shape)}, in which the {self.outputs} outputs could be on "
                "either axis; say which with class_dim=1 or class_dim=-1"
            )
        return fitting[0]

    def _wrong_shape(self, output: Tensor, batch: int, wanted: str) -> ValueError:
        head = self.head
        need = f"the data has {self.outputs} classes" if head.classifies else f"y has {self.outputs} output(s)"
        hint = ""
        if head.name not in ("logits", "values") and not head.classifies:
            need = f"output={head.name!r} has {self.outputs} output(s) for this y"
        elif head.classifies and self.outputs == 2 and _squeezed(output.shape) == _squeezed((batch, *head.positions)):
            hint = "; for one logit a label, give output='binary_logits', and for one probability, 'probabilities'"
            hint += ", and for one-hot rows pass y.argmax(1)" if head.positions else ""
        elif head.classifies and output.numel() == batch:
            hint = "; if y holds counts or other values, give Data task='regression'"
        elif head.classifies and head.positions:
            hint = "; Data takes num_classes and ignore_index"
        elif head.name == "values" and self.outputs == 1 and not head.classifies:
            hint = "; float labels mean regression, so for classes give integers, or give Data task='classification'"
        return ValueError(
            f"{need}, so for {batch} rows the model must return shape {wanted}, but it returns "
            f"{tuple(output.shape)}{hint}"
        )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def widened(outputs: Tensor) -> Tensor:
    """Return the outputs in at least float32."""
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


def predict_rows(module: nn.Module, forward: Forward, dataset: DeviceDataset, batches: Iterable[Tensor]) -> Tensor:
    """Return the module's outputs for batches of row numbers: in evaluation mode, joined, and on the host."""
    module.eval()
    with torch.no_grad():
        outputs = (forward(module, source.take(rows)) for source, rows in dataset.read_ahead(batches))
        return torch.cat([widened(part).to("cpu", copy=True) for part in outputs])


@dataclass(frozen=True, eq=False, kw_only=True)
class Predictor:
    """Maps inputs in the form of a ``Data``'s to outputs ``(members, rows, outputs)``. Modules stay on the host."""

    modules: Sequence[nn.Module]
    forward: Forward
    normalization: Normalization | None
    batch_size: int
    device: torch.device
    dtype: torch.dtype

    def __call__(self, x: Any) -> Tensor:
        dataset = dataset_of(x, self.normalization).on(self.device, self.dtype, on_host=True)
        with seeds.fork_rng(self.device), float32_arithmetic(self.device, self.forward.precision):
            return torch.stack([self._predict(member, dataset) for member in range(len(self.modules))])

    def _predict(self, member: int, dataset: DeviceDataset) -> Tensor:
        seeds.seed_everything(seeds.derive(member, "predict"), self.device)
        module = self.modules[member].to(self.device)
        try:
            return predict_rows(module, self.forward, dataset, dataset.in_order(self.batch_size))
        finally:
            module.cpu()
