"""Telling "this engine cannot take this job" from an error of the user's, or of ours."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._utils import torch_compat
from .._utils.refusal import UnsupportedByEngine


def explain(error: BaseException) -> str:
    """In one line, for ``Run.passed_over``."""
    text = str(error) if isinstance(error, UnsupportedByEngine) else f"{type(error).__name__}: {error}"
    return text.strip().partition("\n")[0]


@contextmanager
def refused_by_torch() -> Iterator[None]:
    """Around the user's code under ``vmap`` or ``autograd.grad``, where torch refuses much that the loop takes.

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
            raise UnsupportedByEngine(explain(error)) from error
        raise


_HOOKS = {Tensor.register_hook, Tensor.register_post_accumulate_grad_hook, Tensor.retain_grad}
_QUESTIONS = {getattr(Tensor, name).__get__ for name in ("requires_grad", "is_leaf")}
_GRAPH = {getattr(Tensor, name).__get__ for name in ("grad_fn", "grad")}


class TensorHookGuard(TorchFunctionMode):
    """Under ``vmap`` no tensor seems to require a gradient, so ``if h.requires_grad: h.register_hook(...)`` is
    skipped. This gives the true answer, and refuses the hook.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _QUESTIONS:
            return func(torch_compat.outside_vmap(args[0]))
        if func in _HOOKS or (func in _GRAPH and torch_compat.outside_vmap(args[0]).requires_grad):
            raise UnsupportedByEngine("a step puts a gradient hook on a tensor, or reads its grad or grad_fn")
        return func(*args, **(kwargs or {}))
