"""The optimizers' step for several members: one *joint* update of their stacked tensors, or else one for each.

The joint one is taken where one optimizer and one recorded schedule are known to be exact for all members. That is
judged once all of the user's functions have run.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, optim
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..._utils import torch_compat
from ..._utils.refusal import UnsupportedByEngine
from ...identity import first_difference, walker
from ..factory import MemberState, tensors_of
from ..job import Job
from .guards import MutationGuard, is_torchs_function, is_torchs_own, no_torch_draws

# These treat each value alone, so they cannot tell a stacked tensor from a member's.
ELEMENTWISE = {
    *(optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.ASGD, optim.Rprop),
}
# These have a fused kernel, which a CUDA graph can hold.
_FUSED = {optim.SGD, optim.Adam, optim.AdamW}

# One for each trained tensor; None where the loss does not depend on it.
Gradients = Sequence[Tensor | None]
# Each group's hyperparameters after 0, 1, 2, ... steps of the scheduler.
Schedule = list[list[dict[str, Any]]]


def is_joint(members: Sequence[MemberState]) -> bool:
    """Tell whether the members take one update together. Refuse them if they can take none outside the loop."""
    for member in members:
        if reason := _why_only_in_the_loop(member):
            raise UnsupportedByEngine(reason)
    return why_not_joint(members) is None


def _why_only_in_the_loop(member: MemberState) -> str | None:
    if isinstance(member.optimizer, optim.LBFGS):
        return "only the loop runs LBFGS, which evaluates the loss several times a step"
    if isinstance(member.scheduler, ReduceLROnPlateau):
        return "only the loop runs ReduceLROnPlateau, which follows each member's own loss"
    if torch_compat.has_global_step_hooks():
        return "only the loop runs a hook that is registered for all optimizers"
    return None


def why_not_joint(members: Sequence[MemberState]) -> str | None:
    """Return None if all members have one of torch's elementwise optimizers, unmodified and with equal settings."""
    first = members[0]
    kind = type(first.optimizer)
    if reason := _why_only_in_the_loop(first):
        return reason
    if kind not in ELEMENTWISE or not is_torchs_own(kind):
        return f"the optimizer {kind.__name__} is not one of torch's own elementwise ones, such as SGD and Adam"
    held = _held_by_scheduler(first)
    layers = set(map(id, first.module.modules()))
    if any(id(value) in layers for value in held) or any(_in_memory_of(first, held)):
        return "the scheduler refers to the module or its weights, so its rates cannot be recorded in advance"
    seen: dict[int, Any] = {}
    for member in members:
        if reason := _modification(member):
            return reason
        if type(member.optimizer) is not kind or _settings_differ(first, member, seen):
            return "the members' optimizers or schedulers have different settings"
    return None


def _modification(member: MemberState) -> str | None:
    """Say how the member's optimizer differs from one that its settings would make, if it does."""
    optimizer = member.optimizer
    # A scheduler wraps step to count its calls. Any other method of the instance may do anything.
    for name, value in vars(optimizer).items():
        if callable(value) and not (name == "step" and is_torchs_function(value)):
            return f"the optimizer's method {name} has been replaced"
    if torch_compat.has_step_hooks(optimizer):
        return "the optimizer has a hook"
    parameters = list(member.parameters())
    if any(torch_compat.gradient_hooks(p) for p in member.module.parameters()):
        return "a parameter has a gradient hook"
    if len(set(map(id, parameters))) < len(parameters):
        return "the optimizer holds a parameter twice"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "the optimizer has differentiable=True"
    if not all(_is_initial(optimizer, state) for state in optimizer.state.values()):
        return "the optimizer has a state before its first step"
    return None


def _is_initial(optimizer: optim.Optimizer, state: dict[str, Any]) -> bool:
    """Tell whether a parameter's state is the initial one, which is empty for all but Adagrad."""
    if type(optimizer) is not optim.Adagrad:
        return not state
    return not state["step"] and bool((state["sum"] == optimizer.defaults["initial_accumulator_value"]).all())


def _held_by_scheduler(member: MemberState) -> list[Any]:
    """List what the scheduler can reach, other than through the optimizer, which ``record_schedule`` sees to."""
    found = walker.walk(
        [("", member.scheduler)], lambda value: [] if value is member.optimizer else walker.parts(value)
    )
    return [value for _, value, _ in found]


