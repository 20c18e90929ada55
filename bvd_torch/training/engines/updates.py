"""When one optimizer and one schedule can stand for those of all members.

The rule lists what is known to be exact, and is applied once all of the user's functions have run.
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
from . import cuda_graphs
from .guards import MutationGuard, is_torchs_function, is_torchs_own, no_torch_draws
from .protocol import Gradients, Update

# These treat each value alone, so they cannot tell a stacked tensor from a member's.
ELEMENTWISE = {
    *(optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.ASGD, optim.Rprop),
}

# Each group's hyperparameters after 0, 1, 2, ... steps of the scheduler.
Schedule = list[list[dict[str, Any]]]


def why_only_in_the_loop(member: MemberState) -> str | None:
    if isinstance(member.optimizer, optim.LBFGS):
        return "LBFGS evaluates the loss several times a step"
    if isinstance(member.scheduler, ReduceLROnPlateau):
        return "ReduceLROnPlateau follows each member's own loss"
    if torch_compat.has_global_step_hooks():
        return "a hook is registered for all optimizers"
    return None


def why_not_joint(members: Sequence[MemberState]) -> str | None:
    """None if every member has one of torch's elementwise optimizers, unmodified and with the same settings."""
    first = members[0]
    kind = type(first.optimizer)
    if reason := why_only_in_the_loop(first):
        return reason
    if kind not in ELEMENTWISE or not is_torchs_own(kind):
        return f"the optimizer, {kind.__name__}, is not one of torch's own elementwise ones"
    if _scheduler_reads_weights(first):
        return "the scheduler holds the module or its weights"
    seen: dict[int, Any] = {}
    for member in members:
        if reason := _modification(member):
            return reason
        if type(member.optimizer) is not kind or _settings_differ(first, member, seen):
            return "the members' optimizers or schedulers have different settings"
    return None


def _modification(member: MemberState) -> str | None:
    optimizer = member.optimizer
    # A scheduler wraps step to count its calls. Any other method of the instance may do anything.
    for name, value in vars(optimizer).items():
        if callable(value) and not (name == "step" and is_torchs_function(value)):
            return f"the optimizer's {name} has been replaced"
    if torch_compat.has_step_hooks(optimizer):
        return "the optimizer has a hook"
    parameters = list(member.parameters())
    if any(torch_compat.gradient_hooks(p) for p in member.module.parameters()):
        return "a parameter has a gradient hook"
    if len(set(map(id, parameters))) < len(parameters):
        return "the optimizer holds a parameter twice"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "the optimizer is differentiable"
    if not all(_is_initial(optimizer, state) for state in optimizer.state.values()):
        return "the optimizer starts with a state"
    return None


def _is_initial(optimizer: optim.Optimizer, state: dict[str, Any]) -> bool:
    """Adagrad alone makes its state before its first step."""
    if type(optimizer) is not optim.Adagrad:
        return not state
    return not state["step"] and bool((state["sum"] == optimizer.defaults["initial_accumulator_value"]).all())


def _scheduler_reads_weights(member: MemberState) -> bool:
    """Other than through the optimizer, which ``record_schedule`` sees to."""
    own = {id(part) for part in (*member.module.modules(), *tensors_of(member.module).values())}
    memory = {_memory(tensor) for tensor in tensors_of(member.module).values()}
    return any(
        id(value) in own or (isinstance(value, Tensor) and _memory(value) in memory)
        for value in _held_by_scheduler(member)
    )


def _held_by_scheduler(member: MemberState) -> list[Any]:
    def parts(value: Any) -> walker.Parts:
        return [] if value is member.optimizer else walker.parts(value)

    return [value for _, value, _ in walker.walk([("", member.scheduler)], parts)]


def _memory(tensor: Tensor) -> int:
    return id(tensor) if tensor.is_sparse or not tensor.numel() else tensor.untyped_storage().data_ptr()


def _settings_differ(first: MemberState, other: MemberState, seen: dict[int, Any]) -> bool:
    same: list[tuple[Any, Any]] = list(zip(first.module.parameters(), other.module.parameters(), strict=False))
    same.append((first.optimizer, other.optimizer))
    ours, theirs = ([member.optimizer.param_groups, member.scheduler] for member in (first, other))
    return first_difference(ours, theirs, same, seen) is not None


def check_no_views(member: MemberState) -> None:
    """Stacking moves the weights, so a view that the optimizer or scheduler took of them would go stale."""
    tensors = tensors_of(member.module).values()
    own = set(map(id, tensors))
    memory = set(map(_memory, tensors))
    for path, value, _ in walker.walk([("optimizer", member.optimizer), ("scheduler", member.scheduler)]):
        if isinstance(value, Tensor) and id(value) not in own and _memory(value) in memory:
            raise UnsupportedByEngine(f"{path!r} is a view of a parameter or buffer")


def record_schedule(job: Job, member: MemberState) -> Schedule:
    """Step the scheduler of a member that passed ``why_not_joint`` to the end of training. That uses it up."""
    optimizer = member.optimizer
    scheduler = member.scheduler
    schedule = [_hyperparameters(optimizer)]
    if scheduler is None:
        return schedule
    guard = MutationGuard(job, [member], user_code=_has_user_code(member))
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


def _has_user_code(member: MemberState) -> bool:
    classes_and_functions = (value for value in _held_by_scheduler(member) if callable(value))
    return not all(is_torchs_own(v) if isinstance(v, type) else is_torchs_function(v) for v in classes_and_functions)


def _hyperparameters(optimizer: optim.Optimizer) -> list[dict[str, Any]]:
    return [plain_settings(group) for group in optimizer.param_groups]


def plain_settings(group: dict[str, Any]) -> dict[str, Any]:
    """A copy of a group's hyperparameters, with numbers for tensors."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(plain, value))
        return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value

    return {key: plain(value) for key, value in group.items() if key not in ("params", "param_names")}


class _Withheld:
    """Stands for the weights and their state, which a schedule that is recorded in advance must not read."""

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedByEngine("the scheduler needs more than the optimizer's settings")

    __getattr__ = __getitem__ = __setitem__ = __iter__ = __len__ = __contains__ = _refuse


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
