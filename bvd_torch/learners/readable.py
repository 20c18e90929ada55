"""A learner's settings as JSON, for people. Results are shared, so nothing that a function or object holds is shown."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from numbers import Number
from typing import Any


def readable(setting: Any) -> Any:
    """
    >>> readable(partial(dict, lr=0.1, token="secret"))
    'dict(lr=0.1, token=...)'
    """
    if setting is None or isinstance(setting, bool | int | float | str):
        return setting
    if isinstance(setting, list | tuple):
        return [readable(item) for item in setting]
    text = _show(setting, with_strings=False)
    return text if len(text) <= 300 else type(setting).__name__


def _show(value: Any, *, with_strings: bool) -> str:
    if value is None or isinstance(value, Number):
        return str(value)
    if isinstance(value, str | bytes):
        return repr(value) if with_strings else "..."
    if type(value) in (list, tuple):
        return f"[{', '.join(_show(item, with_strings=with_strings) for item in value)}]"
    if isinstance(value, partial):
        return _show_partial(value)
    if inspect.isroutine(value) or isinstance(value, type):
        return str(value.__name__)
    if _package_of(value) == "bvd_torch" and is_dataclass(value):
        own = {field.name: getattr(value, field.name) for field in fields(value)}
        return _call(type(value).__name__, [], own, with_strings=False)
    if hasattr(type(value), "get_params"):  # scikit-learn's own strings are options, but another's may be a key
        return _call(type(value).__name__, [], _changed_parameters(value), with_strings=_package_of(value) == "sklearn")
    return type(value).__name__


def _show_partial(call: partial[Any]) -> str:
    """A number without a keyword is a setting only where the function is torch's or this package's."""
    known = _package_of(call.func) in ("torch", "bvd_torch")
    arguments = [_show(value, with_strings=False) if known or callable(value) else "..." for value in call.args]
    return _call(_show(call.func, with_strings=False), arguments, call.keywords, with_strings=False)


def _call(name: str, arguments: list[str], keywords: Mapping[str, Any], *, with_strings: bool) -> str:
    named = [f"{keyword}={_show(value, with_strings=with_strings)}" for keyword, value in keywords.items()]
    return f"{name}({', '.join(arguments + named)})"


def _changed_parameters(estimator: Any) -> dict[str, Any]:
    defaults = {name: given.default for name, given in inspect.signature(type(estimator)).parameters.items()}
    parameters = estimator.get_params(deep=False)
    return {name: value for name, value in parameters.items() if repr(value) != repr(defaults.get(name))}


def _package_of(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]