def _in_memory_of(member: MemberState, values: Sequence[Any]) -> list[bool]:
    """Tell for each value whether it is one of the member's parameters and buffers, or a view of one."""

    def memory(tensor: Tensor) -> int:
        return id(tensor) if tensor.is_sparse or not tensor.numel() else tensor.untyped_storage().data_ptr()

    own = set(map(memory, tensors_of(member.module).values()))
    return [isinstance(value, Tensor) and memory(value) in own for value in values]


def _settings_differ(first: MemberState, other: MemberState, seen: dict[int, Any]) -> bool:
    same: list[tuple[Any, Any]] = list(zip(first.module.parameters(), other.module.parameters(), strict=False))
    same.append((first.optimizer, other.optimizer))
    ours, theirs = ([member.optimizer.param_groups, member.scheduler] for member in (first, other))
    return first_difference(ours, theirs, same, seen) is not None


def check_no_views(member: MemberState) -> None:
    """Refuse a view of the weights in the optimizer or the scheduler, as it would go stale when they are stacked."""
    own = set(map(id, tensors_of(member.module).values()))
    found = walker.walk([("optimizer", member.optimizer), ("scheduler", member.scheduler)])
    others = [(path, value) for path, value, _ in found if id(value) not in own]
    for (path, _), is_view in zip(others, _in_memory_of(member, [value for _, value in others]), strict=True):
        if is_view:
            raise UnsupportedByEngine(f"{path!r} is a view of a parameter or buffer; keep the parameter itself")


def record_schedule(job: Job, member: MemberState) -> Schedule:
    """Step the scheduler of a member that passed ``why_not_joint`` to the end of training. That uses it up."""
    optimizer = member.optimizer
    scheduler = member.scheduler
    schedule = [_hyperparameters(optimizer)]
    if scheduler is None:
        return schedule
    code = [value for value in _held_by_scheduler(member) if callable(value)]
    all_torchs = all(is_torchs_own(part) if isinstance(part, type) else is_torchs_function(part) for part in code)
    guard = MutationGuard(job, [member], user_code=not all_torchs)
    optimizer.zero_grad()
    optimizer.step()  # changes nothing without gradients, and satisfies the scheduler's check of order
    groups = list(optimizer.param_groups)
    state = optimizer.state
    parameters = [group["params"] for group in groups]
    try:
        optimizer.state = _Withheld()  # type: ignore[assignment]
        for group in groups:
            group["params"] = _Withheld()
        with no_torch_draws(job.device, "the scheduler"):
            for _ in range(job.timeline.scheduler_steps(job.timeline.steps)):
                scheduler.step()
                schedule.append(_hyperparameters(optimizer))
        if len(optimizer.param_groups) != len(groups) or not all(type(g["params"]) is _Withheld for g in groups):
            raise UnsupportedByEngine("the scheduler changes which parameters are trained")
        if type(optimizer.state) is not _Withheld:
            raise UnsupportedByEngine("the scheduler resets the optimizer's state")
    finally:
        optimizer.state = state
        for group, own in zip(groups, parameters, strict=True):
            group["params"] = own
    guard.check()
    if reason := _modification(member):
        raise UnsupportedByEngine(f"once the scheduler has run, {reason}")
    return schedule


def _hyperparameters(optimizer: optim.Optimizer) -> list[dict[str, Any]]:
    return [_plain_settings(group) for group in optimizer.param_groups]


