"""What both accumulators do with their settings and state."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from ..call import TARGETS
from ..spec import LossSpec

_SHARED = {"ignore_index": None, "class_dim": -1}


def read_settings(
    kind: str, spec: LossSpec, options: Mapping[str, Any], without: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The function's defaults with ``options`` over them, as plain values that two accumulators can compare."""
    parameters = inspect.signature(spec.prepare).parameters.values()
    of_points = (*TARGETS, "noise", *without)
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in of_points} | _SHARED
    if unknown := [key for key in options if key not in defaults]:
        raise ValueError(f"a {kind} of {spec.name} takes the options {list(defaults)}, not {unknown[0]!r}")
    plain = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in options.items()}
    return {"accumulator": kind, "decomposition": spec.name, **defaults, **plain}


def once_confirmed(spec: LossSpec, settings: Mapping[str, Any]) -> dict[str, bool]:
    """Return the options for updates after the first, whose outputs passed as logits or log rates.

    A small batch or a weak member could look like probabilities by chance.
    """
    return {key: True for key in ("from_logits", "log_input") if not spec.quadratic and settings.get(key, 0) is None}


def state_of(other: Any, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """The state of an accumulator, or a state itself, if it has these settings."""
    state = other.state_dict() if hasattr(other, "state_dict") else other
    if not isinstance(state, Mapping) or "settings" not in state:
        raise ValueError(f"expected an accumulator or its state_dict, not {type(other).__name__}")
    for key, ours in settings.items():
        theirs = state["settings"].get(key)
        if key != "validate" and theirs != ours:
            raise ValueError(
                f"accumulators must have the same settings, but {key} is {ours!r} here and {theirs!r} there"
            )
    return state
