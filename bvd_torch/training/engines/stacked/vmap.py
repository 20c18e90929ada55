"""The general stack: one member's code, mapped over all members' tensors by ``torch.func.vmap``."""

from __future__ import annotations

import warnings
from collections.abc import MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...._utils import torch_compat
from ....data.features import Inputs, map_inputs
from ...augment import MixedLabels
from ...checks.mutation_guard import reassigned
from ...errors import UnsupportedByEngine, refused_by_torch
from ...factory import tensors_of
from ...job import Job
from ...losses import Loss
from ..protocol import Gradients
from .tensors import StackedTensors
from .vmap_overrides import VmapOverrides


class VmapEnsemble:
    """Runs the stack's template with its tensors replaced.

    The template is a real member and not a copy, so a lambda that captured ``self`` sees the replacements.
    """

    def __init__(self, job: Job, stack: StackedTensors) -> None:
        self._job = job
        self._template = stack.template
        self._names = list(stack.tensors)
        self._values = stack.changing()
        self._axes = (0, *(None if name in stack.common else 0 for name in stack.tensors))
        names = {id(tensor): name for name, tensor in tensors_of(stack.template).items()}
        # Each slot once, even of a layer that is used twice, which functional_call would restore wrongly.
        self._slots: list[tuple[MutableMapping[str, Any], str, Tensor | None, str | None]] = [
            (holder, key, tensor, names.get(id(tensor)))
            for layer in stack.template.modules()
            for holder in torch_compat.tensor_slots(layer)
            for key, tensor in holder.items()
        ]

    def outputs(self, x: Inputs) -> Tensor:
        # The fused attention kernels have no batching rule, and would run member by member.
        with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings(), refused_by_torch():
            warnings.filterwarnings("ignore", "There is a performance drop")
            mapped = torch.func.vmap(self._one_member, self._axes, randomness=self._job.randomness)
            outputs: Tensor = mapped(map_inputs(Tensor.contiguous, x), *self._values)
        return outputs

    def losses_and_gradients(
        self, x: Inputs, labels: Tensor | MixedLabels, loss: Loss, parameters: Sequence[Tensor]
    ) -> tuple[Tensor, Gradients]:
        losses = loss.of_block(self.outputs(x), labels)
        with refused_by_torch():
            return losses.detach(), torch.autograd.grad(losses.sum(), parameters, allow_unused=True)

    def _one_member(self, x: Inputs, *values: Tensor) -> Tensor:
        own: dict[str | None, Tensor] = dict(zip(self._names, values, strict=True))
        try:
            for holder, key, _, name in self._slots:
                holder[key] = own.get(name)
            with VmapOverrides(bfloat16=self._job.config.precision == "bfloat16", own_masks=not self._job.trial):
                outputs = self._job.forward(self._template, x)
            for holder, key, _, name in self._slots:
                if holder.get(key) is not own.get(name):
                    raise UnsupportedByEngine(reassigned(name or key))
        finally:
            for holder, key, original, _ in self._slots:
                holder[key] = original
        return outputs
