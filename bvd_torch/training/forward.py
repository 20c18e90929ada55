"""Calling a user's module on a batch, in the config's precision, and reading what it returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.calling import invoke, output_tensor
from ..data import Data
from ..data.features import Inputs, count_rows, tensors_in
from .heads import Head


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
        """Return the one that reads such an ``output`` of a model for ``batch`` rows, or refuse its shape."""
        head = Head.of(head_name, data, output_tensor(output).numel() // batch)
        forward = cls(head, precision, class_dim)
        dense = forward.read(output, batch).ndim > 2 and head.outputs > 1
        return cls(head, precision, forward.find_class_dim(output, batch)) if dense else forward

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
        output = output_tensor(output)
        shape = (batch, *self.head.positions, self.outputs)
        if self.head.positions and self.outputs > 1:
            return output.movedim(self.find_class_dim(output, batch), -1)
        if output.shape == shape:
            return output
        # A language model may keep an axis for its last token, and a convolutional head its 1×1 image.
        if (self.outputs == 1 or output.shape[:1] == (batch,)) and _squeezed(output.shape) == _squeezed(shape):
            return output.reshape(shape)
        raise self._wrong_shape(output, batch, str(shape))

    def find_class_dim(self, output: Any, batch: int) -> int:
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
        return ValueError(
            f"{need}, so for {batch} rows the model must return shape {wanted}, but it returns "
            f"{tuple(output.shape)}{hint}"
        )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
