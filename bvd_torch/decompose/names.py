"""The three decompositions by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .losses.bregman import cross_entropy
from .losses.bregman import prepare as prepare_cross_entropy
from .losses.squared import prepare as prepare_squared
from .losses.squared import squared
from .losses.zero_one.decomposition import prepare as prepare_zero_one
from .losses.zero_one.decomposition import zero_one
from .prepared import Inputs
from .terms import Decomposition

FUNCTIONS: dict[str, Callable[..., Decomposition]] = {
    "zero_one": zero_one,
    "squared": squared,
    "cross_entropy": cross_entropy,
}
POSE: dict[str, Callable[..., Inputs]] = {
    "zero_one": prepare_zero_one,
    "squared": prepare_squared,
    "cross_entropy": prepare_cross_entropy,
}


def name_of(decomposition: Any) -> str:
    """``decomposition`` is one of the functions, or its name."""
    for name, function in FUNCTIONS.items():
        if decomposition is function or (isinstance(decomposition, str) and decomposition == name):
            return name
    raise ValueError(f"decomposition must be one of {', '.join(map(repr, FUNCTIONS))}, not {decomposition!r}")
