"""What a module must be like for an engine to run it in another way than the loop does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._utils import seeds, torch_compat
from ..._utils.refusal import UnsupportedByEngine
from ...identity import MutationWatch, first_difference
from ..factory import MemberState, evaluation_mode, tensors_of
from ..job import Job

_TORCH = ("torch.", "typing_extensions", "warnings", "_py_warnings")  # the last three wrap deprecated methods


def is_torchs_own(kind: type) -> bool:
    """Whether a class is torch's, and no method of it or of its bases has been replaced."""
    bases = kind.__mro__[:-1]
    methods = (value for base in bases for value in vars(base).values() if isinstance(value, FunctionType))
    return all(base.__module__.startswith("torch.") for base in bases) and all(map(is_torchs_function, methods))


@cache
def is_torchs_function(function: object) -> bool:
    """Through every wrapper, as ``functools.wraps`` gives the user's function the name of torch's."""
    if not isinstance(function, FunctionType) or not str(function.__globals__.get("__name__")).startswith(_TORCH):
        return False
    return not hasattr(function, "__wrapped__") or is_torchs_function(function.__wrapped__)


def has_hooks(module: nn.Module) -> bool:
    """On any layer or parameter, forward or backward, or for all modules."""
    layers = any(torch_compat.has_forward_hooks(m) or torch_compat.has_backward_hooks(m) for m in module.modules())
    return layers or any(map(torch_compat.gradient_hooks, module.parameters()))


def check_plain(module: nn.Module, tensors: dict[str, Tensor] | None = None) -> None:
    """Its gradients must be what ``autograd.grad`` returns, and its code plain Python."""
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule) or torch_compat.uncompiled(layer) is not layer:
            raise UnsupportedByEngine(f"{name or 'the module'!r} is compiled, by TorchScript or torch.compile")
        if torch_compat.has_backward_hooks(layer):
            raise UnsupportedByEngine(f"{name or 'the module'!r} has a backward hook")
    for name, tensor in (tensors or tensors_of(module)).items():
        if torch_compat.gradient_hooks(tensor):
            raise UnsupportedByEngine(f"{name!r} has a gradient hook")
        if tensor.is_complex() or tensor.layout != torch.strided or type(tensor) not in (nn.Parameter, torch.Tensor):
            raise UnsupportedByEngine(f"{name!r} is not a plain, dense, real tensor")


def check_modes(module: nn.Module) -> None:
    """Switching between training and evaluation must leave the tensors alone, as only the loop switches every member.

    A ``train`` method that merges or clamps weights may do nothing to new ones, so the calls are watched.
    """
    own = tensors_of(module)
    trainable = [tensor.requires_grad for tensor in own.values()]
    with _Untouched({id(tensor): name for name, tensor in own.items()}), evaluation_mode(module):
        pass
    for (name, tensor), before, required in zip(tensors_of(module).items(), own.values(), trainable, strict=False):
        if tensor is not before or tensor.requires_grad != required:
            raise UnsupportedByEngine(f"the module's train() or eval() replaces, freezes or thaws {name!r}")


class _Untouched(TorchFunctionMode):
    _HARMLESS = (Tensor.requires_grad_, Tensor.requires_grad.__get__, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self._names = names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        flat = [part for argument in args for part in (argument if isinstance(argument, list) else [argument])]
        if func not in self._HARMLESS and (used := [self._names[id(a)] for a in flat if id(a) in self._names]):
            raise UnsupportedByEngine(f"the module's train() or eval() uses or changes {used[0]!r}")
        return func(*args, **(kwargs or {}))


def check_alike(modules: Sequence[nn.Module]) -> None:
    """One module's code must be able to stand for all: they may differ only in the values of their tensors."""
    first = tensors_of(modules[0])
    seen: dict[int, Any] = {}
    for module in modules:
        own = tensors_of(module)
        check_plain(module, own)
        memory = [tensor.untyped_storage().data_ptr() for tensor in own.values() if tensor.numel()]
        if len(set(memory)) < len(memory):
            raise UnsupportedByEngine("some parameters or buffers are views of the same memory")
        if _outline(own) != _outline(first):
            raise UnsupportedByEngine("members differ in the names, shapes or types of their parameters and buffers")
        path = first_difference(modules[0], module, same=[(first[name], own[name]) for name in own], seen=seen)
        if path is not None:
            raise UnsupportedByEngine(f"members differ in {path!r}, which is not the value of a parameter or buffer")


def _outline(tensors: dict[str, torch.Tensor]) -> list[object]:
    return [(name, tensor.shape, tensor.dtype, tensor.requires_grad) for name, tensor in tensors.items()]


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
