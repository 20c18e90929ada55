"""What the Triton programs are compiled for: a spec with each width padded to a power of two."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from ..chain import Spec

# Triton 3.6 multiplies no shorter axis.
SMALLEST_TILE = 16

# With eight warps, a program may use all the registers of a multiprocessor: 255 for each thread.
WARPS = 8
THREAD_REGISTERS = 255
REGISTERS = 32 * WARPS * THREAD_REGISTERS

# What a thread needs for addresses and for the operands of a product, going by the compiler's reports.
_WORKING_REGISTERS = 32 * WARPS * 90


@dataclass(frozen=True)
class Tiling:
    """The compile-time constants. Nets that differ only in widths within the same tiles share one program.

    Tensor ``2 * i`` is layer i's weight, transposed, and tensor ``2 * i + 1`` its bias. A member's tensors lie end to
    end, padded with zeros, and each of their moments follows in the same layout.
    """

    widths: tuple[int, ...]  # of the input and of each layer's output
    units: tuple[int, ...]  # how many of each width's columns are not masked
    activations: tuple[str, ...]
    drops: tuple[bool, ...]  # whether dropout acts on the input, and on each layer's output
    groups: tuple[int, ...]  # each tensor's parameter group, or -1 if it is not trained
    loss: str
    adam: bool
    clips: bool
    rows: int = SMALLEST_TILE  # a batch is taken in parts of this many rows

    @property
    def depth(self) -> int:
        return len(self.activations)

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        return tuple(shape for inputs, outputs in pairwise(self.widths) for shape in [(inputs, outputs), (1, outputs)])

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(accumulate((rows * columns for rows, columns in self.shapes), initial=0))

    @property
    def size(self) -> int:
        """The padded number of a member's parameters."""
        return self.offsets[-1]

    @property
    def slots(self) -> int:
        """The values kept for each parameter: itself and its moments."""
        return 3 if self.adam else 2


def widths_of(spec: Spec) -> tuple[int, ...]:
    return spec.layers[0].inputs, *(layer.outputs for layer in spec.layers)


def dropouts_of(spec: Spec) -> tuple[float, ...]:
    return spec.input_dropout, *(layer.dropout for layer in spec.layers)


def _padded(width: int) -> int:
    return max(SMALLEST_TILE, 1 << (width - 1).bit_length())


def tile(spec: Spec) -> Tiling:
    widths = tuple(map(_padded, widths_of(spec)))
    # Padding stays zero without a mask, except at the two ends and after a sigmoid.
    masked = [True, *(layer.activation == "sigmoid" for layer in spec.layers[:-1]), True]
    units = [real if mask else padded for real, padded, mask in zip(widths_of(spec), widths, masked, strict=True)]
    groups = [group for layer in spec.layers for group in (layer.weight_group, layer.bias_group)]
    return Tiling(
        widths=widths,
        units=tuple(units),
        activations=tuple(layer.activation for layer in spec.layers),
        drops=tuple(probability > 0 for probability in dropouts_of(spec)),
        groups=tuple(-1 if group is None else group for group in groups),
        loss=spec.loss,
        adam=spec.optimizer == "adam",
        clips=spec.clip_norm is not None,
    )


def resident_registers(spec: Spec) -> int:
    """The 32-bit registers that hold a member's parameters, moments and gradients."""
    tiling = tile(spec)
    return (tiling.slots + 1) * tiling.size * spec.dtype.itemsize // 4


def candidates(spec: Spec) -> list[Tiling]:
    """Tilings with ever fewer rows, from the most that the free registers should hold, as more rows are faster."""
    found = [tile(spec)]
    free = REGISTERS - _WORKING_REGISTERS - resident_registers(spec)
    per_row = 2 * sum(found[0].widths) * spec.dtype.itemsize // 4  # a value and a derivative for each unit
    while found[0].rows < spec.batch_size and 2 * found[0].rows * per_row <= free:
        found.insert(0, replace(found[0], rows=2 * found[0].rows))
    return found
