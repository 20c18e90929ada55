"""Whether a column of text holds numbers or nominal values. What could be either is refused, never guessed."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils import limits

MISSING = ("", "?", "NA", "N/A", "#N/A", "NaN", "null")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,'’\s]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.'’\s]\d{3})+(,\d*)?"),
}
_WITH_UNIT = re.compile(r"\(?[-+]?[$€£¥]?\s?[-+]?[\d.,\s]*\d\s?[%$€£¥]?\)?")


def as_number(text: str, decimal: str = ".") -> float | None:
    """``1,234.5`` or, with a decimal comma, ``1.234,5``."""
    text = text.replace("−", "-")
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^-+\d{decimal}]", "", text)
    if "_" in text or (decimal == "," and "." in text):
        return None
    try:
        return float(text.replace(decimal, "."))
    except ValueError:
        return None


def find_decimal(cells: Iterable[str], separator: str, source: object) -> str:
    """The mark that a sample of a file's cells shows."""
    votes, doubtful = {".": 0, ",": 0}, None
    for cell in cells:
        if "," in cell or "." in cell:
            fits = [mark for mark in votes if as_number(cell, mark) is not None]
            if len(fits) == 1:
                votes[fits[0]] += 1
            elif fits and ("," in cell or separator == ";"):
                doubtful = cell
    if doubtful is not None and not any(votes.values()):
        raise ValueError(
            f"in {source}, the mark in {doubtful!r} could separate decimals or thousands; give the decimal mark "
            "with decimal= (--decimal)"
        )
    return max(votes, key=votes.__getitem__)


@dataclass(frozen=True)
class Reading:
    """How to read cells, and how a message names a row and tells the ways out."""

    where: Callable[[int], str]
    declare: str
    drop: str
    mark_missing: str
    decimal: str = "."
    missing: Collection[str] = MISSING


def read_column(column: Any, name: object, reading: Reading, *, nominal: bool = False, role: str = "input") -> Any:
    """A pandas column as float64 or as a ``Categorical`` of text. A category column counts as declared nominal."""
    import pandas as pd

    nominal = nominal or isinstance(column.dtype, pd.CategoricalDtype)
    if not nominal and column.dtype.kind in "biufmM":
        return _finite(_typed_numbers(column), name, reading)
    try:
        codes, distinct = pd.factorize(column)
    except TypeError as error:
        raise ValueError(f"column {name!r} must hold single values ({error}); {reading.drop}") from error
    texts = [as_text(value) for value in distinct.tolist()]
    absent = set() if isinstance(column.dtype, pd.CategoricalDtype) else {mark.casefold() for mark in reading.missing}
    known = np.array([text.casefold() not in absent for text in texts] + [False])  # the code -1 is missing too
    if not nominal:
        found = [as_number(text, reading.decimal) if ok else np.nan for text, ok in zip(texts, known, strict=False)]
        if None not in found:
            return _finite(np.array([*found, np.nan])[codes], name, reading)
        _check_not_numbers(texts, np.array([n is None for n in found] + [False]), known, codes, name, reading)
    levels = sorted({text for text, ok in zip(texts, known, strict=False) if ok}, key=lambda t: (t.casefold(), t))
    _check_levels(levels, int(known[codes].sum()), name, reading, nominal, role)
    numbers = {text: number for number, text in enumerate(levels)}
    return pd.Categorical.from_codes(np.array([numbers.get(text, -1) for text in texts] + [-1])[codes], levels)


def as_text(value: Any) -> str:
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    return str(int(value) if whole else value).strip()


def _typed_numbers(column: Any) -> np.ndarray:
    if column.dtype.kind in "mM":
        column = (column - column.min()).dt.total_seconds()
    values: np.ndarray = column.to_numpy(dtype=np.float64, na_value=np.nan)
    return values


def _finite(values: np.ndarray, name: object, reading: Reading) -> np.ndarray:
    for row in np.flatnonzero(np.isinf(values))[:1]:
        raise ValueError(f"numbers must be finite, but column {name!r} holds {values[row]} at {reading.where(row)}")
    return values


def _check_not_numbers(
    texts: list[str], words: np.ndarray, known: np.ndarray, codes: np.ndarray, name: object, reading: Reading
) -> None:
    rows, strays = int(known[codes].sum()), np.flatnonzero(words[codes])
    example = f"{texts[codes[strays[0]]]!r} at {reading.where(strays[0])}"
    # The second test finds a word that stands for a missing value in most rows.
    if 2 * len(strays) <= rows or (words.sum() <= 2 and (known & ~words).sum() > 5 * words.sum()):
        raise ValueError(
            f"column {name!r} holds numbers, but also {example}. Correct it or, if it means a missing value, "
            f"{reading.mark_missing}; if the column is nominal, {reading.declare}"
        )
    if all(_WITH_UNIT.fullmatch(text) for text, word in zip(texts, words, strict=False) if word):
        raise ValueError(
            f"column {name!r} holds numbers with a unit or another decimal mark, such as {example}. Save them as "
            f"plain numbers; if the column is nominal, {reading.declare}"
        )


def _check_levels(levels: list[str], rows: int, name: object, reading: Reading, declared: bool, role: str) -> None:
    count = f"column {name!r} has {len(levels):,} different values in {rows:,} rows"
    remedy = reading.drop if role == "input" else "choose another target"
    if len(levels) > limits.LEVELS:
        raise ValueError(f"{count}, like an identifier, but a nominal column may have {limits.LEVELS:,}; {remedy}")
    if declared:
        return
    if len(levels) > limits.GUESSED_LEVELS or len(levels) > max(10, rows / 2):
        raise ValueError(f"{count}, like an identifier, a date or free text; {remedy}, or to keep it {reading.declare}")
    if pair := spelt_twice(levels):
        raise ValueError(
            f"column {name!r} holds both {pair}; spell them alike or, to keep them apart, {reading.declare}"
        )


def spelt_twice(words: Iterable[str]) -> str | None:
    """Names two of these different words that are the same but for letter case, Unicode form or a full stop."""
    seen: dict[str, str] = {}
    for word in words:
        first = seen.setdefault(unicodedata.normalize("NFKC", word).casefold().rstrip("."), word)
        if first != word:
            look_alike = unicodedata.normalize("NFC", first) == unicodedata.normalize("NFC", word)
            return " and ".join(map(ascii if look_alike else repr, (first, word)))
    return None
