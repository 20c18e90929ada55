"""What a module and its steps must be like for an engine to run them in another way than the loop does.

Each check raises ``UnsupportedByEngine``, whose message the user reads in ``Run.passed_over``. A stored run leaves
out what that message quotes and all after a colon, so the user's own names stand in quotes.
``distance`` is the measure by which a trial, and the check of a CUDA graph, compare two results.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import inf
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._utils import seeds, torch_compat
from ..._utils.calling import tensors_within
from ..._utils.refusal import UnsupportedByEngine
from ...identity import MutationWatch, first_difference
from ..factory import MemberState, evaluation_mode, tensors_of
from ..job import Job

_TORCH = ("torch.", "typing_extensions", "warnings", "_py_warnings")  # the last three wrap deprecated methods


def explain(error: BaseException) -> str:
    """Describe an engine's failure in one line."""
    text = str(error) if isinstance(error, UnsupportedByEngine) else f"{type(error).__name__}: {error}"
    return text.strip().partition("\n")[0]


@contextmanager
def refused_by_torch() -> Iterator[None]:
    """Turn torch's errors into a refusal, since ``vmap`` and ``autograd.grad`` refuse much that the loop takes.

    If the fault is the user's after all, the loop raises it again.
    """
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        in_torch = str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"
        if in_torch or isinstance(error, RuntimeError | IndexError):  # the errors of torch's C++ code
            cause = str(error).strip().partition(". ")[0]  # the rest asks for a report to torch
            raise UnsupportedByEngine(f"torch cannot run the module or the loss in this engine: {cause}") from error
        raise


def is_torchs_own(kind: type) -> bool:
    """Tell whether a class is torch's, and no method of it or of its bases has been replaced."""
    bases = kind.__mro__[:-1]
    methods = (value for base in bases for value in vars(base).values() if isinstance(value, FunctionType))
    return all(base.__module__.startswith("torch.") for base in bases) and all(map(is_torchs_function, methods))


@cache
def is_torchs_function(function: object) -> bool:
    """Tell whether a function and all that it wraps are torch's. Its name cannot tell, given ``functools.wraps``."""
    if not isinstance(function, FunctionType) or not str(function.__globals__.get("__name__")).startswith(_TORCH):
        return False
    return not hasattr(function, "__wrapped__") or is_torchs_function(function.__wrapped__)


def has_hooks(module: nn.Module) -> bool:
    """Tell whether any hook acts on a layer or a parameter of the module."""
    layers = any(torch_compat.has_forward_hooks(m) or torch_compat.has_backward_hooks(m) for m in module.modules())
    return layers or any(map(torch_compat.gradient_hooks, module.parameters()))


def check_plain(module: nn.Module, tensors: dict[str, Tensor] | None = None) -> None:
    """Refuse a module that is not plain Python, or whose gradients are not what ``autograd.grad`` returns."""
    for name, layer in module.named_modules():
        what = f"the layer {name!r}" if name else "the module"
        if isinstance(layer, torch.jit.ScriptModule) or torch_compat.uncompiled(layer) is not layer:
            raise UnsupportedByEngine(f"{what} is compiled, by TorchScript or torch.compile; pass it uncompiled")
        if torch_compat.has_backward_hooks(layer):
            raise UnsupportedByEngine(f"{what} has a backward hook, which only the loop runs")
    for name, tensor in (tensors or tensors_of(module)).items():
        if torch_compat.gradient_hooks(tensor):
            raise UnsupportedByEngine(f"the parameter {name!r} has a gradient hook, which only the loop runs")
        if tensor.is_complex() or tensor.layout != torch.strided or type(tensor) not in (nn.Parameter, torch.Tensor):
            raise UnsupportedByEngine(f"the tensor {name!r} is complex, sparse or of a subclass")


