"""The hash of a tensor, which stored files and fingerprints both hold."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor


def type_and_shape(tensor: Tensor) -> str:
    """Write a tensor's type and shape, as in ``float32[4, 20, 3]``."""
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def tensor_sha256(tensor: Tensor, prefix: str = "") -> str:
    """Hash ``prefix`` and then the values in row-major order. Stored results rely on this never changing."""
    values = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous().flatten()
    # A view as bytes needs a stride of 1, which one element may lack and still count as contiguous.
    values = values.as_strided(values.shape, (1,))
    content = hashlib.sha256(prefix.encode())
    content.update(values.view(torch.uint8).numpy().data)
    return content.hexdigest()
