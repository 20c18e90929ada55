"""The built-in augmentations and mixes.

Each is a draw of a few numbers from a member's own generator, and a pure function that applies them to a whole
block's batches. So every engine, on every device, trains on the same images.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .._utils.arguments import check_int, check_positive


class ImageAugmentation(ABC):
    """Changes each image in one of ``variants`` ways. ``purpose`` names the random stream that chooses."""

    purpose: ClassVar[str]

    @abstractmethod
    def variants(self, height: int, width: int) -> int:
        """Count the ways to change an image. A draw is a number below this."""

    @abstractmethod
    def apply(self, images: Tensor, draws: Tensor) -> Tensor:
        """Change ``images``, which are ``(*draws.shape, [channels,] height, width)``."""

    def __call__(self, images: Tensor) -> Tensor:
        """Change one image or a batch ``(..., channels, height, width)``, with torch's global generator."""
        if not isinstance(images, Tensor) or images.ndim < 2:
            raise ValueError(f"{type(self).__name__} takes a tensor (..., height, width), not {images!r:.80}")
        draws = torch.randint(self.variants(*images.shape[-2:]), images.shape[:-3], device=images.device)
        return self.apply(images, draws)


def is_built_in(augmentation: object) -> TypeGuard[ImageAugmentation]:
    """Tell whether engines may apply it by its draws. A subclass may do anything, and is called as any function."""
    return type(augmentation) in (CropFlip, Cutout)


