"""What a grid point's results depend on, and how that differs from what is stored."""

from __future__ import annotations

import platform
from itertools import islice
from typing import Any

from ..data import Data
from ..fingerprint import Describer, Tree, differences, shorten
from ..learners import Learner
from ..plans import Plan, plan_identity


def fingerprint(learner: Learner, data: Data, plan: Plan, seed: int, version: Any) -> Tree:
    """The number of members is no part of it, as more members extend a run."""

    def describe(values: dict[str, Any]) -> dict[str, Tree]:
        return {name: Describer(logs=False)(value) for name, value in values.items() if value is not None}

    return shorten(
        describe({"seed": seed, "version": version})
        | {
            "data": describe(data._identity()),
            "plan": describe({"type": type(plan).__name__, **plan_identity(plan)}),
            "learner": describe({"type": type(learner).__name__, **learner._identity(data)}),
        }
    )


def explain(stored: Tree, current: Tree, python: str) -> str | None:
    """What differs, if anything. ``python`` is the version that made the stored results."""
    found = list(differences(stored, current))
    if not found:
        return None
    text = "; ".join(
        f"{path} differs" if "#" in then + now else f"{path} was {then} and is now {now}"
        for path, then, now in islice(found, 4)
    )
    if len(found) > 4:
        text += f"; and {len(found) - 4} more"
    if python.split(".")[:2] != platform.python_version().split(".")[:2]:
        text += f" (code is compared as bytecode, and these results are from Python {python})"
    return text
