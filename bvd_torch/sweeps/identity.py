"""What a grid point's results depend on, and how that differs from what is stored."""

from __future__ import annotations

import platform
from itertools import islice
from typing import Any

from ..data import Data
from ..fingerprint import Describer, Tree, differences, shorten
from ..learners import Learner
from ..plans import Plan


def fingerprint(learner: Learner, data: Data, plan: Plan, seed: int, version: Any) -> Tree:
    """The number of members is no part of it, as more members extend a run."""

    def describe(values: dict[str, Any]) -> dict[str, Tree]:
        return {name: Describer(logs=False)(value) for name, value in values.items() if value is not None}

    rows = {name: getattr(data, name) for name in ("x", "y", "x_eval", "y_eval", "task", "expected", "noise")}
    rows["normalize"] = data._normalization and (data._normalization.mean, data._normalization.std)
    if (table := data._columns) is not None:  # some learners read these, and not their encoding
        rows["columns"] = {"nominal": table.nominal, "pool": table.pool, "points": table.points}
    drawing = {name: value for name, value in vars(plan).items() if name != "members"}
    return shorten(
        describe({"seed": seed, "version": version})
        | {
            "data": describe(rows | {"classes": data.classes}),
            "plan": describe({"type": type(plan).__name__, **drawing}),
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
