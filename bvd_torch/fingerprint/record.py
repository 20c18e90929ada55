"""A fingerprint as it is stored, and where two of them differ."""

from __future__ import annotations

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .behaviour import Behaviour, behaviour_differences
from .trees import Difference, Tree, differences, digest

_DIFFERENCES_SHOWN = 5


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """``tree`` is compared exactly and ``behaviour`` within its tolerances. Older results have no behaviour."""

    tree: Tree
    behaviour: Behaviour | None
    python: str = field(default_factory=platform.python_version)

    @cached_property
    def digest(self) -> str:
        return digest([self.tree, self.behaviour])[1:]

    def to_json(self) -> dict[str, Any]:
        return {"fingerprint": self.tree, "behaviour": self.behaviour, "python": self.python}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Fingerprint:
        return cls(record["fingerprint"], record.get("behaviour"), record["python"])

    def differences(self, current: Fingerprint) -> list[Difference]:
        """Those that can be put in values come first."""
        found = [*differences(self.tree, current.tree)]
        found += behaviour_differences(self.behaviour or {}, current.behaviour or {})
        return sorted(found, key=lambda difference: not difference.is_readable)


def explain(found: Sequence[Difference], stored_python: str) -> str:
    """For a message. ``stored_python`` is the version that made the stored results."""
    parts = list(dict.fromkeys(map(str, found)))
    text = "; ".join(parts[:_DIFFERENCES_SHOWN])
    if len(parts) > _DIFFERENCES_SHOWN:
        text += f"; and {len(parts) - _DIFFERENCES_SHOWN} more"
    if stored_python.split(".")[:2] != platform.python_version().split(".")[:2]:
        text += f" (code is compared as bytecode, and these results are from Python {stored_python})"
    return text
