"""Every private name of torch that the package uses. Each function has a test, which a new torch may break."""

from __future__ import annotations

import sys
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_REGISTRIES = ("_parameters", "_buffers", "_modules")


def tensor_slots(module: nn.Module) -> tuple[MutableMapping[str, Any], MutableMapping[str, Any]]:
    """Return the mappings that hold a module's parameters and buffers. Writing to them skips ``__setattr__``."""
    return module._parameters, module._buffers


def child_slots(module: nn.Module) -> MutableMapping[str, Any]:
    """Return the mapping that holds a module's layers. Unlike ``named_children``, it lists a repeated one twice."""
    return module._modules


def is_registry(attribute: object) -> bool:
    """Tell whether an attribute of a module or optimizer names torch's list of tensors, layers or hooks."""
    return attribute in _REGISTRIES or (
        isinstance(attribute, str) and attribute.startswith("_") and "hook" in attribute
    )


def module_attributes(module: nn.Module) -> dict[str, Any]:
    """Return what a module holds itself: plain attributes, hooks in order, parameters, buffers and layers."""
    if (original := uncompiled(module)) is not module:
        return {"_orig_mod": original}
    found: dict[str, Any] = {}
    if isinstance(module, torch.jit.ScriptModule):
        names = module._concrete_type.get_attributes()  # type: ignore[union-attr, operator]
        found = {name: getattr(module, name) for name in names}
    else:
        for name, value in vars(module).items():
            if name in (*_REGISTRIES, "_non_persistent_buffers_set", "_compiled_call_impl"):
                continue
            if not is_registry(name) or not isinstance(value, dict):
                found[name] = value
            elif value:  # hooks are keyed by a counter of the whole process, which says nothing of the module
                found |= {f"{name}.{position}": hook for position, hook in enumerate(value.values())}
    for registry in _REGISTRIES:
        found.update(getattr(module, registry).items())
    return found


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that ``torch.compile`` wrapped, or the module itself."""
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")  # slow to import, and loaded if anything is compiled
    wrapper = getattr(eval_frame, "OptimizedModule", ())
    return module._orig_mod if isinstance(module, wrapper) else module  # type: ignore[return-value]


def has_forward_hooks(module: nn.Module) -> bool:
    """Tell whether a forward hook is registered on this module, or for all modules."""
    shared = nn.modules.module
    own = module._forward_hooks or module._forward_pre_hooks
    return bool(own or shared._global_forward_hooks or shared._global_forward_pre_hooks)


def has_backward_hooks(module: nn.Module) -> bool:
    """Tell whether a backward hook is registered on this module, or for all modules."""
    shared = nn.modules.module
    own = module._backward_hooks or module._backward_pre_hooks
    return bool(own or shared._global_backward_hooks or shared._global_backward_pre_hooks)


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return [*(tensor._backward_hooks or {}).values(), *(tensor._post_accumulate_grad_hooks or {}).values()]


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def has_global_step_hooks() -> bool:
    shared = sys.modules[Optimizer.__module__]
    return bool(shared._global_optimizer_pre_hooks or shared._global_optimizer_post_hooks)


def allow_eager_steps(optimizer: Optimizer) -> None:
    """Keep a capturable optimizer from warning that it is stepped outside a CUDA graph."""
    optimizer._warned_capturable_if_run_uncaptured = True


def inner_schedulers(scheduler: object) -> list[Any]:
    """List the schedulers within a ``SequentialLR`` or ``ChainedScheduler``."""
    return list(getattr(scheduler, "_schedulers", ()))


def is_convolution(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.conv._ConvNd)


def write_count(tensor: Tensor) -> int:
    """Return a number that grows with each write in place, unless that goes through ``.data``."""
    return 0 if tensor.is_inference() else tensor._version


def outside_vmap(tensor: Tensor) -> Tensor:
    """Return the tensor of all members that one member's tensor stands for under ``vmap``."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor
