"""What a Triton program is asked to train, and what it is compiled for: that net with its widths padded."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from ..chain import Chain
from ..kernel import Recipe

# For outputs z and labels y, each is summed over the outputs and averaged over the batch:
#   cross_entropy         logsumexp(z) - z[y]
#   squared               (z - y) ** 2
#   binary_cross_entropy  softplus(z) - y * z
#   poisson               exp(z) - y * z
#   gaussian_nll          (s + (m - y) ** 2 * exp(-s)) / 2, where z is k means m and then k log variances s
LOSSES = ("cross_entropy", "squared", "binary_cross_entropy", "poisson", "gaussian_nll")

# Triton 3.6 multiplies no shorter axis.
SMALLEST_TILE = 16

# With eight warps, a program may use all the registers of a multiprocessor: 255 for each thread.
WARPS = 8
THREAD_REGISTERS = 255
REGISTERS = 32 * WARPS * THREAD_REGISTERS

# What a thread needs for addresses and for the operands of a product, going by the compiler's reports.
_WORKING_REGISTERS = 32 * WARPS * 90


@dataclass(frozen=True)
class Spec:
    """A chain of layers with a built-in loss. A layer without a bias has one of zeros that is not trained."""

    chain: Chain
    recipe: Recipe
    loss: str
    batch_size: int  # no step has more rows

    @property
    def dropouts(self) -> tuple[float, ...]:
        return self.chain.input_dropout, *(layer.dropout for layer in self.chain.layers)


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


def tile(spec: Spec) -> Tiling:
    """Pad each width to a power of two."""
    layers, recipe = spec.chain.layers, spec.recipe
    widths = layers[0].inputs, *(layer.outputs for layer in layers)
    padded = tuple(max(SMALLEST_TILE, 1 << (width - 1).bit_length()) for width in widths)
    # Padding stays zero without a mask, except at the two ends and after a sigmoid.
    masked = [True, *(layer.activation == "sigmoid" for layer in layers[:-1]), True]
    return Tiling(
        widths=padded,
        units=tuple(real if mask else whole for real, whole, mask in zip(widths, padded, masked, strict=True)),
        activations=tuple(layer.activation for layer in layers),
        drops=tuple(probability > 0 for probability in spec.dropouts),
        groups=tuple(recipe.group_of.get(name or "", -1) for layer in layers for name in (layer.weight, layer.bias)),
        loss=spec.loss,
        adam=recipe.optimizer == "adam",
        clips=recipe.clip_norm is not None,
    )


def resident_registers(spec: Spec) -> int:
    """Count the 32-bit registers that hold a member's parameters, moments and gradients."""
    tiling = tile(spec)
    return (tiling.slots + 1) * tiling.size * spec.recipe.dtype.itemsize // 4


def candidates(spec: Spec) -> list[Tiling]:
    """List tilings with ever fewer rows, from the most that the free registers should hold. More rows are faster."""
    found = [tile(spec)]
    free = REGISTERS - _WORKING_REGISTERS - resident_registers(spec)
    per_row = 2 * sum(found[0].widths) * spec.recipe.dtype.itemsize // 4  # a value and a derivative for each unit
    while found[0].rows < spec.batch_size and 2 * found[0].rows * per_row <= free:
        found.insert(0, replace(found[0], rows=2 * found[0].rows))
    return found
