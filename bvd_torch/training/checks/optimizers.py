"""When one optimizer and one schedule can stand for those of all members.

The rule lists what is known to be exact, and is applied once all of the user's functions have run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor, optim
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..._utils import torch_compat
from ...identity import first_difference, walker
from ..errors import UnsupportedByEngine
from ..factory import MemberState, tensors_of
from ..job import Job
from .modules import is_torchs_function, is_torchs_own
from .mutation_guard import MutationGuard, no_torch_draws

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
