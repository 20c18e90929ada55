"""A learner's settings as JSON, for people. Results are shared, so the user's own text is never shown."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from numbers import Number
from typing import Any

from torch import nn

from .._utils import torch_compat
from .job import Job

_KNOWN = ("torch", "torchvision", "bvd_torch")


def readable(setting: Any) -> Any:
    """Describe a setting in a few words, or return it if it is a plain value.

    >>> readable(partial(dict, lr=0.1, token="secret"))
    'dict(lr=0.1, token=...)'
    """
    if setting is None or isinstance(setting, bool | int | float | str):
        return setting
    if isinstance(setting, list | tuple):
        return [readable(item) for item in setting]
    text = _show(setting)
    return text if len(text) <= 300 else type(setting).__name__


def describe_member(job: Job) -> dict[str, str]:
    """Describe the module, optimizer and scheduler that the user's functions build, which may all be lambdas."""
    config = job.config
    member = job.make_member(0)
    module = member.module
    optimizer = member.optimizer
    layers = [type(layer).__name__ for layer in module.children()] if type(module) is nn.Sequential else []
    name = f"Sequential({', '.join(layers)})" if 0 < len(layers) <= 8 else type(module).__name__
    if isinstance(config.model, partial):
        name = f"{readable(config.model)}: {type(module).__name__}"
    rate = {key: value for key, value in optimizer.defaults.items() if key == "lr"}
    numbers = rate | _changed(optimizer, optimizer.defaults)
    groups = len(optimizer.param_groups)
    described = {
        "model": f"{name} with {sum(p.numel() for p in module.parameters()):,} parameters",
        "optimizer": _call(type(optimizer).__name__, numbers) + f", with {groups} groups of parameters" * (groups > 1),
    }
    if member.scheduler is not None:
        described["scheduler"] = _show_scheduler(member.scheduler, optimizer.param_groups[0])
        described["scheduler_step"] = str(config.scheduler_step)
    return described


def _show_scheduler(scheduler: Any, group: Mapping[str, Any]) -> str:
    """Describe a scheduler, which may keep its settings in the optimizer's ``group``."""
    inner = [_show_scheduler(part, group) for part in torch_compat.inner_schedulers(scheduler)]
    own = _changed(scheduler, {**group, **vars(scheduler)}) if _package_of(scheduler) == "torch" else {}
    own.pop("last_epoch", None)
    if "milestones" in own:
        own["milestones"] = sorted(own["milestones"])
    return _call(type(scheduler).__name__, own, inner)


def _show(value: Any, options: str = "") -> str:
    """Describe a value. Text is shown only if it is quoted in ``options``, the docstring of its holder's class."""
    if value is None or isinstance(value, Number):
        return str(value)
    if isinstance(value, str | bytes):
        return repr(value) if f"'{value!s}'" in options or f'"{value!s}"' in options else "..."
    if type(value) in (list, tuple):
        return f"[{', '.join(_show(item, options) for item in value)}]"
    if isinstance(value, partial):
        # A number without a keyword is a setting only where the function is torch's or this package's.
        known = _package_of(value.func) in _KNOWN
        arguments = [_show(argument) if known or callable(argument) else "..." for argument in value.args]
        return _call(_show(value.func), value.keywords, arguments)
    if inspect.isroutine(value) or isinstance(value, type):
        return str(value.__name__)
    if hasattr(value, "fit") and hasattr(value, "get_params"):
        return _call(type(value).__name__, _changed(value, value.get_params(deep=False)), options=value.__doc__ or "")
    if _package_of(value) in _KNOWN:
        own = vars(value) if is_dataclass(value) else _changed(value, getattr(value, "__dict__", {}))
        return _call(type(value).__name__, own, options=value.__doc__ or "")
    return type(value).__name__


def _call(name: str, keywords: Mapping[str, Any], arguments: Sequence[str] = (), options: str = "") -> str:
    return f"{name}({', '.join([*arguments, *(f'{key}={_show(value, options)}' for key, value in keywords.items())])})"


def _changed(owner: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the values that the owner's class takes as arguments, and that are not its defaults."""
    parameters = inspect.signature(type(owner).__init__).parameters
    return {
        name: values[name]
        for name, parameter in parameters.items()
        if name in values and name != "optimizer" and repr(values[name]) != repr(parameter.default)
    }


def _package_of(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]
