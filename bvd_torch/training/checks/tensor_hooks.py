"""Hooks on activations, which ``vmap`` would drop without a word."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._utils import torch_compat
from ..errors import UnsupportedByEngine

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
