"""What the cells of a column hold: numbers as people write them, or nominal values.

What could be either is refused, never guessed.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._utils import limits

MISSING = ("", "?", "NA", "N/A", "#N/A", "NaN", "null")
_MOST_EXPLAINED = 12  # of a table's unusable columns
_ID_WORDS = {"id", "ids", "idx", "index", "indices", "uid", "uuid", "guid", "identifier"}
_ID_NAMES = {"point", "row", "rownumber", "key", "name", "file", "filename", "fname", "path", "filepath", "image"}
_JOINED_ID = re.compile(r"(?!.*(?:hybr|val|gr|o|u|sol|pa|ac)id$)[a-z]{3,}id")  # customerid, but not hybrid or sigmoid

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
_DECISIVE_LEAD = 100  # in the vote for a decimal mark


@dataclass(frozen=True)
class Reading:
    """How to read cells, and how a message names a row and the remedies. The defaults suit a data frame."""

    where: Callable[[int], str]
    decimal: str = "."
    missing: Collection[str] = MISSING
    declare: str = "convert it with .astype('category')"
    drop: str = "drop it"
    mark_missing: str = "replace it by NaN"
    strip_unit: str = "convert them to plain numbers"


class UnusableColumn(ValueError):
    """A column that is neither plainly numeric nor plainly nominal."""


def refuse_columns(errors: Sequence[UnusableColumn], advice: str) -> ValueError:
    """Make one error for all the unusable columns of a table."""
    lines = [f"{error}." for error in errors[:_MOST_EXPLAINED]]
    if len(errors) > _MOST_EXPLAINED:
        lines.append(f"and {len(errors) - _MOST_EXPLAINED} more.")
    heading = [f"{len(errors)} columns cannot be used as they are:"] if len(errors) > 1 else []
    return ValueError(("\n- ".join([*heading, *lines]) + f"\n{advice}").rstrip())


def read_column(column: Any, reading: Reading, *, nominal: bool = False, numeric: bool = False) -> Any:
    """Read a pandas column as float64 or as a ``Categorical`` of text.

    A category column counts as declared ``nominal``. In one declared ``numeric``, the numbers may have a unit.
    """
    import pandas as pd

    categorical = column.dtype == "category"
    nominal = nominal or (categorical and not numeric)
    if not nominal and column.dtype.kind in "biufmM":
        return _finite(_typed_numbers(column, reading.missing), column.name, reading)
    # A declared level such as "NA" is missing only if the caller's own marks say so.
    missing = [mark for mark in reading.missing if not (categorical and mark in MISSING)]
    try:
        codes, texts = distinct_texts(column, missing)
    except TypeError as error:
        raise UnusableColumn(f"column {column.name!r} must hold single values ({error}); {reading.drop}") from error
    rows = int(np.array([text is not None for text in texts])[codes].sum())
    if numeric:
        texts = _without_unit(texts, column.name, reading)
    if not nominal:
        numbers, is_word = as_numbers(texts, reading.decimal)
        if not is_word.any():
            return _finite(numbers[codes], column.name, reading)
        _check_words(texts, is_word, codes, rows, column.name, reading, numeric)
    levels = sorted({text for text in texts if text is not None}, key=lambda text: (text.casefold(), text))
    _check_levels(levels, rows, column.name, reading, nominal)
    positions: dict[str | None, int] = {text: position for position, text in enumerate(levels)}
    return pd.Categorical.from_codes(np.array([positions.get(text, -1) for text in texts])[codes], levels)


def distinct_texts(column: Any, missing: Collection[str]) -> tuple[np.ndarray, list[Any]]:
    """Return ``codes`` and ``texts``, so that each different cell is read once: cell i is ``texts[codes[i]]``.

    That is None where the cell is missing, or is one of the marks in any letter case.
    """
    import pandas as pd

    codes, distinct = pd.factorize(column)
    marks = {mark.casefold() for mark in missing}
    return codes, [None if text.casefold() in marks else text for text in map(as_text, distinct.tolist())] + [None]


def as_text(value: Any) -> str:
    """Spell a value as text, so that 7, 7.0 and " 7" are all "7"."""
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    return str(int(value) if whole else value).strip()


def _typed_numbers(column: Any, missing: Collection[str]) -> np.ndarray:
    """Read numbers, truth values or times as float64. Times count seconds from the earliest."""
    if column.dtype.kind in "mM":
        column = (column - column.min()).dt.total_seconds()
    values = np.asarray(column if column.dtype == np.float64 else column.to_numpy(np.float64, na_value=np.nan))
    marks = [number for mark in missing if mark not in MISSING and (number := as_number(mark)) is not None]
    return np.where(np.isin(values, marks), np.nan, values) if marks else values


def _finite(values: np.ndarray, name: object, reading: Reading) -> np.ndarray:
    if (infinite := np.isinf(values)).any():
        row = int(infinite.argmax())
        raise UnusableColumn(f"numbers must be finite, but column {name!r} holds {values[row]} at {reading.where(row)}")
    return values


def _without_unit(texts: list[str | None], name: object, reading: Reading) -> list[str | None]:
    parts = [(None, "") if text is None else _split_unit(text) for text in texts]
    units = sorted({unit for _, unit in parts if unit})
    if len({unit.removesuffix("s") if len(unit) > 2 else unit for unit in units}) > 1:  # 1 year, 2 years
        raise UnusableColumn(f"column {name!r} mixes the units {units[:10]}; convert its numbers to one unit")
    numbers = [number for number, _ in parts]
    if reading.decimal == "." and vote_decimal(filter(None, numbers)) == ",":
        raise UnusableColumn(f"column {name!r} has decimal commas; say so with decimal=',' (--decimal)")
    return numbers


def _check_words(
    texts: list[Any], is_word: np.ndarray, codes: np.ndarray, rows: int, name: object, reading: Reading, numeric: bool
) -> None:
    """Refuse words that are measurements with a unit, or strays among numbers. ``rows`` counts the filled cells."""
    words = [texts[position] for position in np.flatnonzero(is_word)]
    strays = np.flatnonzero(is_word[codes])
    example = f"{texts[codes[strays[0]]]!r} at {reading.where(strays[0])}"
    if not numeric and _have_units(words):
        raise UnusableColumn(
            f"column {name!r} holds numbers with a unit or another decimal mark, such as {example}; "
            f"{reading.strip_unit} or, if the column is nominal, {reading.declare}"
        )
    distinct_numbers = len(texts) - texts.count(None) - len(words)
    mostly_missing = len(words) <= 2 and distinct_numbers > 5 * len(words)  # with a word for "missing"
    if numeric or 2 * len(strays) <= rows or mostly_missing:
        raise UnusableColumn(
            f"column {name!r} holds numbers, but also {example}. Correct it or, if it means a missing value, "
            f"{reading.mark_missing}; if the column is nominal, {reading.declare}"
        )


def _check_levels(levels: list[str], rows: int, name: object, reading: Reading, declared: bool) -> None:
    count = f"column {name!r} has {len(levels):,} different values in {rows:,} rows, like an identifier"
    if len(levels) > limits.LEVELS:
        raise UnusableColumn(f"{count}, but a nominal column may have {limits.LEVELS:,}; {reading.drop}")
    if declared:
        return
    if len(levels) > limits.GUESSED_LEVELS or len(levels) > max(10, rows / 2):
        raise UnusableColumn(f"{count}, a date or free text; {reading.drop}, or to keep it {reading.declare}")
    if pair := spelt_twice(levels):
        raise UnusableColumn(
            f"column {name!r} holds both {pair}; spell them alike or, to keep them apart, {reading.declare}"
        )


def spelt_twice(words: Iterable[str]) -> str | None:
    """Name two of these words that are the same but for letter case, Unicode form or a full stop."""
    seen: dict[str, str] = {}
    for word in words:
        first = seen.setdefault(unicodedata.normalize("NFKC", word).casefold().rstrip("."), word)
        if first != word:
            look_alike = unicodedata.normalize("NFC", first) == unicodedata.normalize("NFC", word)
            return " and ".join(map(ascii if look_alike else repr, (first, word)))
    return None


def check_not_row_numbers(values: Any, name: object, remedy: str) -> None:
    """Refuse different whole numbers that count the rows or are named as ids. In a sorted file they leak the target."""
    values = values[~np.isnan(values)] if isinstance(values, np.ndarray) else ()
    if len(values) <= 10 or (values != values.round()).any():
        return
    steps = np.diff(values)
    ordered = (steps > 0).all() or (steps < 0).all()
    counts = np.ptp(values) == len(steps) or (ordered and (np.median(np.abs(steps)) == 1 or np.ptp(steps) == 0))
    # A few measurements may happen to count.
    if (is_id_name(str(name)) or (counts and len(values) > 20)) and len(np.unique(values)) == len(values):
        raise UnusableColumn(
            f"column {name!r} only numbers the rows, like an identifier; drop it, or to keep it {remedy}"
        )


def is_id_name(name: str) -> bool:
    words = words_of(name)
    usual = "".join(words) in _ID_NAMES or not _ID_WORDS.isdisjoint(words[:1] + words[-1:])
    return usual or bool(_JOINED_ID.fullmatch(name.lower()))


def words_of(name: str) -> list[str]:
    """Split a name, so that ``PassengerId`` and ``passenger_id`` are alike."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).casefold().split()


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


def as_numbers(texts: Sequence[str | None], decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers that the texts spell, with NaN for None and for words, and a mask of the words."""
    numbers = [np.nan if text is None else as_number(text, decimal) for text in texts]
    return np.array(numbers, dtype=float), np.array([number is None for number in numbers])


def are_whole(values: np.ndarray) -> bool:
    """Tell whether all of these floats are whole numbers that convert to integers exactly."""
    return bool(values.flat[0].is_integer() and (values == values.round()).all() and np.abs(values).max() < 2**53)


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
    """Find the decimal mark, or refuse a file in which only cells such as ``1,234`` could show it."""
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


def _split_unit(text: str) -> tuple[str, str]:
    """Split ``181 mm`` into ``("181", "mm")``. Other text comes back whole, with no unit."""
    match = _WITH_UNIT.fullmatch(text)
    if match is None:
        return text, ""
    return match["sign"] + match["number"], (match["before"] or "") + (match["after"] or "")


def _have_units(words: list[str]) -> bool:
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
