"""A run's members as one module that can be deployed."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.arguments import check_int
from .._utils.calling import invoke, output_tensor
from ..data import columns
from ..data.eval_sets import Preprocessing
from ..data.features import map_inputs, tensors_in
from ..decompose.inputs import as_tensor
from ..decompose.spec import predicted_means
from .record import Record, check_known_outputs

NEEDS_MODULES = (
    "needs the trained modules of a Net or Custom, but this run has none; give measure or sweep keep_modules=True. "
    "They are kept for the end of training, not for earlier checkpoints"
)


def ensemble(run: Record, members: int | Iterable[int] | None = None) -> Ensemble:
    """Return one module that maps a batch to the members' mean probabilities, or in regression their mean values.

    It takes inputs as ``Data`` did, such as uint8 images, and normalises them itself. It is a frozen copy, on the
    CPU and in evaluation mode. ``torch.export`` turns it into a program that runs without this package. For a
    table, that program takes the encoded tensor, and the module's ``encoding`` says how to make it.

    Args:
        members: their numbers, or how many of the first to take. By default all.
    """
    if run.modules is None:
        raise ValueError(f"an ensemble {NEEDS_MODULES}")
    if run.settings["learner"]["type"] == "Aggregated":
        raise ValueError("an Aggregated member is an ensemble already; keep the modules of its learner instead")
    check_known_outputs(run)
    if not isinstance(members, Iterable):
        members = range(run.members if members is None else check_int(members, "members"))
    chosen = [check_int(member, "a member's number", least=0) for member in members]
    if not chosen or max(chosen) >= run.members:
        raise ValueError(f"members must be some of the run's {run.members}, numbered from 0, not {chosen!r:.80}")
    return Ensemble(run, [copy.deepcopy(run.modules[member]) for member in chosen])


class Ensemble(nn.Module):
    """An ensemble maps a batch, in the form that ``Data`` took it, to the members' mean probabilities or mean values.

    Attributes:
        members: the trained modules.
        encoding: for a table, how its columns become inputs, as a list that ``json.dump`` takes. Otherwise None.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, run: Record, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.output = run.output
        self.shape = tuple(run.outputs.shape[2:])  # of a member's outputs for one row, with the classes last
        self.class_dim = run._class_dim
        self.encoding = _encoding_of(run._preprocessing)
        normalization = run._normalization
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
        """Normalise or cast one input, as it was for training."""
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
            dense_axes = len(self.shape) - 1
            if not dense_axes or outputs.shape[-1] != 1:
                outputs = outputs.reshape(rows, *outputs.shape[outputs.ndim - dense_axes :], 1)
        elif self.class_dim == 1 or outputs.shape[-1] != self.shape[-1]:
            outputs = outputs.movedim(1, -1)
        return predicted_means(outputs, self.output)


def _encoding_of(preprocessing: Preprocessing | None) -> list[dict[str, Any]] | None:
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
