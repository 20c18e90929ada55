"""What the kernels for a CPU and for a GPU are given, and what both implement."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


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
    optimizer: str  # "sgd" or "adam"; see ``Coefficients``
    clip_norm: float | None = None  # gradients are scaled by min(1, clip_norm / (norm + 1e-6)), and NaN spreads
    ema: float | None = None
    pixels: tuple[tuple[float, float], ...] | None = None  # for rows of bytes, each channel's scale and shift
    augmentations: tuple[Crop | Cut, ...] = ()
    mix: str | None = None  # "mixup" or "cutmix"

    @cached_property
    def group_of(self) -> dict[str, int]:
        return dict(self.groups)


@dataclass(frozen=True, eq=False)
class TrainingSets:
    """A block's data, contiguous and on the kernel's device. Rows and classes have been checked to be in range."""

    x: Tensor  # (rows, inputs), of the floating type; on a CPU, bytes if the recipe has ``pixels``
    rows: Tensor  # (members, size), int64: each member's rows of x
    labels: Tensor  # (members, size, ...). On a GPU, int64 for "cross_entropy" and otherwise rows of the floating type
    dropout_seeds: tuple[int, ...]  # 63 bits for each member


@dataclass(frozen=True, eq=False)
class Steps:
    """Consecutive steps. Step i of them takes ``positions(member)[bounds[i] : bounds[i + 1]]``."""

    first: int  # the number of steps before these
    bounds: Tensor  # (steps + 1,), int64, on the host, from 0
    # A member's batches end to end, as int32 positions in its ``rows`` and ``labels``, on the host. It shuffles, so it
    # is called exactly once for each member that is active. Threads may ask for different members.
    positions: Callable[[int], Tensor]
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
        """Return live views ``(members, ...)`` of the weights, under the module's names, and of the moments."""

    def run(self, steps: Steps) -> Tensor:
        """Train, and return each batch's loss before its update, ``(members, steps)``; NaN where not active."""

    def predict(self, x: Tensor, rows: Tensor) -> Tensor:
        """Return every member's outputs ``(members, points, outputs)`` for ``x[rows]``, without dropout.

        ``x`` is like the training sets'. ``rows`` is int64 ``(members, points)``, in range, and may be expanded.
        """


def for_each_member(members: Iterable[int], work: Callable[[int, int], None]) -> None:
    """Call ``work(member, thread)`` for each, where ``thread`` counts from 0.

    The caller is one of the threads, so Ctrl-C waits for one member's work. The others end with the call, so a fork
    never inherits a pool without its threads.
    """
    waiting = deque(members)
    errors: list[BaseException] = []

    def serve(thread: int) -> None:
        try:
            while not errors:
                try:
                    member = waiting.popleft()
                except IndexError:
                    return
                work(member, thread)
        except BaseException as error:
            errors.append(error)

    count = min(torch.get_num_threads(), len(waiting))
    others = [threading.Thread(target=serve, args=(thread,)) for thread in range(1, count)]
    for other in others:
        other.start()
    serve(0)
    for other in others:
        other.join()
    if errors:
        raise errors[0]
