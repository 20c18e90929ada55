"""A block of members on the CPU. Everything that the generated code indexes with is checked here first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._utils.refusal import UnsupportedByEngine
from ..coefficients import Coefficients
from ..kernel import Steps, TrainingSets, for_each_member
from .compiler import call_now
from .planning import Programs
from .program import FAULT, Call, Program, run_steps


class CpuKernel:
    """One thread takes one member through all the steps of a call, so no result depends on the number of threads.

    ``shapes`` has those of the module's tensors and of the constants. Only the weights that a graph reads are held.
    """

    def __init__(self, programs: Programs, shapes: Mapping[str, Sequence[int]], sets: TrainingSets) -> None:
        self._programs = programs
        self._layout = layout = programs.layout
        self._shapes = shapes
        self._dtype = np.dtype(f"f{layout.target.itemsize}")
        self._members, self._size = sets.rows.shape
        self._x, self._rows = self._checked_rows(sets.x, sets.rows)
        labels = np.ascontiguousarray(sets.labels.numpy(), self._dtype)
        self._labels = labels.reshape(self._members, self._size, programs.label_width)
        self._dropout_seeds = sets.dropout_seeds
        state = self._zeros(self._members * (layout.size + layout.moments * layout.changing))
        self._state = state.reshape(self._members, -1)
        self._working: dict[int, np.ndarray] = defaultdict(lambda: state[:0])

    @property
    def changing(self) -> Tensor:
        """A live view ``(members, floats)`` of all the weights that steps change."""
        return torch.from_numpy(self._state)[:, : self._layout.changing]

    def tensors(self) -> dict[str, Tensor]:
        state, layout = torch.from_numpy(self._state), self._layout
        weights = {name: layout.tensor(state, name, self._shapes[name]) for name in layout.ranges}
        # The moments' layout follows the processor, so their name keeps another's from being resumed.
        return weights | {f"<moments for {layout.target.lanes} lanes>": state[:, layout.size :]}

    def run(self, steps: Steps) -> Tensor:
        recipe = self._layout.recipe
        bounds = np.ascontiguousarray(steps.bounds.numpy(), np.int64)
        if bounds[0] != 0 or (np.diff(bounds) < 1).any():
            raise ValueError(f"bounds must rise from 0, but are {bounds}")
        call, programs = self._call(bounds, training=True)
        coefficients = self._floats(steps.coefficients, len(steps), recipe.group_count, len(Coefficients._fields))
        losses = np.zeros((self._members, len(steps)), self._dtype)
        losses[~np.array(steps.active)] = np.nan

        def train(member: int, thread: int) -> None:
            positions = np.ascontiguousarray(steps.positions(member).numpy(), np.int32).reshape(bounds[-1])
            _check_indices(positions, self._size, "positions")
            own = call._replace(
                out=losses[member],
                x=self._x.ctypes.data,
                rows=self._rows[member],
                positions=positions,
                labels=self._labels[member],
                coefficients=coefficients,
                first_step=steps.first,
                dropout_seed=self._dropout_seeds[member],
            )
            if recipe.augmentations:
                assert steps.draws is not None
                draws = np.ascontiguousarray(steps.draws(member).numpy(), np.int64)
                _check_indices(draws, 2**31, "draws")
                own = own._replace(draws=draws.reshape(len(positions), len(recipe.augmentations)))
            if recipe.mix:
                assert steps.mixes is not None
                own = own._replace(mixes=self._floats(steps.mixes[member], len(steps), 6))
                _check_indices(own.mixes, 2**24, "a mix's draws")
            if recipe.ema is not None:
                assert steps.averages is not None and steps.averages[member].is_contiguous()
                own = own._replace(
                    averages=steps.averages[member].numpy().view(self._dtype).reshape(self._layout.changing)
                )
            self._run(own, programs, member, thread)

        for_each_member((member for member in range(self._members) if steps.active[member]), train)
        return torch.from_numpy(losses)

    def predict(self, x: Tensor, rows: Tensor) -> Tensor:
        inputs, numbers = self._checked_rows(x, rows)
        count = numbers.shape[1]
        outputs = np.empty((self._members, count, *self._programs.output_shape), self._dtype)
        call, programs = self._call(np.array([*range(0, count, self._programs.chunk_rows), count]), training=False)
        call = call._replace(x=inputs.ctypes.data, positions=np.arange(count, dtype=np.int32))

        def predict(member: int, thread: int) -> None:
            self._run(call._replace(out=outputs[member], rows=numbers[member]), programs, member, thread)

        for_each_member(range(self._members), predict)
        return torch.from_numpy(outputs)

    def _call(self, bounds: np.ndarray, *, training: bool) -> tuple[Call, list[Program]]:
        sizes, kinds = np.unique(np.diff(bounds), return_inverse=True)
        programs = [self._programs.get(int(size), training=training) for size in sizes]
        addresses = np.array([program.words.ctypes.data for program in programs], np.int64)[kinds]
        return Call(programs=addresses, steps=len(addresses), bounds=bounds), programs

    def _run(self, call: Call, programs: list[Program], member: int, thread: int) -> None:
        needed = max((program.working_size for program in programs), default=0)
        if len(self._working[thread]) < needed:
            self._working[thread] = self._zeros(needed)
        call = call._replace(
            working=self._working[thread], state=self._state[member], cursor=np.zeros(FAULT + 1, np.int64)
        )
        call_now(run_steps, self._layout.target, call)
        if call.cursor[FAULT]:
            raise UnsupportedByEngine("an embedding is given an id that is out of its range")

    def _floats(self, values: Tensor, *shape: int) -> np.ndarray:
        return np.ascontiguousarray(values.numpy(), self._dtype).reshape(shape)

    def _checked_rows(self, x: Tensor, rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
        if x.shape[1:] != (self._programs.input_width,):
            raise ValueError(f"the net takes {self._programs.input_width} inputs, but x has shape {tuple(x.shape)}")
        numbers = np.array(rows.numpy(), np.int64, order="C").reshape(self._members, rows.shape[1])
        _check_indices(numbers, len(x), "rows")
        dtype = self._dtype if self._layout.recipe.pixels is None else np.dtype(np.uint8)
        return np.ascontiguousarray(x.detach().numpy(), dtype), numbers

    def _zeros(self, count: int) -> np.ndarray:
        """Allocate zeros that begin on a cache line. Their pages are first touched by the thread that uses them."""
        line = self._layout.target.line
        memory = np.zeros(count + line, self._dtype)
        skip = -memory.ctypes.data // self._dtype.itemsize % line
        return memory[skip : skip + count]


def _check_indices(indices: np.ndarray, size: int, name: str) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < size:
        raise IndexError(f"{name} must lie in [0, {size}), but range from {indices.min()} to {indices.max()}")
