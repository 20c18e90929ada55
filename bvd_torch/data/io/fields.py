"""The fields of a file of predictions or labels, which are its columns or its arrays, and the ids among them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..cells import MISSING, are_whole, as_number, as_numbers, distinct_texts, is_id_name, words_of
from . import arrays
from .delimited import TextOptions, read_delimited
from .sheet import NO_HEADER, Sheet, remove_totals

ROW_NAMES = "(row names)"
_TEXT = (".csv", ".tsv", ".txt")
_POSITIONS = {"index", "idx", "row", "point"}  # names of ids that may only count a file's own rows
_BY_POSITION = "--no-id matches rows by position"


@dataclass(eq=False)
class Fields:
    """A file's columns or arrays by name. ``sheet`` is None for a binary file.

    ``find_ids`` sets the names of its ``ids``, and ``match_rows`` the ``order`` that puts its rows as the target's.
    """

    path: Path
    by_name: dict[str, np.ndarray]
    sheet: Sheet | None = None
    ids: list[str] = field(default_factory=list)
    order: np.ndarray | None = None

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
        numbers, words = (np.stack(parts, axis=1) for parts in zip(*read, strict=True))
        self._refuse(names, np.isnan(numbers) & ~words, "every cell needs a value")
        if words.mean() > 0.5:
            return np.stack([as_texts(column) for column in columns], axis=1)
        self._refuse(names, words, "the cells are numbers")
        return numbers.astype(np.int64) if are_whole(numbers) else numbers

    def _refuse(self, names: Sequence[str], wrong: np.ndarray, rule: str) -> None:
        if wrong.any() and self.sheet is not None:
            row, column = np.argwhere(wrong)[0]
            cell = self.by_name[names[column]][row]
            found = repr(cell) if isinstance(cell, str) and cell else "none"
            raise ValueError(f"{rule}, but {self.sheet.where(row)} has {found} in column {names[column]!r}")

    def in_order(self, values: np.ndarray, axis: int = 0) -> np.ndarray:
        """Put values of this file's rows, which lie along ``axis``, in the order of the target's."""
        if self.order is None:
            return values
        if values.shape[axis : axis + 1] != self.order.shape:
            raise ValueError(f"{self.path} has {len(self.order):,} ids, but its predictions have shape {values.shape}")
        return values.take(self.order, axis)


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
    """Spell values as text, so that 7, 7.0 and "7" are all "7", and a missing one is ""."""
    codes, texts = distinct_texts(values.astype(str) if values.dtype.kind == "S" else values, ())
    return np.array([text or "" for text in texts], dtype=object)[codes]


def _read_numbers(column: np.ndarray, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a column's numbers, with NaN where a cell is missing or a word, and which cells are words."""
    if column.dtype != object:
        return column, np.zeros(len(column), bool)
    codes, texts = distinct_texts(column, MISSING)
    numbers, is_word = as_numbers(texts, decimal)
    return numbers[codes], is_word[codes]


def find_ids(files: Sequence[Fields], key: str | None, reserved: Collection[str], *, by_values: bool) -> None:
    """Set each file's ``ids``: the field ``key``, those named as ids, or ``by_values`` one that looks like them.

    The last file is the target's. Fields that are ``reserved`` have another role.
    """
    if key is not None and not any(file.get(key) for file in files):
        files[-1].find(key, "--id")
    for file in files:
        given = key and file.get(key)
        file.ids = [given] if given else _named_as_ids(file, reserved)
    if key is None and by_values:
        _add_unnamed_ids(files, reserved)


def _named_as_ids(file: Fields, reserved: Collection[str]) -> list[str]:
    found = [
        name
        for name, values in file.by_name.items()
        if name not in reserved and (name == ROW_NAMES or is_id_name(name))
        if values.ndim == 1 and not _has_fractions(values)
    ]
    return found[:-1] if len(found) == len(file.by_name) else found  # in image_id, class_id the last holds the values


def _add_unnamed_ids(files: Sequence[Fields], reserved: Collection[str]) -> None:
    """Give the files without ids a column whose values show that it holds them, as by recurring in another file."""
    suspects = {file: name for file in files if not set(file.ids) - {ROW_NAMES} and (name := _suspect(file, reserved))}
    if not suspects:
        return
    candidates = {file: file.ids[-1] for file in files if file.ids} | suspects
    values = {file: set(as_texts(file.by_name[name])) for file, name in candidates.items()}
    for file, name in suspects.items():
        others = [other for other in candidates if other is not file]
        shared = max((len(values[file] & values[other]) for other in others), default=0) / len(values[file])
        namesake = any(candidates[other] == name for other in others)
        enough_rows = len(values[file]) > 10
        unlike = enough_rows and _unlike_the_rest(file, name)
        if (
            shared == 1
            or (shared > 0.5 and enough_rows and (unlike or namesake))
            or (unlike and file.by_name[name].dtype == object)
            or (enough_rows and _counting_columns(file) == [name])
        ):
            file.ids.append(name)
        elif unlike and file in files[:-1]:
            raise ValueError(
                f"column {name!r} of {file.path} has a different whole number in each row, unlike the others; if it "
                f"holds ids, pass --id {name!r}, and if it holds predictions, --no-id"
            )


def _suspect(file: Fields, reserved: Collection[str]) -> str | None:
    """Return the first or the last column, if it has nearly as many different values as rows and no fractions."""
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
    """Tell whether each other column has fractions, repeats its values, or has numbers beside this one's words."""
    rest = [column for other, column in file.by_name.items() if other not in (name, ROW_NAMES)]
    words = file.by_name[name].dtype == object
    return all(
        _has_fractions(column) or (words and column.dtype != object) or _share_distinct(column) <= 0.5
        for column in rest
    )


def _counting_columns(file: Fields) -> list[str]:
    return [name for name, column in file.by_name.items() if name != ROW_NAMES and _counts(column)]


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


def match_rows(files: Sequence[Fields]) -> str:
    """Set the ``order`` that puts each file's rows as those of the last, and say what they are matched by."""
    keys = _choose_keys(files)
    indexes = {file: _index(file, names) for file, names in keys.items()}
    if len({file.path for file in indexes}) < 2:
        return "position"
    without_ids = [file for file in files if file not in indexes]
    *others, reference = indexes
    for file in others:
        if indexes[file].equals(indexes[reference]):
            continue
        _check_same_ids(file, indexes[file], reference, indexes[reference])
        if without_ids:
            raise ValueError(
                f"{file.path} and {reference.path} have their ids in different orders, but {without_ids[0].path} has "
                "no ids to match them with; add them there, or name their column with --id"
            )
        file.order = indexes[file].get_indexer(indexes[reference])
    return "position" if without_ids else " and ".join(map(repr, keys[reference]))


def _choose_keys(files: Sequence[Fields]) -> dict[Fields, list[str]]:
    """Choose the ids to match by, for the files that have any: those that all share by name, or else one of each."""
    named = {file: {plain_name(name): name for name in file.ids if name != ROW_NAMES} for file in files if file.ids}
    sets = [set(own) for own in named.values() if own]
    shared = set.intersection(*sets) if sets else set()
    shared = shared - _POSITIONS or shared
    keys = {}
    for file, own in named.items():
        most_distinct = max(own.values() or file.ids, key=lambda name: _share_distinct(file.by_name[name]))
        keys[file] = [own[name] for name in sorted(shared) if own] or [most_distinct]

    def is_default(file: Fields) -> bool:
        column = file.by_name[keys[file][0]]
        return keys[file] in ([ROW_NAMES], ["index"]) and _counts(column) and column[0] in (0, 1)

    # The 0, 1, 2, ... that pandas writes by default are no ids beside others that are not a shuffle of them.
    if any(map(is_default, keys)) and len({frozenset(as_texts(file.by_name[keys[file][0]])) for file in keys}) > 1:
        return {file: names for file, names in keys.items() if not is_default(file)}
    return keys


def plain_name(name: str) -> str:
    """Spell a name in lower case, without what separates its words."""
    return "".join(words_of(name))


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


def _check_same_ids(file: Fields, index: Any, reference: Fields, wanted: Any) -> None:
    faults = []
    if len(lacking := wanted[~wanted.isin(index)]):
        faults.append(f"lacks {_listing(lacking)} of {reference.path}")
    if len(extra := index[~index.isin(wanted)]):
        faults.append(f"has {_listing(extra)} that {reference.path} lacks")
    if faults:
        raise ValueError(f"{file.path} {', and '.join(faults)}; {_BY_POSITION}")


def _listing(ids: Any) -> str:
    return f"{len(ids):,} id(s) ({', '.join(map(str, ids[:10]))}{', ...' if len(ids) > 10 else ''})"
