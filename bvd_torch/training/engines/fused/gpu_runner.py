"""Keeping a GPU busy: the host prepares each call's batches while the kernel takes the steps of the call before."""

from __future__ import annotations

from collections import deque
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from ....fused.triton.kernel import TritonKernel
from ...job import Block
from .describe import Description, spec_of
from .runner import FusedRunner

# The GPU waits for the first call's shuffling, so that call is short, and each later one is twice as long.
_FIRST_STEPS = 128
# One call runs while one waits. With more, progress and Ctrl-C would lag, and batches would pile up in memory.
_CALLS_QUEUED = 2


class GpuRunner(FusedRunner):
    def __init__(self, block: Block, description: Description) -> None:
        super().__init__(block, description)
        assert description.chain is not None
        spec, labels = spec_of(block.job, description), self._sets.labels
        outputs = spec.layers[-1].outputs
        if spec.loss != "cross_entropy":
            labels = labels if labels.is_floating_point() else F.one_hot(labels, outputs)
            labels = labels.to(spec.dtype).reshape(*block.rows.shape, -1)
        kernel = TritonKernel(spec, replace(self._sets, labels=labels.contiguous()))
        # The smallest layer costs as much as one of 16 by 16.
        operations = 6 * sum(max(16, layer.inputs) * max(16, layer.outputs) for layer in spec.layers)
        self._load(kernel, description.chain.kernel_names(), operations, outputs)
        self._most_steps = self.steps_per_call
        self.steps_per_call = min(_FIRST_STEPS, self._most_steps)
        self._queued: deque[torch.cuda.Event] = deque()

    def run(self, n_steps: int) -> Tensor:
        if len(self._queued) == _CALLS_QUEUED:
            self._queued.popleft().synchronize()
        losses = super().run(n_steps)
        self._queued.append(torch.cuda.Event())
        self._queued[-1].record()
        self.steps_per_call = min(2 * self.steps_per_call, self._most_steps)
        return losses
