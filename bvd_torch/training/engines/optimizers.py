"""The optimizer's step for a block: one update of the stacked tensors where that is exact, else one a member."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ...fingerprint import Describer, Tree
from ..factory import MemberState, tensors_of
from ..job import Job
from . import cuda_graphs
from .protocol import Gradients, UnsupportedByEngine, Update

_FUSED = {optim.SGD, optim.Adam, optim.AdamW}
# These treat each value alone, so they cannot tell a stacked tensor from a member's.
ELEMENTWISE = _FUSED | {
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.ASGD, optim.Rprop),
}


def make_update(job: Job, tensors: dict[str, Tensor], members: Sequence[MemberState], *, stacked: bool) -> Update:
    """``tensors`` are the members' by name: stacked, or the one member's own."""
    first = members[0]
    if isinstance(first.optimizer, optim.LBFGS):
        raise UnsupportedByEngine("LBFGS evaluates the loss several times a step")
    if isinstance(first.scheduler, ReduceLROnPlateau):
        raise UnsupportedByEngine("ReduceLROnPlateau follows each member's own loss")
    settings = _settings(first)
    if all(_is_elementwise(member.optimizer) and _settings(member) == settings for member in members):
        return JointUpdate(tensors, first, graphed=cuda_graphs.available(job.device))
    return SeparateUpdate(tensors, members, stacked=stacked)


def _is_elementwise(optimizer: optim.Optimizer) -> bool:
    # A scheduler wraps step to count its calls; any other wrapper may look at whole tensors.
    step = vars(optimizer).get("step")
    wrapped = step is not None and inspect.unwrap(step) is not inspect.unwrap(type(optimizer).step)
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    started = any(float(state.get("step", 1)) for state in optimizer.state.values())
    return type(optimizer) in ELEMENTWISE and not (wrapped or hooked or started)


def _settings(member: MemberState) -> Tree:
    known = {id(p): name for name, p in member.module.named_parameters()} | {id(member.optimizer): "optimizer"}
    return Describer(known)((type(member.optimizer), member.optimizer.param_groups, member.scheduler))


def _trained_names(member: MemberState) -> list[list[str]]:
    """For each of the optimizer's groups, the names of its trainable parameters."""
    names = {id(p): name for name, p in member.module.named_parameters()}
    return [[names[id(p)] for p in group["params"] if p.requires_grad] for group in member.optimizer.param_groups]


class JointUpdate:
    """One optimizer over the stacked tensors.

    The user's functions only ever see a real member, so a rule by name or shape (no decay for vectors,
    a rate by fan-in) means what it does in the loop. That member's scheduler guides the joint optimizer.
    """

    def __init__(self, tensors: dict[str, Tensor], guide: MemberState, *, graphed: bool) -> None:
        self._guide, kind = guide, type(guide.optimizer)
        grouped = [[tensors[name] for name in names] for names in _trained_names(guide)]
        self.parameters = [p for group in grouped for p in group]
        # The fused kernels read a rate on the device as float32, which would cost a float64 model digits.
        exact_rate = guide.scheduler is None or all(p.dtype != torch.float64 for p in self.parameters)
        self._mode = {"capturable": graphed and kind in _FUSED and exact_rate}

        accepted = inspect.signature(kind).parameters
        how = {"fused": kind in _FUSED, "foreach": None, "capturable": self.capturable, "differentiable": False}
        how = {key: value for key, value in how.items() if key in accepted}
        how |= {"fused": None} if kind is optim.Adagrad else {}
        self._current = [_hyperparameters(group) for group in guide.optimizer.param_groups]
        groups = [{**values, **how, "params": params} for values, params in zip(self._current, grouped, strict=True)]
        defaults = {key: value for key, value in _hyperparameters(guide.optimizer.defaults).items() if key in accepted}
        defaults |= how
        self._optimizer = kind(groups, **defaults)
        # Eager steps before a capture are intended, so torch's warning of them is not due.
        self._optimizer._warned_capturable_if_run_uncaptured = True
        if guide.scheduler is not None:
            guide.optimizer.step()  # changes nothing without gradients, and satisfies the scheduler's check of order
            guide.optimizer.state = None  # type: ignore[assignment]
            for own, joint in zip(guide.optimizer.param_groups, self._optimizer.param_groups, strict=True):
                del own["params"]  # a scheduler that reads weights or their state must fail, not read stale ones
                if self.capturable:  # a graph would keep a Python float for ever
                    joint["lr"] = torch.tensor(joint["lr"], dtype=torch.float32, device=self.parameters[0].device)

    @property
    def capturable(self) -> bool:
        return self._mode["capturable"]

    def apply(self, gradients: Gradients) -> None:
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = _laid_out(gradient, parameter)
        self._optimizer.step()
        for parameter in self.parameters:
            parameter.grad = None

    def schedule(self) -> None:
        assert self._guide.scheduler is not None
        try:
            self._guide.scheduler.step()
        except (KeyError, TypeError, AttributeError) as error:
            raise UnsupportedByEngine(f"the scheduler needs more than the optimizer's settings ({error!r})") from error
        groups = zip(self._guide.optimizer.param_groups, self._optimizer.param_groups, self._current, strict=True)
        for own, joint, current in groups:
            for key, value in _hyperparameters(own).items():
                if value == current.get(key):
                    continue
                current[key] = value
                if key == "lr" and isinstance(joint[key], Tensor):
                    joint[key].fill_(value)
                else:
                    joint[key], self._mode["capturable"] = value, False

    def state(self) -> list[Tensor]:
        return [v for state in self._optimizer.state.values() for v in state.values() if isinstance(v, Tensor)]

    def holders(self) -> list[Any]:
        return [self._optimizer, self._guide.optimizer, self._guide.scheduler, self._mode, *self._current]