@dataclass(frozen=True)
class CropFlip(ImageAugmentation):
    """Shift each training image by up to ``padding`` pixels each way, and mirror half of them.

    What a shift uncovers is 0 after normalisation, which is the mean colour.
    """

    padding: int = 4
    flip: bool = True
    purpose: ClassVar[str] = "crops"

    def __post_init__(self) -> None:
        object.__setattr__(self, "padding", check_int(self.padding, "padding", least=0))
        if not isinstance(self.flip, bool):
            raise ValueError(f"flip must be True or False, not {self.flip!r}")

    def variants(self, height: int, width: int) -> int:
        return (2 * self.padding + 1) ** 2 * (2 if self.flip else 1)

    def apply(self, images: Tensor, draws: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        span = 2 * self.padding + 1
        draws = draws.reshape(-1, 1)
        down = torch.arange(height, device=images.device) + draws % span
        across = torch.arange(width, device=images.device)
        across = torch.where(draws >= span**2, width - 1 - across, across) + draws // span % span
        padded = F.pad(images.reshape(len(draws), -1, height, width), [self.padding] * 4)
        pixels = (down[:, :, None] * padded.shape[-1] + across[:, None]).view(len(draws), 1, -1)
        return padded.flatten(2).gather(2, pixels.expand(-1, padded.shape[1], -1)).view(images.shape)


@dataclass(frozen=True)
class Cutout(ImageAugmentation):
    """Set a square of ``size`` pixels a side to 0 in each training image (DeVries and Taylor, 2017).

    Its centre is any pixel, so a part of it may lie outside the image.
    """

    size: int = 8
    purpose: ClassVar[str] = "cutout"

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", check_int(self.size, "size"))

    def variants(self, height: int, width: int) -> int:
        return height * width

    def apply(self, images: Tensor, draws: Tensor) -> Tensor:
        top = draws // images.shape[-1] - self.size // 2
        left = draws % images.shape[-1] - self.size // 2
        return images.masked_fill(_box(images, top, top + self.size, left, left + self.size), 0)


def _box(images: Tensor, *edges: Tensor) -> Tensor:
    """Return the mask of a rectangle for each of the images' leading indices, from its top, bottom, left and right."""
    top, bottom, left, right = (edge.reshape(*edge.shape, *[1] * (images.ndim - edge.ndim)) for edge in edges)
    down = torch.arange(images.shape[-2], device=images.device)[:, None]
    across = torch.arange(images.shape[-1], device=images.device)
    return ((top <= down) & (down < bottom)) & ((left <= across) & (across < right))


@dataclass(frozen=True, eq=False)
class MixedLabels:
    """The labels of mixed rows: their ``own``, their ``partners``', and the ``weight`` of their own."""

    own: Tensor
    partners: Tensor
    weight: Tensor

    def __getitem__(self, member: int) -> MixedLabels:
        return MixedLabels(self.own[member], self.partners[member], self.weight[member])

    def blend(self, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the mixed rows' loss, given the loss as a function of plain labels."""
        return self.weight * loss(self.own) + (1 - self.weight) * loss(self.partners)


@dataclass(frozen=True)
class Mixup:
    """Blend each row of a batch with another, by a weight drawn from Beta(alpha, alpha) (Zhang et al., 2018).

    A batch has one weight. Its loss is the same blend of the losses under the two rows' labels.
    """

    alpha: float = 0.4

    def __post_init__(self) -> None:
        object.__setattr__(self, "alpha", check_positive(self.alpha, "alpha"))

    def draw(
        self, weights: np.random.Generator, places: np.random.Generator, rows: np.ndarray, shape: tuple[int, ...]
    ) -> np.ndarray:
        """Draw for batches of so many ``rows``, each of this ``shape``. Many calls draw what one would.

        The result is ``(batches, 6)``: the weight of a row's own label; the shift, by which row i's partner is
        row ``(i + shift) % rows``; and the top, bottom, left and right of any box that it gets from its partner.
        """
        weight = weights.beta(self.alpha, self.alpha, len(rows))
        partner, *centre = places.random((len(rows), 3)).T
        weight, edges = self._cut(weight, centre, shape)
        return np.stack([weight, 1 + np.floor(partner * (rows - 1)), *edges], 1)

    def apply(self, x: Tensor, labels: Tensor, draws: Tensor) -> tuple[Tensor, MixedLabels]:
        """Mix inputs and labels ``(members, batch, ...)`` by each member's draws, ``(members, 6)``."""
        members, rows = x.shape[:2]
        partners = (torch.arange(rows, device=x.device) + draws[:, 1:2].long()) % rows
        partners = (partners + rows * torch.arange(members, device=x.device)[:, None]).flatten()
        other_x, other_labels = (
            values.flatten(0, 1).index_select(0, partners).view(values.shape) for values in (x, labels)
        )
        weight = draws[:, 0].to(x.dtype)
        return self._blend(x, other_x, weight, draws[:, 2:]), MixedLabels(labels, other_labels, weight)

    def _cut(
        self, weight: np.ndarray, centre: list[np.ndarray], shape: tuple[int, ...]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        return weight, [np.zeros_like(weight)] * 4

    def _blend(self, x: Tensor, partners: Tensor, weight: Tensor, edges: Tensor) -> Tensor:
        return partners.lerp_(x, weight.view(-1, *[1] * (x.ndim - 1)))


@dataclass(frozen=True)
class CutMix(Mixup):
    """Paste a rectangle into each image of a batch from another (Yun et al., 2019).

    A batch has one rectangle, which leaves a share of the image that is drawn from Beta(alpha, alpha), or more where
    it crosses the border. The losses under the two images' labels are weighted by their shares.
    """

    alpha: float = 1.0

    def _cut(
        self, weight: np.ndarray, centre: list[np.ndarray], shape: tuple[int, ...]
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        edges = []
        for place, length in zip(centre, shape[-2:], strict=True):
            half = np.floor(length * np.sqrt(1 - weight)) // 2
            edges += [np.clip(np.floor(place * length) + side * half, 0, length) for side in (-1, 1)]
        top, bottom, left, right = edges
        return 1 - (bottom - top) * (right - left) / (shape[-2] * shape[-1]), edges

    def _blend(self, x: Tensor, partners: Tensor, weight: Tensor, edges: Tensor) -> Tensor:
        return partners.where(_box(x, *edges.unbind(1)), x)