def check_modes(module: nn.Module) -> None:
    """Refuse a module whose ``train`` or ``eval`` touches its tensors, as only the loop switches every member.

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
    """Refuses any use of the tensors whose ids are in ``names``."""

    _HARMLESS = (Tensor.requires_grad_, Tensor.requires_grad.__get__, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self._names = names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in () if func in self._HARMLESS else tensors_within((args, kwargs)):
            if id(tensor) in self._names:
                raise UnsupportedByEngine(f"the module's train() or eval() uses or changes {self._names[id(tensor)]!r}")
        return func(*args, **(kwargs or {}))


def check_alike(modules: Sequence[nn.Module]) -> None:
    """Refuse modules that differ in more than their tensors' values, as the first one's code must stand for all."""
    first = tensors_of(modules[0])
    seen: dict[int, Any] = {}
    for module in modules:
        own = tensors_of(module)
        check_plain(module, own)
        memory = [tensor.untyped_storage().data_ptr() for tensor in own.values() if tensor.numel()]
        if len(set(memory)) < len(memory):
            raise UnsupportedByEngine(
                "some parameters or buffers are views of the same memory; to tie weights, use one Parameter twice"
            )
        if _outline(own) != _outline(first):
            raise UnsupportedByEngine("members differ in the names, shapes or types of their parameters and buffers")
        path = first_difference(modules[0], module, same=[(first[name], own[name]) for name in own], seen=seen)
        if path is not None:
            raise UnsupportedByEngine(
                f"members differ in {path!r}, which is not a parameter or buffer; keep random values in buffers, and "
                "lists of layers in an nn.ModuleList"
            )


def _outline(tensors: dict[str, Tensor]) -> list[object]:
    return [(name, tensor.shape, tensor.dtype, tensor.requires_grad) for name, tensor in tensors.items()]


class MutationGuard:
    """Notices what steps change besides parameters, buffers and the optimizer's state.

    Stacking would change that once for all members, and a graph would freeze it. It watches the members' modules in
    training mode, what the user's functions have captured, and ``copies``, the block's own loss and augmentations.
    Without ``user_code`` in a step, a draw from the host's generators is another thread's.
    """

    def __init__(
        self,
        job: Job,
        members: Sequence[MemberState],
        copies: Sequence[tuple[str, Any]] = (),
        *,
        user_code: bool = True,
    ) -> None:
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

    def check(self) -> None:
        self._check_draws()
        for module, tensors in zip(self._modules, self._tensors, strict=True):
            check_plain(module)
            for name, tensor in tensors_of(module).items():
                check_not_reassigned(name, tensor, tensors.get(name))
        if self._trainable() != self._flags:
            raise UnsupportedByEngine("a training step freezes or thaws a parameter")
        check_unchanged(self._watch)

    def _check_draws(self) -> None:
        if self._draws is not None and seeds.host_generators_state() != self._draws:
            raise UnsupportedByEngine(
                "a training step draws from Python's or NumPy's random generator, or from one that the script made; "
                "draw from torch's global one"
            )

    @contextmanager
    def allowing_draws(self) -> Iterator[None]:
        """Let the user's augmentation draw freely, as it runs under each member's own seed."""
        self._check_draws()
        yield
        if self._draws is not None:
            self._draws = seeds.host_generators_state()


def check_unchanged(watch: MutationWatch) -> None:
    if (path := watch.first_change()) is not None:
        raise UnsupportedByEngine(
            f"a training step changes {path!r}, which is not a parameter or buffer, so only the loop can follow it"
        )


def check_not_reassigned(name: str, found: Tensor | None, expected: Tensor | None) -> None:
    if found is not expected:
        raise UnsupportedByEngine(f"forward assigns a new tensor to {name!r}; update it in place, as with copy_")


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


def distance(found: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference, or infinity if the two are not finite in the same places.

    Values that are finite in neither are left out, as a mask may hold -inf and a member may diverge.
    """
    if not expected.is_floating_point():
        return 0.0 if torch.equal(found, expected) else inf
    return norm(found - expected) if torch.equal(found.isfinite(), expected.isfinite()) else inf


def norm(values: Tensor) -> float:
    """Return the Euclidean norm of the finite values."""
    return float(torch.linalg.vector_norm(values.nan_to_num(0.0, 0.0, 0.0), dtype=torch.float64))
