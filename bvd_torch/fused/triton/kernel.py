"""A block of members on a GPU: their padded state, and the launches that train them."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._utils.devices import send
from ..chain import Layer
from ..kernel import Steps, TrainingSets, for_each_member
from .compiler import OPTIONS, choose_tiling
from .program import train
from .tiling import Spec

# Bounds the memory that a prediction's hidden layers take.
_VALUES_PER_PREDICTION = 2**26


class TritonKernel:
    """A ``Kernel`` with one program for each member. No method waits for the GPU."""

    def __init__(self, spec: Spec, sets: TrainingSets) -> None:
        self._spec = spec
        self._sets = sets
        self._device = sets.x.device
        self._tiling = choose_tiling(spec, self._device)
        self._state = sets.x.new_zeros(len(sets.rows), self._tiling.slots, self._tiling.size)
        self._rows = sets.rows.int()
        self._seeds = send(torch.tensor(sets.dropout_seeds, dtype=torch.int64, device="cpu"), self._device)
        slopes = [sum(layer.settings) for layer in spec.chain.layers]
        settings = [*spec.dropouts, *slopes, spec.recipe.clip_norm or 0.0]
        self._settings = send(torch.tensor(settings, dtype=spec.recipe.dtype, device="cpu"), self._device)

    def tensors(self) -> dict[str, Tensor]:
        views = {"<moments>": self._state[:, 1:]}
        for layer, weight, bias in self._layers():
            views |= {layer.weight: weight} | ({layer.bias: bias} if layer.bias else {})
        return views

    def _layers(self) -> Iterator[tuple[Layer, Tensor, Tensor]]:
        """Yield each layer with live views of its weight and bias, without their padding."""
        pieces = self._state[:, 0].tensor_split(self._tiling.offsets[1:-1], 1)
        tiles = [piece.unflatten(1, shape) for piece, shape in zip(pieces, self._tiling.shapes, strict=True)]
        for layer, weight, bias in zip(self._spec.chain.layers, tiles[::2], tiles[1::2], strict=True):
            yield layer, weight[:, : layer.inputs, : layer.outputs].mT, bias[:, 0, : layer.outputs]

    def run(self, steps: Steps) -> Tensor:
        losses = self._state.new_full((len(self._state), len(steps)), torch.nan)
        if not len(steps):
            return losses
        positions = self._shuffle(steps)
        with torch.cuda.device(self._device if self._state.is_cuda else -1):
            train[(len(self._state),)](
                state=self._state,
                new_state=self._state,
                settings=self._settings,
                x=self._sets.x,
                labels=self._sets.labels,
                seeds=self._seeds,
                active=send(torch.tensor(steps.active, dtype=torch.int32, device="cpu"), self._device),
                rows=self._rows.gather(1, positions.long()),
                positions=positions,
                bounds=send(steps.bounds.int(), self._device),
                coefficients=send(steps.coefficients.to(self._spec.recipe.dtype).contiguous(), self._device),
                losses=losses,
                label_stride=self._sets.labels[0].numel(),
                length=positions.shape[1],
                first_step=steps.first,
                steps=len(steps),
                groups=steps.coefficients.shape[1],
                NET=self._tiling,
                **OPTIONS,
            )
        return losses

    def _shuffle(self, steps: Steps) -> Tensor:
        """Draw the batches on all of torch's threads into pinned memory, while the GPU takes the earlier steps."""
        shape = len(steps.active), int(steps.bounds[-1])
        positions = torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=self._state.is_cuda)
        array = positions.numpy()

        def fill(member: int, _thread: int) -> None:
            array[member] = steps.positions(member).numpy() if steps.active[member] else 0

        for_each_member(range(len(array)), fill)
        return positions.to(self._device, non_blocking=True)

    def predict(self, x: Tensor, rows: Tensor) -> Tensor:
        """Predict by torch's batched products. With nothing to keep between steps, a program would save little."""
        points = max(1, _VALUES_PER_PREDICTION // (len(rows) * max(self._tiling.widths)))
        return torch.cat([self._forward(x[part]) for part in rows.split(points, 1)], 1)

    def _forward(self, values: Tensor) -> Tensor:
        for layer, weight, bias in self._layers():
            values = layer.activation_module()(torch.baddbmm(bias[:, None], values, weight.mT))
        return values
