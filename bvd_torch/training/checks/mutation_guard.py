"""What steps change besides parameters, buffers and the optimizer's state.

Stacking would change it once for all members, and a CUDA graph would freeze it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..._utils import seeds
from ...identity import MutationWatch
from ..errors import UnsupportedByEngine
from ..factory import MemberState, tensors_of
from ..job import Job
from .modules import check_plain


class MutationGuard:
    """Watches the members' modules in training mode, and what the user's functions have captured.

    ``copies`` are the block's own loss and augmentation. Without ``user_code`` in a step, a draw from the host's
    generators is another thread's.
    """

    def __init__(
        self,
        job: Job,
        members: Sequence[MemberState],
        copies: Sequence[tuple[str, Any]] = (),
        *,
        user_code: bool = True,
    ) -> None:
        self._timeline = job.timeline
        self._modules = [member.module for member in members]
        self._tensors = [tensors_of(module) for module in self._modules]
        self._flags = self._trainable()
        trained: list[Any] = [tensor for tensors in self._tensors for tensor in tensors.values()]
        trained += [holder for member in members for holder in (member.optimizer, member.scheduler)]
        roots = [*(("", module) for module in self._modules), *copies, *job.config.functions()]
        self._watch = MutationWatch(roots, ignored=trained)
        self._draws = seeds.host_generators_state() if user_code else None

    def _trainable(self) -> list[bool]:
        return [tensor.requires_grad for tensors in self._tensors for tensor in tensors.values()]

    def after_step(self, step: int) -> None:
        """Check after the last step, and after two early ones, which saves training that would be thrown away."""
        if step in (1, self._timeline.steps_per_epoch + 1, self._timeline.steps):
            self.check()

    def check(self) -> None:
        self._check_draws()
        for module, tensors in zip(self._modules, self._tensors, strict=True):
            check_plain(module)
            for name, tensor in tensors_of(module).items():
                if tensor is not tensors.get(name):
                    raise UnsupportedByEngine(reassigned(name))
        if self._trainable() != self._flags:
            raise UnsupportedByEngine("a step freezes or thaws a parameter")
        if (path := self._watch.first_change()) is not None:
            raise UnsupportedByEngine(f"a step changes {path!r}, which is not a parameter or buffer")

    def _check_draws(self) -> None:
        if self._draws is not None and seeds.host_generators_state() != self._draws:
            raise UnsupportedByEngine("a step draws from Python's or NumPy's generator, or from one of the script's")

    @contextmanager
    def allowing_draws(self) -> Iterator[None]:
        """Let the user's augmentation draw freely, as it runs under each member's own seed."""
        self._check_draws()
        yield
        if self._draws is not None:
            self._draws = seeds.host_generators_state()


@contextmanager
def no_torch_draws(device: torch.device, who: str) -> Iterator[None]:
    """Refuse draws from torch's generator, as members that take turns cannot each have their own stream."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    before = [generator.get_state() for generator in generators]
    yield
    if not all(torch.equal(state, generator.get_state()) for state, generator in zip(before, generators, strict=True)):
        raise UnsupportedByEngine(f"{who} draws from torch's generator")


def reassigned(name: str) -> str:
    return f"forward assigns a new tensor to {name!r} and does not update it in place"
