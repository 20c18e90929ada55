"""Describing the settings that the user named, which alone are stored readably."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from .state import state_of
from .trees import Tree
from .values import describe


def describe_settings(settings: Mapping[str, Any], without_values: Mapping[int, Tensor]) -> dict[str, Tree]:
    """None stands for a setting that is not set. See ``describe`` for ``without_values``."""
    return {str(name): _setting(value, without_values) for name, value in settings.items() if value is not None}


def _setting(value: Any, without_values: Mapping[int, Tensor]) -> Tree:
    if (text := _plain_text(value)) is not None:
        return text
    if type(value) is dict:
        return describe_settings(value, without_values)
    tree = describe(value, without_values=without_values)
    if isinstance(tree, str):
        return tree
    # A string may be a token or a path even where it has a keyword.
    named_numbers = {name: given for name, given in _keywords(value).items() if type(given) in (bool, int, float)}
    return tree | {name: repr(number) for name, number in named_numbers.items()}


def _plain_text(value: Any) -> str | None:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    if type(value) in (list, tuple) and None not in (items := [_plain_text(item) for item in value]):
        return f"[{', '.join(map(str, items))}]"
    return None


def _keywords(value: Any) -> Mapping[str, Any]:
    """Of a ``partial``, a scikit-learn estimator, or one of this package's objects such as ``CropFlip``."""
    if isinstance(value, partial):
        return value.keywords
    if hasattr(type(value), "get_params"):
        return dict(value.get_params(deep=False))
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("bvd_torch."):
        return state_of(value)
    return {}
