"""Numbers as people write them: with decimal commas, thousands marks or units."""

from __future__ import annotations

import re
from collections.abc import Iterable

_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,'’\s]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.'’\s]\d{3})+(,\d*)?"),
}
_WITH_SYMBOL = re.compile(r"\(?[-+]?[$€£¥]?\s?[-+]?[\d.,\s]*\d\s?[%$€£¥]?\)?")
_CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₩₽]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|Rs\.?|kr\.?)"
_WITH_UNIT = re.compile(
    rf"(?P<sign>[-+−]?)(?P<before>{_CURRENCY})?\s?(?P<number>[-+−]?(?:\d[\d.,'’\s]*)?[.,]?\d(?:[eE][-+]?\d+)?)\.?"
    r"(?P<gap>\s*)(?P<after>(?!(?:st|nd|rd|th|to|and|or)\b)(?:[^\W\d_]|[%‰°℃$€£¥₹₩₽/\"′″]).{0,15})?"
)
_COMMON_UNIT = re.compile(r"[kmc]?[gm]|m?[lLs]|lbs?|oz|ft|in|min|h|d|[kKMB]|[kKMGT]B")
_ASCII = str.maketrans("−－＋．，０１２３４５６７８９", "--+.,0123456789")
_DECISIVE_LEAD = 100


def as_number(text: str, decimal: str = ".") -> float | None:
    """Read ``1,234.5`` or, with a decimal comma, ``1.234,5``. Return None for anything else."""
    text = text if text.isascii() else text.translate(_ASCII)
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^-+\d{decimal}]", "", text)
    if "_" in text or (decimal == "," and "." in text):
        return None
    try:
        return float(text.replace(decimal, "."))
    except ValueError:
        return None


def vote_decimal(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that most cells need, if any does."""
    votes = {".": 0, ",": 0}
    for cell in cells:
        if len(fits := _fitting_marks(cell)) == 1:
            votes[fits[0]] += 1
            if abs(votes["."] - votes[","]) > _DECISIVE_LEAD:
                break
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def find_decimal(cells: Iterable[str], separator: str, source: object) -> str:
    distinct = [cell for cell in dict.fromkeys(cells) if "," in cell or "." in cell]
    if decimal := vote_decimal(distinct):
        return decimal
    for cell in distinct:
        if _fitting_marks(cell) and ("," in cell or separator == ";"):
            raise ValueError(
                f"in {source}, the mark in {cell!r} could separate decimals or thousands; give the decimal mark "
                "with decimal= (--decimal)"
            )
    return "."


def _fitting_marks(cell: str) -> list[str]:
    return [mark for mark in ".," if as_number(cell, mark) is not None] if "," in cell or "." in cell else []


def split_unit(text: str) -> tuple[str, str]:
    """Split ``181 mm`` into ``("181", "mm")``. Other text comes back whole, with no unit."""
    match = _WITH_UNIT.fullmatch(text)
    if match is None:
        return text, ""
    return match["sign"] + match["number"], (match["before"] or "") + (match["after"] or "")


def have_units(words: list[str]) -> bool:
    """Tell whether most of these different cells are measurements.

    Codes such as 1a and 2b, or 1 low and 2 high, are not.
    """
    if all(map(_WITH_SYMBOL.fullmatch, words)):
        return True
    words = words[:1000]
    matches = [match for match in map(_WITH_UNIT.fullmatch, words) if match]
    if 2 * len(matches) <= len(words):
        return False
    numbers = {re.sub(r"\D", "", match[0]) for match in matches}
    units = {(match["before"] or "") + re.sub(r"\d+", "#", match["after"] or "") for match in matches}
    if len(numbers) > 1 and all(map(_COMMON_UNIT.fullmatch, units)):
        return True
    if all(match["gap"] for match in matches):
        return len(numbers) > len(units)
    lettered = len(units) > 1 and all(len(unit) == 1 and unit.isalpha() for unit in units)
    return len(numbers) > 2 * len(units) and not lettered
