"""A block of members on the CPU. Everything that the generated code indexes with is checked here first."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..spec import Coefficients, Spec, Steps, TrainingSets
from ..threads import for_each_member
from .compiler import compiled
from .layout import lay_out
from .member import Call
from .program import run_member
from .records import pack
from .target import native_target


class CpuKernel:
    """One thread takes one member through all the steps of a call, so no result depends on the number of threads."""

    def __init__(self, spec: Spec, sets: TrainingSets) -> None:
        target = native_target(spec.dtype.itemsize)
        self._spec = spec
        self._dtype = np.dtype(f"float{8 * spec.dtype.itemsize}")
        self._run_member = compiled(run_member, target)
        self._net, self._layers = lay_out(spec, target)
        self._packed_net = pack(self._net)
        self._packed_layers = np.concatenate([pack(layer) for layer in self._layers])

        self._members, self._size = sets.rows.shape
        self._x, self._rows = self._checked_rows(sets.x, sets.rows)
        outputs = spec.layers[-1].outputs
        self._label_size = {"cross_entropy": 1, "gaussian_nll": outputs // 2}.get(spec.loss, outputs)
        labels = np.ascontiguousarray(sets.labels.numpy(), self._dtype)
        self._labels = labels.reshape(self._members, self._size, self._label_size)
        self._dropout_seeds = sets.dropout_seeds

        self._suffixes = ["", ".m", ".v"] if spec.optimizer == "adam" else ["", ".m"]
        state = _zeros(self._members * len(self._suffixes) * self._net.parameters, self._dtype)
        self._state = state.reshape(self._members, len(self._suffixes), -1)
        self._working: dict[int, np.ndarray] = defaultdict(partial(_zeros, self._net.working_memory, self._dtype))

    def tensors(self) -> dict[str, Tensor]:
        views = {}
        for suffix, flat in zip(self._suffixes, torch.from_numpy(self._state).unbind(1), strict=True):
            for place, layer in enumerate(self._layers[1:]):
                weight = flat.narrow(1, layer.weight, layer.inputs * layer.stride).unflatten(1, (-1, layer.stride))
                views[f"{place}.weight{suffix}"] = weight[:, :, : layer.outputs].mT
                views[f"{place}.bias{suffix}"] = flat.narrow(1, layer.bias, layer.outputs)
        return views

    def run(self, steps: Steps) -> Tensor:
        bounds = np.ascontiguousarray(steps.bounds.numpy(), np.int64)
        coefficients = steps.coefficients.to(self._spec.dtype).contiguous().numpy()
        groups = 1 + max(max(layer.weight_group, layer.bias_group) for layer in self._layers)
        if bounds[0] != 0 or (np.diff(bounds) < 1).any():
            raise ValueError(f"bounds must rise from 0, but are {bounds}")
        if coefficients.shape[::2] != (len(steps), len(Coefficients._fields)) or coefficients.shape[1] < groups:
            raise ValueError(f"coefficients of shape {coefficients.shape} do not fit {len(steps)} steps")
        losses = np.full((self._members, len(steps)), np.nan, self._dtype)

        def train(member: int, thread: int) -> None:
            positions = np.ascontiguousarray(steps.positions(member).numpy(), np.int32).reshape(bounds[-1])
            _check_indices(positions, self._size, "positions")
            call = Call(
                net=self._packed_net,
                layers=self._packed_layers,
                state=self._state[member],
                working=self._working[thread],
                x=self._x,
                rows=self._rows[member],
                count=len(steps),
                out=losses[member],
                training=True,
                labels=self._labels[member],
                label_size=self._label_size,
                positions=positions,
                bounds=bounds,
                coefficients=coefficients,
                groups=coefficients.shape[1],
                first_step=steps.first,
                dropout_seed=self._dropout_seeds[member],
            )
            self._run_member(pack(call))

        for_each_member((member for member in range(self._members) if steps.active[member]), train)
        return torch.from_numpy(losses)

    def predict(self, x: Tensor, rows: Tensor) -> Tensor:
        inputs, numbers = self._checked_rows(x, rows)
        outputs = np.empty((self._members, numbers.shape[1], self._layers[-1].outputs), self._dtype)

        def predict(member: int, thread: int) -> None:
            call = Call(
                net=self._packed_net,
                layers=self._packed_layers,
                state=self._state[member],
                working=self._working[thread],
                x=inputs,
                rows=numbers[member],
                count=numbers.shape[1],
                out=outputs[member],
            )
            self._run_member(pack(call))

        for_each_member(range(self._members), predict)
        return torch.from_numpy(outputs)

    def _checked_rows(self, x: Tensor, rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
        if x.shape[1:] != (self._layers[0].outputs,):
            raise ValueError(f"the net takes {self._layers[0].outputs} inputs, but x has shape {tuple(x.shape)}")
        numbers = np.array(rows.numpy(), np.int64, order="C").reshape(self._members, rows.shape[1])
        _check_indices(numbers, len(x), "rows")
        return np.ascontiguousarray(x.detach().numpy(), self._dtype), numbers


def _zeros(count: int, dtype: np.dtype) -> np.ndarray:
    """They begin on a cache line. NumPy leaves the pages to be touched first by the thread that uses them."""
    memory = np.zeros(count + 64, dtype)
    skip = -memory.ctypes.data % 64 // dtype.itemsize
    return memory[skip : skip + count]


def _check_indices(indices: np.ndarray, size: int, name: str) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < size:
        raise IndexError(f"{name} must lie in [0, {size}), but range from {indices.min()} to {indices.max()}")
