"""A run's members as one module that can be deployed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.calling import invoke, output_tensor
from ..data import columns
from ..data.eval_sets import Preprocessing
from ..data.features import Normalization, map_inputs, tensors_in
from ..decompose.inputs import as_tensor


class Ensemble(nn.Module):
    """Maps a batch, in the form that ``Data`` took it, to the members' mean probabilities or mean values.

    Attributes:
        members: the trained modules.
        encoding: for a table, how its columns become inputs, as a list that ``json.dump`` takes. Otherwise None.
    """

    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        members: Iterable[nn.Module],
        output: str,
        shape: tuple[int, ...],
        class_dim: int | None,
        normalization: Normalization | None,
        encoding: list[dict[str, Any]] | None,
    ) -> None:
        """Wrap the members. ``shape`` is that of a member's outputs for one row, with the classes last."""
        super().__init__()
        self.members = nn.ModuleList(members)
        self.output = output
        self.shape = shape
        self.class_dim = class_dim
        self.encoding = encoding
        self.takes_pixels = normalization is not None
        dtype = next((own.dtype for own in self.parameters() if own.is_floating_point()), torch.float32)
        pair = ((0.0,), (1.0,)) if normalization is None else (normalization.mean, normalization.std)
        mean, std = (torch.tensor(values, dtype=torch.float64, device="cpu") for values in pair)
        self.register_buffer("scale", (1 / (255 * std)).to(dtype))
        self.register_buffer("shift", (-mean / std).to(dtype))
        self.eval().requires_grad_(False)
        for parameter in self.parameters():  # torch.export.save mistakes channels-last weights for parts of a tensor
            parameter.data = parameter.data.contiguous()

    def forward(self, x: Any) -> Tensor:
        if columns.is_frame(x):
            x = self.encode(x).to(self.scale.device)
        elif not isinstance(x, Tensor | dict):
            x = as_tensor(x, "x").to(self.scale.device)
        x = map_inputs(lambda tensor: self._prepare(tensor, isinstance(x, dict)), x)
        rows = tensors_in(x)[0].shape[0]
        # A member may overwrite its input.
        means = [self._mean(output_tensor(invoke(member, map_inputs(torch.clone, x))), rows) for member in self.members]
        return torch.stack(means).mean(0)

    def encode(self, frame: Any) -> Tensor:
        """Turn a data frame into the tensor that this module takes once it is exported."""
        import pandas as pd

        if self.encoding is None:
            raise ValueError(
                "x is a data frame, but this run has no table's encoding. A stored run holds none, so open its sweep "
                "with its setup, or pass the encoded inputs"
            )
        frame = frame.copy(deep=False)
        for column in self.encoding:
            if "since" in column and column["name"] in frame:
                since = (pd.Timedelta if column["since"].lstrip("-").startswith("P") else pd.Timestamp)(column["since"])
                frame[column["name"]] = (frame[column["name"]] - since).dt.total_seconds()
        inputs: Tensor = Preprocessing(None, columns.Columns.encoded_as(self.encoding), None).read(frame, "x")[0]
        return inputs

    def _prepare(self, x: Tensor, in_dict: bool) -> Tensor:
        if self.takes_pixels:
            if x.dtype != torch.uint8:
                raise ValueError(f"the ensemble normalises uint8 images, as Data took them, but x is {x.dtype}")
            by_channel = (-1, *[1] * (x.ndim - 2))
            return x.to(self.scale.dtype) * self.scale.view(by_channel) + self.shift.view(by_channel)
        if x.dtype == torch.bool and in_dict:  # a mask
            return x
        if not x.is_floating_point() and x.dtype not in (torch.uint8, torch.bool):  # ids
            return x.long()
        return (x[:, None] if x.ndim == 1 and x.is_floating_point() else x).to(self.scale.dtype)

    def _mean(self, outputs: Tensor, rows: int) -> Tensor:
        """Return what one member's outputs predict, as ``(rows, ..., outputs)``."""
        if self.shape[-1] == 1:
            positions = outputs.shape[-len(self.shape) + 1 :] if len(self.shape) > 1 else ()
            outputs = (
                outputs if len(self.shape) > 1 and outputs.shape[-1] == 1 else outputs.reshape(rows, *positions, 1)
            )
        elif self.class_dim == 1 or outputs.shape[-1] != self.shape[-1]:
            outputs = outputs.movedim(1, -1)
        if self.output == "logits":
            return outputs.softmax(-1)
        if self.output == "binary_logits":
            return outputs.sigmoid()
        if self.output == "log_rate":
            return outputs.exp()
        return outputs.chunk(2, -1)[0] if self.output == "gaussian" else outputs


def encoding_of(preprocessing: Preprocessing | None) -> list[dict[str, Any]] | None:
    """Describe a table's encoding. A column of times counts seconds from the time under ``"since"``."""
    import numpy as np
    import pandas as pd

    if preprocessing is None or preprocessing.table is None:
        return None
    encoding = columns.fit_encoding(preprocessing.table)
    for column, seconds in zip(encoding, preprocessing.table.points.T, strict=True):
        raw = preprocessing.raw_points.get(column["name"])
        if isinstance(raw, pd.Series) and raw.dtype.kind in "mM" and "mean" in column and not np.isnan(seconds).all():
            known = int(np.isnan(seconds).argmin())
            column["since"] = (raw.iloc[known] - pd.Timedelta(seconds=seconds[known])).isoformat()
    return encoding
