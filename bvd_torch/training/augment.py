"""Random crops and flips of a whole block's images at once."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from .._utils.arguments import check_int


@dataclass(frozen=True)
class CropFlip:
    """Shift each training image by up to ``padding`` pixels each way, and mirror half of them.

    What a shift uncovers is 0 after normalisation, which is the mean colour.
    """

    padding: int = 4
    flip: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "padding", check_int(self.padding, "padding", least=0))
        if not isinstance(self.flip, bool):
            raise ValueError(f"flip must be True or False, not {self.flip!r}")


def variants(augment: CropFlip) -> int:
    """How many ways there are to change an image. A draw is a number below this."""
    return (2 * augment.padding + 1) ** 2 * (2 if augment.flip else 1)


def crop_and_flip(augment: CropFlip, images: Tensor, draws: Tensor) -> Tensor:
    """``images`` is ``(members, batch, [channels,] height, width)`` and ``draws`` ``(members, batch)``."""
    height, width = images.shape[-2:]
    span = 2 * augment.padding + 1
    draws = draws.reshape(-1, 1)
    down = torch.arange(height, device=images.device) + draws % span
    across = torch.arange(width, device=images.device)
    across = torch.where(draws >= span**2, width - 1 - across, across) + draws // span % span
    padded = F.pad(images.reshape(len(draws), -1, height, width), [augment.padding] * 4)
    pixels = (down[:, :, None] * padded.shape[-1] + across[:, None]).view(len(draws), 1, -1)
    return padded.flatten(2).gather(2, pixels.expand(-1, padded.shape[1], -1)).view(images.shape)
