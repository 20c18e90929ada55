"""Whether convolutions run with the channels last in memory."""

from __future__ import annotations

import torch
from torch import nn

from .calls import predict
from .job import Job
from .members import Members, equip
from .updates import ELEMENTWISE


def prefers_channels_last(job: Job, members: Members, spare: nn.Module) -> bool:
    """It is faster on a CPU and on a GPU's tensor cores, but ``view`` fails on it, so a few rows are tried."""
    suits = job.device.type == "cpu" or job.recipe.precision != "float32"
    if not suits or job.pool.dtype == torch.float64 or not any(isinstance(m, nn.Conv2d) for m in spare.modules()):
        return False
    module = members.build(job.seeds[0]).to(job.device)
    if type(equip(job.recipe, module, job.seeds[0], job.device).optimizer) not in ELEMENTWISE:
        return False
    try:
        module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        x = job.pool.take(torch.arange(3, device=job.pool.home) % len(job.pool))
        predict(job, module, x).sum().backward()
    except RuntimeError:
        return False
    return True
