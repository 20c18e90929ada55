"""What a learner is seen to do, as numbers that are compared within a tolerance."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

from .trees import Difference


class Observation(TypedDict):
    """Numbers may differ by ``atol`` plus ``rtol`` times their size. Other values must be equal."""

    values: list[Any]
    atol: float
    rtol: float


Behaviour = dict[str, Observation]


def observation(values: Iterable[Any], *, atol: float = 0.0, rtol: float = 0.0) -> Observation:
    """JSON has no NaN or infinity, and which of them a diverging member reaches depends on rounding."""
    finite = ["not finite" if isinstance(value, float) and not math.isfinite(value) else value for value in values]
    return {"values": finite, "atol": atol, "rtol": rtol}


def behaviour_differences(stored: Behaviour, current: Behaviour) -> Iterator[Difference]:
    """Only what both have is compared: another version of torch may give an optimizer another option."""
    for name in stored:
        if name in current and not _agree(stored[name], current[name]):
            yield Difference((name,), _show(stored[name]), _show(current[name]))


def _agree(first: Observation, second: Observation) -> bool:
    if len(first["values"]) != len(second["values"]):
        return False
    atol = max(first["atol"], second["atol"])
    rtol = max(first["rtol"], second["rtol"])
    return all(
        a == b or (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=rtol, abs_tol=atol))
        for a, b in zip(first["values"], second["values"], strict=True)
    )


def _show(observed: Observation) -> str:
    if len(observed["values"]) > 2 or observed["atol"]:
        return "#"
    return ", ".join(f"{value:.8g}" if isinstance(value, float) else str(value) for value in observed["values"])