def _plain_settings(group: dict[str, Any]) -> dict[str, Any]:
    """Copy a group's hyperparameters, with numbers for tensors."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(plain, value))
        return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value

    return {key: plain(value) for key, value in group.items() if key not in ("params", "param_names")}


class _Withheld:
    """Stands for the weights and their state, which a schedule that is recorded in advance must not read."""

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedByEngine("the scheduler reads the weights or the optimizer's state")

    __getattr__ = __getitem__ = __setitem__ = __iter__ = __len__ = __contains__ = _refuse


class JointUpdate:
    """One optimizer over the stacked tensors, which follows the schedule that was recorded from one member.

    The user's functions only ever see a real member, so a rule by name or shape (no decay for vectors,
    a rate by fan-in) means what it does in the loop.

    Attributes:
        parameters: the tensors to train.
        capturable: whether a CUDA graph may hold ``apply``.
        holders: the optimizers and schedulers whose contents a resumed training needs.
    """

    def __init__(self, job: Job, tensors: dict[str, Tensor], members: Sequence[MemberState]) -> None:
        member = members[0]
        self._max_norm = job.config.clip_norm
        self._members = len(members)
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
        self.capturable = job.device.type == "cuda" and not job.trial and kind in _FUSED and follows

        accepted = inspect.signature(kind).parameters
        how: dict[str, Any] = {"fused": kind in _FUSED or None, "foreach": None, "capturable": self.capturable}
        how = {key: value for key, value in how.items() if key in accepted}
        groups = [{**values, **how, "params": own} for values, own in zip(self._schedule[0], grouped, strict=True)]
        defaults = {key: value for key, value in _plain_settings(member.optimizer.defaults).items() if key in accepted}
        self._optimizer = kind(groups, **defaults | how)
        self.holders: list[Any] = [self._optimizer]
        torch_compat.allow_eager_steps(self._optimizer)  # those before a capture are intended
        if self.capturable and self._scheduled:
            for group in self._optimizer.param_groups:
                group["lr"] = torch.tensor(group["lr"], dtype=torch.float32, device=job.device)

    def zero_grad(self) -> None:
        """Do nothing, as ``apply`` leaves no gradients behind."""

    def apply(self, gradients: Gradients) -> None:
        """Clip the gradients, and take the step."""
        if self._max_norm is not None:
            gradients = _clip(gradients, self._max_norm, self._members)
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = _laid_out(gradient, parameter)
        self._optimizer.step()
        for parameter in self.parameters:
            parameter.grad = None

    def schedule(self, count: int) -> None:
        """Take the scheduler's step number ``count``."""
        for group, values in zip(self._optimizer.param_groups, self._schedule[count], strict=True):
            for key in self._scheduled:
                if isinstance(group[key], Tensor):
                    group[key].fill_(values[key])
                else:
                    group[key] = values[key]

    def state(self) -> list[Tensor]:
        """Return what ``apply`` changes besides the parameters, if it is capturable."""
        return [v for state in self._optimizer.state.values() for v in state.values() if isinstance(v, Tensor)]


def _clip(gradients: Gradients, max_norm: float, members: int) -> Gradients:
    """Return what ``clip_grad_norm_`` gives each member. The gradients of a single one need no axis of members."""
    present = [gradient for gradient in gradients if gradient is not None]
    norms = torch.stack([torch.linalg.vector_norm(gradient.reshape(members, -1), dim=1) for gradient in present])
    scale = (max_norm / (torch.linalg.vector_norm(norms, dim=0) + 1e-6)).clamp(max=1.0)
    scale = scale.squeeze()
    return [None if g is None else g * scale.view(scale.shape + (1,) * (g.ndim - scale.ndim)) for g in gradients]


def _laid_out(gradient: Tensor | None, parameter: Tensor) -> Tensor | None:
    """Lay a gradient out as its parameter is, since the fused kernels walk memory in order."""
    if gradient is None or gradient.is_sparse or gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


class SeparateUpdate:
    """Each member's own optimizer and scheduler, called as the loop calls them, on its views of the stacked tensors."""

    capturable = False

    def __init__(self, job: Job, tensors: dict[str, Tensor], members: Sequence[MemberState]) -> None:
        self._job = job
        self._members = members
        self.holders = [holder for member in members for holder in (member.optimizer, member.scheduler)]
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
            raise UnsupportedByEngine(f"the {of} assigns a parameter's data, or hooks, freezes or thaws one")

    def zero_grad(self) -> None:
        self._each_member("zero_grad", of="optimizer")

    @torch.no_grad()
    def _accumulate(self, gradients: Gradients) -> None:
        """Add gradients as ``backward`` does: to those that are there, or in new memory that an optimizer may keep."""
        for views, gradient in zip(self._views, gradients, strict=True):
            if gradient is None:
                continue
            for view, own in zip(views, gradient if gradient.ndim > views[0].ndim else [gradient], strict=True):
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


Update = JointUpdate | SeparateUpdate
