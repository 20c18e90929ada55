"""The columns of a text file or the arrays of a binary one, by name."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..cells import MISSING, as_number, as_text, is_id_name, words_of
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


_BY_POSITION = "--no-id matches rows by position"


def named_ids(file: Fields, reserved: Collection[str]) -> list[str]:
    """Find the fields whose names say that they are ids. One field at least is left for the values."""

    def is_id(name: str) -> bool:
        usual = name == ROW_NAMES or is_id_name(name)
        return usual and file.by_name[name].ndim == 1 and not _has_fractions(file.by_name[name])

    free = [name for name in file.by_name if name not in reserved]
    found = list(filter(is_id, free))
    return found[:-1] if len(found) == len(file.by_name) else found  # as in image_id, class_id


def unnamed_ids(files: Sequence[Fields], named: Sequence[list[str]], reserved: Collection[str]) -> list[list[str]]:
    """Add to ``named``, in the files that have no ids, a column that shows by its values that it holds them.

    The last file is the target's.
    """
    suspects = [
        None if set(own) - {ROW_NAMES} else _suspect(file, reserved) for file, own in zip(files, named, strict=True)
    ]
    if not any(suspects):
        return list(named)
    candidates = [suspect or next(iter(own[-1:]), None) for suspect, own in zip(suspects, named, strict=True)]
    sets = [set(as_texts(file.by_name[name])) if name else set() for file, name in zip(files, candidates, strict=True)]
    found = [list(own) for own in named]
    for at, (file, name) in enumerate(zip(files, suspects, strict=True)):
        if name is None:
            continue
        others = [other for other in range(len(files)) if files[other] is not file]
        shared = max((len(sets[at] & sets[other]) for other in others), default=0) / len(sets[at])
        namesake = any(candidates[other] == name for other in others)
        enough_rows = len(sets[at]) > 10
        unlike = enough_rows and _unlike_the_rest(file, name)
        if (
            shared == 1
            or (shared > 0.5 and enough_rows and (unlike or namesake))
            or (unlike and file.by_name[name].dtype == object)
            or (enough_rows and _counts_alone(file, name))
        ):
            found[at].append(name)
        elif unlike and at < len(files) - 1:
            raise ValueError(
                f"column {name!r} of {file.path} has a different whole number in each row, unlike the others; if it "
                f"holds ids, pass --id {name!r}, and if it holds predictions, --no-id"
            )
    return found


def _suspect(file: Fields, reserved: Collection[str]) -> str | None:
    names = [name for name in file.by_name if name != ROW_NAMES]
    if file.sheet is None or len(names) < 2 or len(file.sheet.frame) < 5:
        return None
    for name in dict.fromkeys([names[0], names[-1]]):
        column = file.by_name[name]
        nearly_distinct = name not in reserved and not _has_fractions(column) and _share_distinct(column) > 0.9
        if nearly_distinct and (name == names[0] or _unlike_the_rest(file, name)):
            return name
    return None


def _unlike_the_rest(file: Fields, name: str) -> bool:
    rest = [column for other, column in file.by_name.items() if other not in (name, ROW_NAMES)]
    words = file.by_name[name].dtype == object
    return all(
        _has_fractions(column) or (words and column.dtype != object) or _share_distinct(column) <= 0.5
        for column in rest
    )


def _counts_alone(file: Fields, name: str) -> bool:
    return [other for other, column in file.by_name.items() if other != ROW_NAMES and _counts(column)] == [name]


def _counts(column: np.ndarray) -> bool:
    return column.dtype.kind in "iuf" and column.ndim == 1 and bool((np.diff(column) == 1).all())


def _has_fractions(column: np.ndarray) -> bool:
    if column.dtype == object:
        numbers = [as_number(cell) or as_number(cell, ",") or 0 for cell in column[:100] if isinstance(cell, str)]
        return any(number % 1 > 0 for number in numbers)
    return column.dtype.kind == "f" and bool((column % 1 > 0).any())


def _share_distinct(column: np.ndarray) -> float:
    import pandas as pd

    return len(pd.unique(column)) / len(column)


def match_rows(files: Sequence[Fields], ids: Sequence[list[str]]) -> tuple[list[np.ndarray | None], str]:
    """Find for each file the order that puts its rows as those of the last, or None, and say what they match by."""
    ids = _keys(files, ids)
    indexes = {at: _index(files[at], names) for at, names in enumerate(ids) if names}
    orders: list[np.ndarray | None] = [None] * len(files)
    if len({files[at].path for at in indexes}) < 2:
        return orders, "position"
    reference = max(indexes)
    for at, index in indexes.items():
        if index.equals(indexes[reference]):
            continue
        order = index.get_indexer(indexes[reference])
        if len(index) != len(order) or (order < 0).any():
            raise _differing_ids(files[at], index, files[reference], indexes[reference])
        if len(indexes) < len(files):
            without = next(file for number, file in enumerate(files) if number not in indexes)
            raise ValueError(
                f"{files[at].path} and {files[reference].path} have their ids in different orders, but "
                f"{without.path} has no ids to match them with; add them there, or name their column with --id"
            )
        orders[at] = order
    return orders, " and ".join(map(repr, ids[reference])) if len(indexes) == len(files) else "position"


def reorder(values: np.ndarray, order: np.ndarray | None, file: Fields, axis: int = 0) -> np.ndarray:
    if order is not None and values.shape[axis : axis + 1] != order.shape:
        raise ValueError(f"{file.path} has {len(order):,} ids, but its predictions have shape {values.shape}")
    return values if order is None else values.take(order, axis)


def _keys(files: Sequence[Fields], ids: Sequence[list[str]]) -> list[list[str]]:
    """Choose the ids that all files with ids share by name, or else one of each file."""
    named = [[name for name in own if name != ROW_NAMES] for own in ids]
    spellings = [{"".join(words_of(name)): name for name in own} for own in named]
    shared = sorted(set.intersection(*(set(own) for own in spellings if own))) if any(named) else []
    if any(set(words_of(name)) - {"index", "idx", "row", "point"} for name in shared):
        shared = [name for name in shared if name not in ("index", "idx", "row", "point")]
    keys = [[own[name] for name in shared if own] for own in spellings]
    for at, (file, own) in enumerate(zip(files, ids, strict=True)):
        if not keys[at] and own:
            keys[at] = [max(named[at] or own, key=lambda name: _share_distinct(file.by_name[name]))]

    # The 0, 1, 2, ... that pandas writes by default are no ids beside others that are not a shuffle of them.
    def is_default(file: Fields, own: list[str]) -> bool:
        return own in ([ROW_NAMES], ["index"]) and _counts(file.by_name[own[0]]) and file.by_name[own[0]][0] in (0, 1)

    defaults = [is_default(file, own) for file, own in zip(files, keys, strict=True)]
    if any(defaults):
        pairs = [(file, own) for file, own in zip(files, keys, strict=True) if own]
        if len({frozenset(as_texts(file.by_name[own[0]])) for file, own in pairs}) > 1:
            return [[] if default else own for default, own in zip(defaults, keys, strict=True)]
    return keys


def _index(file: Fields, names: list[str]) -> Any:
    import pandas as pd

    columns = [as_texts(file.by_name[name]) for name in names]
    for name, column in zip(names, columns, strict=True):
        if file.sheet is not None and (column == "").any():
            raise ValueError(f"{file.sheet.where(int((column == '').argmax()))} has no id in column {name!r}")
    index = pd.Index(columns[0], dtype=object) if len(names) == 1 else pd.MultiIndex.from_arrays(columns)
    if not index.is_unique:
        repeated = index[index.duplicated()].unique()
        raise ValueError(
            f"{file.path} repeats {_listing(repeated)} in {' and '.join(map(repr, names))}; each point needs one "
            f"row. Name another column of ids with --id; {_BY_POSITION}"
        )
    return index


def _differing_ids(file: Fields, index: Any, reference: Fields, wanted: Any) -> ValueError:
    faults = []
    if len(lacking := wanted[~wanted.isin(index)]):
        faults.append(f"lacks {_listing(lacking)} of {reference.path}")
    if len(extra := index[~index.isin(wanted)]):
        faults.append(f"has {_listing(extra)} that {reference.path} lacks")
    return ValueError(f"{file.path} {', and '.join(faults)}; {_BY_POSITION}")


def _listing(ids: Any) -> str:
    return f"{len(ids):,} id(s) ({', '.join(map(str, ids[:10]))}{', ...' if len(ids) > 10 else ''})"
