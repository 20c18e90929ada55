"""Dates in the patterns of Java's ``SimpleDateFormat``, which ARFF uses."""

from __future__ import annotations

import re
from datetime import UTC, datetime
from functools import cache

# A run of letters has its own entry, or else that of its letter.
_DIRECTIVES = {
    "yy": "%y",
    "y": "%Y",
    "MMMM": "%B",
    "MMM": "%b",
    "M": "%m",
    "d": "%d",
    "D": "%j",
    "EEEE": "%A",
    "E": "%a",
    "a": "%p",
    "H": "%H",
    "h": "%I",
    "m": "%M",
    "s": "%S",
    "S": "%f",
    "z": "%Z",
    "Z": "%z",
    "X": "%z",
}
_LEFT_OVER = re.compile(r"unconverted data remains: (\D.*)")


def parse_date(text: str, pattern: str) -> datetime:
    """In UTC where it has an offset. The ``ValueError`` reads on from "which"."""
    directives = _translate(pattern)
    try:
        date = datetime.strptime(text, directives)
    except (ValueError, re.error) as error:
        if left_over := _LEFT_OVER.fullmatch(str(error)):  # Java ignores what follows a date
            return parse_date(text.removesuffix(left_over[1]), pattern)
        raise ValueError(f"is not a date in the format {pattern!r}") from None
    if "%y" in directives:  # Java puts a year of two digits within 80 years before today and 20 after
        latest = datetime.now().year + 20
        date = date.replace(year=latest - (latest - date.year) % 100)
    return date.astimezone(UTC).replace(tzinfo=None) if date.tzinfo else date


@cache
def _translate(pattern: str) -> str:
    def directive(match: re.Match[str]) -> str:
        part = match[0]
        if part[0] in "'%":
            return part.strip("'").replace("%", "%%") or "'"
        if part[0] not in _DIRECTIVES:
            raise ValueError(f"has the date format {pattern!r}, whose letter {part[0]!r} is not supported")
        return _DIRECTIVES.get(part, _DIRECTIVES[part[0]])

    return re.sub(r"'[^']*'|%|([A-Za-z])\1*", directive, pattern)
