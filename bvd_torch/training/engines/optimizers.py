"""The optimizer's step for a block: one update of the stacked tensors where that is exact, else one a member."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from ..._utils import torch_compat
from ..checks.mutation_guard import no_torch_draws
from ..checks.optimizers import plain_settings, record_schedule, why_not_joint, why_only_in_the_loop
from ..errors import UnsupportedByEngine
from ..factory import MemberState, tensors_of
from ..job import Job
from . import cuda_graphs
from .protocol import Gradients, Update

_FUSED = {optim.SGD, optim.Adam, optim.AdamW}


def is_joint(members: Sequence[MemberState]) -> bool:
    """Tell whether the members take one update together. Raises if they can take none outside the loop."""
    for member in members:
        if reason := why_only_in_the_loop(member):
            raise UnsupportedByEngine(reason)
    return why_not_joint(members) is None


def make_update(
    job: Job, tensors: dict[str, Tensor], members: Sequence[MemberState], *, joint: bool, stacked: bool
) -> Update:
    """Make the block's update. ``tensors`` are the members' by name: stacked, or the one member's own."""
    if joint:
        return JointUpdate(job, tensors, members[0], stacked=stacked)
    return SeparateUpdate(job, tensors, members, stacked=stacked)


class JointUpdate:
    """One optimizer over the stacked tensors, which follows the schedule that was recorded from one member.

    The user's functions only ever see a real member, so a rule by name or shape (no decay for vectors,
    a rate by fan-in) means what it does in the loop.
    """

    def __init__(self, job: Job, tensors: dict[str, Tensor], member: MemberState, *, stacked: bool) -> None:
        self._max_norm = job.config.clip_norm
        self._stacked = stacked
        self._schedule = record_schedule(job, member)
        names = {id(p): name for name, p in member.module.named_parameters()}
        grouped = [
            [tensors[names[id(p)]] for p in group["params"] if p.requires_grad]
            for group in member.optimizer.param_groups
        ]
        self.parameters = [p for group in grouped for p in group]
        if not self.parameters:
            raise UnsupportedByEngine("the optimizer holds no trainable parameter")

        kind = type(member.optimizer)
        self._scheduled = {
            key
            for groups in self._schedule
            for group, first in zip(groups, self._schedule[0], strict=True)
            for key in group.keys() & member.optimizer.defaults.keys()
            if group[key] != first[key]
        }
        # A graph can follow only a rate on the device. The fused kernels read that as float32, which would cost a
        # float64 model digits.
        follows = self._scheduled <= ({"lr"} if job.pool.dtype != torch.float64 else set())
        self.capturable = cuda_graphs.available(job.device) and not job.trial and kind in _FUSED and follows

        accepted = inspect.signature(kind).parameters
        how: dict[str, Any] = {"fused": kind in _FUSED or None, "foreach": None, "capturable": self.capturable}
        how = {key: value for key, value in how.items() if key in accepted}
        groups = [{**values, **how, "params": own} for values, own in zip(self._schedule[0], grouped, strict=True)]
        defaults = {key: value for key, value in plain_settings(member.optimizer.defaults).items() if key in accepted}
        self._optimizer = kind(groups, **defaults | how)
        torch_compat.allow_eager_steps(self._optimizer)  # those before a capture are intended
        if self.capturable and self._scheduled:
            for group in self._optimizer.param_groups:
                group["lr"] = torch.tensor(group["lr"], dtype=torch.float32, device=job.device)

    def zero_grad(self) -> None:
        """Do nothing, as ``apply`` leaves no gradients behind."""

    def apply(self, gradients: Gradients) -> None:
        if self._max_norm is not None:
            gradients = _clip(gradients, self._max_norm, stacked=self._stacked)
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = _laid_out(gradient, parameter)
        self._optimizer.step()
        for parameter in self.parameters:
            parameter.grad = None

    def schedule(self, count: int) -> None:
        for group, values in zip(self._optimizer.param_groups, self._schedule[count], strict=True):
            for key in self._scheduled:
                if isinstance(group[key], Tensor):
                    group[key].fill_(values[key])
                else:
                    group[key] = values[key]

    def state(self) -> list[Tensor]:
        return [v for state in self._optimizer.state.values() for v in state.values() if isinstance(v, Tensor)]

    def holders(self) -> list[Any]:
        return [self._optimizer]


def _clip(gradients: Gradients, max_norm: float, *, stacked: bool) -> Gradients:
    """Return what ``clip_grad_norm_`` gives each member."""
    present = [gradient for gradient in gradients if gradient is not None]
    members = len(present[0]) if stacked else 1
    norms = torch.stack([torch.linalg.vector_norm(gradient.reshape(members, -1), dim=1) for gradient in present])
    scale = (max_norm / (torch.linalg.vector_norm(norms, dim=0) + 1e-6)).clamp(max=1.0)
    return [None if g is None else g * scale.view(*g.shape[:stacked], *[1] * (g.ndim - stacked)) for g in gradients]


def _laid_out(gradient: Tensor | None, parameter: Tensor) -> Tensor | None:
    """Lay a gradient out as its parameter is, since the fused kernels walk memory in order."""
    if gradient is None or gradient.is_sparse or gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


class SeparateUpdate:
    """Each member's own optimizer and scheduler, called as the loop calls them, on its views of the stacked tensors."""

    capturable = False

    def __init__(self, job: Job, tensors: dict[str, Tensor], members: Sequence[MemberState], *, stacked: bool) -> None:
        self._job = job
        self._members = members
        self._stacked = stacked
        names = [name for name, p in members[0].module.named_parameters() if p.requires_grad]
        self.parameters = [tensors[name] for name in names]
        own = [tensors_of(member.module) for member in members]
        self._views = [[views[name] for views in own] for name in names]
        self._watched = [tensor for views in own for tensor in views.values()]
        self._expected = self._layout()

    def _layout(self) -> list[object]:
        return [(t.data_ptr(), t.stride(), t.requires_grad, torch_compat.gradient_hooks(t)) for t in self._watched]

    def _each_member(self, method: str, of: str) -> None:
        with no_torch_draws(self._job.device, f"the {of}"):
            for member in self._members:
                getattr(getattr(member, of), method)()
        if self._layout() != self._expected:
            raise UnsupportedByEngine(f"the {of} replaces, hooks, freezes or thaws a parameter")

    def zero_grad(self) -> None:
        self._each_member("zero_grad", of="optimizer")

    @torch.no_grad()
    def _accumulate(self, gradients: Gradients) -> None:
        """Add gradients as ``backward`` does: to those that are there, or in new memory that an optimizer may keep."""
        for views, gradient in zip(self._views, gradients, strict=True):
            if gradient is None:
                continue
            for view, own in zip(views, gradient if self._stacked else [gradient], strict=True):
                if view.grad is not None:
                    view.grad += own
                else:
                    view.grad = own.clone() if own.is_sparse else torch.empty_like(view).copy_(own)

    def apply(self, gradients: Gradients) -> None:
        self._accumulate(gradients)
        for member in self._members:
            member.clip_gradients(self._job.config.clip_norm)
        self._each_member("step", of="optimizer")

    def schedule(self, count: int) -> None:
        self._each_member("step", of="scheduler")

    def state(self) -> list[Tensor]:
        return []

    def holders(self) -> list[Any]:
        return [holder for member in self._members for holder in (member.optimizer, member.scheduler)]
