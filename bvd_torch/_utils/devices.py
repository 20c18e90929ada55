"""Moving tensors from the host to a device."""

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device. From pinned memory the copy is queued, and the host goes on."""
    return tensor if tensor.device == device else tensor.pin_memory().to(device, non_blocking=True)