def _laid_out(gradient: Tensor | None, parameter: Tensor) -> Tensor | None:
    """The fused kernels walk memory in order, so a gradient must lie as its parameter does."""
    if gradient is None or gradient.is_sparse or gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


def _hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value.item() if isinstance(value, Tensor) else value
        for key, value in group.items()
        if key not in ("params", "param_names")
    }


class SeparateUpdate:
    """Each member's own optimizer and scheduler, on its views of the stacked tensors."""

    capturable = False

    def __init__(self, tensors: dict[str, Tensor], members: Sequence[MemberState], *, stacked: bool) -> None:
        self._members, self._stacked = members, stacked
        groups = _trained_names(members[0])
        if any(_trained_names(member) != groups for member in members):
            raise UnsupportedByEngine("the members' optimizers hold different parameters")
        names = [name for group in groups for name in group]
        self.parameters = [tensors[name] for name in names]
        own = [tensors_of(member.module) for member in members]
        self._views = [[views[name] for views in own] for name in names]
        self._watched = list(members[-1].module.parameters())
        self._expected = self._layout()

    def _layout(self) -> list[tuple[int, bool]]:
        return [(p.data_ptr(), p.requires_grad) for p in self._watched]

    def apply(self, gradients: Gradients) -> None:
        for views, gradient in zip(self._views, gradients, strict=True):
            for position, view in enumerate(views):
                view.grad = _laid_out(gradient[position] if self._stacked and gradient is not None else gradient, view)
        for member in self._members:
            member.optimizer.step()
        if self._layout() != self._expected:
            raise UnsupportedByEngine("the optimizer or scheduler replaces, freezes or thaws a parameter")

    def schedule(self) -> None:
        for member in self._members:
            assert member.scheduler is not None
            member.scheduler.step()

    def state(self) -> list[Tensor]:
        return []

    def holders(self) -> list[Any]:
        return [holder for member in self._members for holder in (member.optimizer, member.scheduler)]


def clip_gradients(gradients: Gradients, max_norm: float | None, *, stacked: bool) -> Gradients:
    """What ``clip_grad_norm_`` gives each member, without writing to the gradients."""
    if max_norm is None:
        return gradients
    present = [gradient for gradient in gradients if gradient is not None]
    members = len(present[0]) if stacked else 1
    norms = torch.stack([torch.linalg.vector_norm(gradient.reshape(members, -1), dim=1) for gradient in present])
    scale = (max_norm / (torch.linalg.vector_norm(norms, dim=0) + 1e-6)).clamp(max=1.0)
    return [None if g is None else g * scale.view(*g.shape[:stacked], *[1] * (g.ndim - stacked)) for g in gradients]
