"""What both accumulators do with their settings and state."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from ..spec import LossSpec


def read_settings(kind: str, spec: LossSpec, options: Mapping[str, Any], allowed: tuple[str, ...]) -> dict[str, Any]:
    """The function's defaults with ``options`` over them, as plain values that two accumulators can compare."""
    parameters = inspect.signature(spec.prepare).parameters
    defaults = {key: parameters[key].default for key in allowed if key in parameters}
    if unknown := [key for key in options if key not in defaults]:
        raise ValueError(f"a {kind} of {spec.name} takes the options {list(defaults)}, not {unknown[0]!r}")
    plain = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in options.items()}
    return {"accumulator": kind, "decomposition": spec.name, **defaults, **plain}


def state_of(other: Any, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """The state of an accumulator, or a state itself, if it has these settings."""
    state = other.state_dict() if hasattr(other, "state_dict") else other
    if not isinstance(state, Mapping) or "settings" not in state:
        raise ValueError(f"expected an accumulator or its state_dict, not {type(other).__name__}")
    for key, ours in settings.items():
        if key != "validate" and (theirs := state["settings"].get(key)) != ours:
            raise ValueError(
                f"accumulators must have the same settings, but {key} is {ours!r} here and {theirs!r} there"
            )
    return state
