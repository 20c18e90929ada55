"""What a kernel is told beside the graph, what the GPU's is told in its place, and what each implements."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# "gelu" is the exact one, with erf.
ACTIVATIONS = ("identity", "relu", "leaky_relu", "tanh", "sigmoid", "gelu", "gelu_tanh", "silu")

# For outputs z and labels y, each is summed over the outputs and averaged over the batch:
#   cross_entropy         logsumexp(z) - z[y]
#   squared               (z - y) ** 2
#   binary_cross_entropy  softplus(z) - y * z
#   poisson               exp(z) - y * z
#   gaussian_nll          (s + (m - y) ** 2 * exp(-s)) / 2, where z is k means m and then k log variances s
LOSSES = ("cross_entropy", "squared", "binary_cross_entropy", "poisson", "gaussian_nll")


@dataclass(frozen=True)
class Layer:
    """``dropout(activation(x @ weight.T + bias))``.

    A group is a place in the optimizer's ``param_groups``. A tensor whose group is None is not trained, and does not
    count in the norm that is clipped. A layer without a bias has one of zeros that is not trained.
    """

    inputs: int
    outputs: int
    weight_group: int | None = 0
    bias_group: int | None = 0
    activation: str = "identity"
    negative_slope: float = 0.0  # of "leaky_relu"
    dropout: float = 0.0  # in [0, 1)


@dataclass(frozen=True)
class Spec:
    """A net that is a chain of layers with a built-in loss, as the Triton kernel takes it."""

    layers: tuple[Layer, ...]
    loss: str
    optimizer: str  # "sgd" or "adam"; see Coefficients
    batch_size: int  # no step has more rows
    dtype: torch.dtype = torch.float32  # or float64
    clip_norm: float | None = None  # gradients are scaled by min(1, clip_norm / (norm + 1e-6)), and NaN spreads
    input_dropout: float = 0.0


class Crop(NamedTuple):
    """With ``span = 2 * padding + 1``, a draw is ``(mirrored * span + left) * span + top`` in the padded image."""

    padding: int


class Cut(NamedTuple):
    """A draw is the number of the pixel at the centre of a square that is set to zero."""

    size: int


@dataclass(frozen=True)
class Recipe:
    """How a graph is fed and trained."""

    dtype: torch.dtype
    groups: tuple[tuple[str, int], ...]  # each trained weight's place in the optimizer's ``param_groups``
    group_count: int
    optimizer: str  # as in ``Spec``, and so is the next
    clip_norm: float | None = None
    ema: float | None = None
    pixels: tuple[tuple[float, float], ...] | None = None  # for rows of bytes, each channel's scale and shift
    augmentations: tuple[Crop | Cut, ...] = ()
    mix: str | None = None  # "mixup" or "cutmix"

    @cached_property
    def group_of(self) -> dict[str, int]:
        return dict(self.groups)


class Coefficients(NamedTuple):
    """One group's update at one step, so that a kernel needs no step count and no optimizer's options.

    With the clipped gradient ``g`` of a parameter ``p``, and moments ``m`` and ``v`` that start at zero::

        g = g + decay * p
        m = beta1 * m + gain1 * g
        p = p - grad_rate * g - moment_rate * m                        # "sgd"

        v = beta2 * v + gain2 * g * g                                  # "adam"
        p = shrink * p - moment_rate * m / (correction * sqrt(v) + eps)
    """

    decay: float
    beta1: float
    gain1: float
    moment_rate: float
    grad_rate: float = 0.0
    beta2: float = 0.0
    gain2: float = 0.0
    correction: float = 1.0
    eps: float = 0.0
    shrink: float = 1.0


@dataclass(frozen=True, eq=False)
class TrainingSets:
    """A block's data, contiguous and on the kernel's device. Rows and classes have been checked to be in range."""

    x: Tensor  # (rows, inputs), of the floating type; on a CPU, bytes if the recipe has ``pixels``
    rows: Tensor  # (members, size), int64: each member's rows of x
    labels: Tensor  # (members, size, ...). On a GPU, int64 for "cross_entropy" and otherwise rows of the floating type
    dropout_seeds: tuple[int, ...]  # 63 bits for each member


class Positions(Protocol):
    def __call__(self, member: int) -> Tensor:
        """The member's batches end to end, as int32 positions in its ``rows`` and ``labels``, on the host.

        This shuffles, so call it exactly once for each member that is active. Threads may ask for different members.
        """


@dataclass(frozen=True, eq=False)
class Steps:
    """Consecutive steps. Step i of them takes ``positions(member)[bounds[i] : bounds[i + 1]]``."""

    first: int  # the number of steps before these
    bounds: Tensor  # (steps + 1,), int64, on the host, from 0
    positions: Positions
    coefficients: Tensor  # (steps, groups, len(Coefficients._fields)), float64, on the host
    active: tuple[bool, ...]  # a member that has stopped is left as it is
    # For a member, int64 (positions, augmentations). Like ``positions``, it is called once for each active one.
    draws: Callable[[int], Tensor] | None = None
    # (members, steps, 6): the weight of a row's own label, the shift to its partner, and the edges of a box.
    mixes: Tensor | None = None
    averages: Tensor | None = None  # like ``CpuKernel.changing``, and updated after each step

    def __len__(self) -> int:
        return len(self.bounds) - 1


class Kernel(Protocol):
    """A block of members in a kernel's own layout, which starts as zeros.

    A dropout mask follows from the member's seed and the step. So the tensors are the whole state, and how steps are
    split between calls changes nothing.
    """

    def tensors(self) -> dict[str, Tensor]:
        """Live views ``(members, ...)``, with any strides, through which the weights and moments are written and read.

        On a GPU, layer i has ``"i.weight"`` and ``"i.bias"``, with the moments ``"i.weight.m"``, ``"i.weight.v"`` and
        so on. On a CPU, weights have the module's names.
        """

    def run(self, steps: Steps) -> Tensor:
        """Train, and return each batch's loss before its update, ``(members, steps)``; NaN where not active."""

    def predict(self, x: Tensor, rows: Tensor) -> Tensor:
        """Every member's outputs ``(members, points, outputs)`` for ``x[rows]``, without dropout.

        ``x`` is like the training sets'. ``rows`` is int64 ``(members, points)``, in range, and may be expanded.
        """
