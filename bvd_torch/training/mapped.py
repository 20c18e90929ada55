"""The general stack: one member's code, mapped over all members' tensors by ``torch.func.vmap``."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from .job import Gradients, Job, Unsuited
from .losses import Loss, Randomness, read_output
from .members import tensors_of


class MappedStack:
    """Runs ``template`` with its tensors replaced.

    The template is a real member and not a copy, so a lambda that captured ``self`` sees the replacements.
    """

    def __init__(self, job: Job, template: nn.Module, tensors: dict[str, Tensor]) -> None:
        self._job, self._template, self._tensors = job, template, tensors
        names = {id(tensor): name for name, tensor in tensors_of(template).items()}
        # Each slot once, even of a layer that is used twice, which functional_call would restore wrongly.
        self._slots: list[tuple[dict[str, Any], str, Tensor | None, str | None]] = [
            (holder, key, tensor, names.get(id(tensor)))
            for layer in template.modules()
            for holder in (layer._parameters, layer._buffers)
            for key, tensor in holder.items()
        ]

    def outputs(self, x: Tensor, randomness: Randomness = "different") -> Tensor:
        # The fused attention kernels have no batching rule, and would run member by member.
        with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            mapped = torch.func.vmap(self._one_member, randomness=randomness)
            outputs: Tensor = mapped(x.contiguous(), *self._tensors.values())
        return outputs

    def gradients(self, x: Tensor, labels: Tensor, loss: Loss, parameters: Sequence[Tensor]) -> Gradients:
        return torch.autograd.grad(loss.of_block(self.outputs(x), labels), parameters, allow_unused=True)

    def _one_member(self, x: Tensor, *values: Tensor) -> Tensor:
        own: dict[str | None, Tensor] = dict(zip(self._tensors, values, strict=True))
        try:
            for holder, key, _, name in self._slots:
                holder[key] = own.get(name)
            with _OwnEmbeddings():
                output = self._template(x)
            for holder, key, _, name in self._slots:
                if holder.get(key) is not own.get(name):
                    raise Unsuited(f"forward assigns a new tensor to {name or key!r} and does not update it in place")
        finally:
            for holder, key, original, _ in self._slots:
                holder[key] = original
        return read_output(self._job, output, len(x))


class _OwnEmbeddings(TorchFunctionMode):
    """vmap joins the members' embedding tables end to end, which breaks padding and the range check."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.embedding:
            raise Unsuited("the module calls torch.embedding directly")
        return (_embedding if func is F.embedding else func)(*args, **(kwargs or {}))


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise Unsuited("an embedding uses max_norm, scale_grad_by_freq or sparse gradients")
    ids, size = input.long(), len(weight)
    # An id outside this member's table is sent outside all of them, so that it fails as in the loop.
    rows = F.embedding(ids.where((ids >= 0) & (ids < size), 2**62), weight)
    return rows if padding_idx is None else torch.where((ids == padding_idx % size)[..., None], rows.detach(), rows)
