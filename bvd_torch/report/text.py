"""Values as text."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any
from unicodedata import east_asian_width


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def show(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def show_point(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {show(value)}" for name, value in point.items())


def letters(text: str) -> int:
    """Its width, in which a Chinese or Japanese character counts twice."""
    return sum(2 if east_asian_width(character) in "WF" else 1 for character in text)


def plain(text: str) -> str:
    """Matplotlib would read what lies between dollar signs as a formula."""
    return text.replace("$", r"\$")
