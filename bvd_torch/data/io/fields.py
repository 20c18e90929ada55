"""The columns of a text file or the arrays of a binary one, by name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..cells import MISSING, as_text
from ..numerals import as_number
from . import arrays
from .delimited import TextOptions, read_delimited
from .sheet import NO_HEADER, Sheet
from .totals import remove_totals

ROW_NAMES = "(row names)"
_TEXT = (".csv", ".tsv", ".txt")


@dataclass(frozen=True, eq=False)
class Fields:
    """``sheet`` is None for a binary file."""

    path: Path
    by_name: dict[str, np.ndarray]
    sheet: Sheet | None = None

    @property
    def has_names(self) -> bool:
        return "" not in self.by_name if self.sheet is None else NO_HEADER not in self.sheet.notes

    def get(self, name: str) -> str | None:
        """Return the field's own spelling of a name in any letter case."""
        alike = [own for own in self.by_name if own.casefold() == name.strip().casefold()]
        return name if name in alike else alike[0] if len(alike) == 1 else None

    def find(self, name: str, flag: str) -> str:
        if (own := self.get(name)) is None:
            raise ValueError(f"{self.path} has no {name!r}; it {self.show()}; choose one with {flag}")
        return own

    def show(self) -> str:
        return f"holds the {'arrays' if self.sheet is None else 'columns'} {list(self.by_name)[:20]}"

    def values(self, names: Sequence[str]) -> np.ndarray:
        """Return the one array, or the columns as ``(rows, columns)`` of integers, floats or words."""
        if self.sheet is None:
            return self.by_name[names[0]]
        columns = [self.by_name[name] for name in names]
        read = [_read_numbers(column, self.sheet.decimal) for column in columns]
        numbers = np.stack([numbers for numbers, _ in read], axis=1)
        words = np.stack([words for _, words in read], axis=1)
        self._refuse(names, np.isnan(numbers) & ~words, "every cell needs a value")
        if words.mean() > 0.5:
            return np.stack([as_texts(column) for column in columns], axis=1)
        self._refuse(names, words, "the cells are numbers")
        whole = (numbers == numbers.round()).all() and np.abs(numbers).max() < 2**53
        return numbers.astype(np.int64) if whole else numbers

    def _refuse(self, names: Sequence[str], wrong: np.ndarray, rule: str) -> None:
        if wrong.any() and self.sheet is not None:
            row, column = np.argwhere(wrong)[0]
            cell = self.by_name[names[column]][row]
            found = repr(cell) if isinstance(cell, str) and cell else "none"
            raise ValueError(f"{rule}, but {self.sheet.where(row)} has {found} in column {names[column]!r}")


def is_text(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_TEXT)


def is_readable(path: Path) -> bool:
    return is_text(path) or path.suffix.lower() in arrays.KINDS


def read_fields(path: Path, name: str | None, options: TextOptions, totals: bool | None) -> Fields:
    """Read a file's columns or arrays. ``name`` is that of a column, which shows the header wherever it stands."""
    if not is_readable(path):
        path.stat()
        raise ValueError(f"{path} must end in one of {', '.join([*arrays.KINDS, *_TEXT])}")
    if not is_text(path):
        return Fields(path, arrays.read_arrays(path))
    sheet = read_delimited(path, None if name is None or name.isdecimal() else name, options)
    if sheet.frame.shape[1] > 1 or sheet.row_names is not None:
        sheet = remove_totals(sheet, totals)
    by_name = {} if sheet.row_names is None else {ROW_NAMES: sheet.row_names.to_numpy()}
    for position, (own, column) in enumerate(sheet.frame.items()):
        by_name[own if own and own not in by_name else f"{own}.{position}"] = column.to_numpy()
    return Fields(path, by_name, sheet)


def as_texts(values: np.ndarray) -> np.ndarray:
    """Spell values as text, so that 7, 7.0 and "7" are all "7"."""
    import pandas as pd

    codes, distinct = pd.factorize(values.astype(str) if values.dtype.kind == "S" else values)
    return np.array([*map(as_text, distinct.tolist()), ""], dtype=object)[codes]


def _read_numbers(column: np.ndarray, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a column's numbers, with NaN where a cell is missing or a word, and which cells are words."""
    import pandas as pd

    if column.dtype != object:
        return column, np.zeros(len(column), bool)
    codes, distinct = pd.factorize(column)
    absent = {mark.casefold() for mark in MISSING}
    numbers = [np.nan if text.casefold() in absent else as_number(text, decimal) for text in distinct]
    return np.array(numbers, dtype=float)[codes], np.array([number is None for number in numbers])[codes]
