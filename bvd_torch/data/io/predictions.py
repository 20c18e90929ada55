"""Predictions and targets that other programs saved."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..._utils import limits
from ..cells import MISSING, as_number
from . import arrays
from .layout import Sheet, lay_out
from .text import read_delimited

_TEXT = (".csv", ".tsv", ".txt")
_PREDICTIONS = ("predictions", "outputs", "logits", "preds")
_TARGETS = ("target", "targets", "labels", "y", "y_eval", "y_true")
_ROW_NAMES = ("id", "index", "point", "row")


@dataclass(frozen=True)
class Options:
    """For CSV files; see ``datasets.table``."""

    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None


def read_predictions(path: Path, key: str | None, options: Options, *, skip: Path) -> np.ndarray:
    """``(members, points[, outputs])``, from one file or from a folder with one for each member but ``skip``."""
    if not path.is_dir():
        if _is_text(path):
            return _read_cells(path, None, options).T
        return _choose(path, key, _PREDICTIONS, "--key")
    files = [file for file in path.iterdir() if _is_text(file) or file.suffix.lower() in arrays.KINDS]
    files = [file for file in files if not file.name.startswith(".") and file.resolve() != skip.resolve()]
    files.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))
    if len({file.suffix.lower() for file in files}) != 1:
        names = [file.name for file in files[:8]]
        raise ValueError(f"{path} must hold a file for each member, all of one kind, but of such files it has {names}")
    limits.check_memory(3 * sum(map(arrays.unpacked_size, files)), f"reading {path}", "use an accumulator")
    members = [_one(file, key, _PREDICTIONS, "--key", options) for file in files]
    for file, member in zip(files, members, strict=True):
        if member.shape != members[0].shape or member.ndim not in (1, 2):
            raise ValueError(
                f"members must all be (points,) or (points, outputs), but {file} has shape {member.shape} and "
                f"{files[0]} has {members[0].shape}"
            )
    return np.stack(members)


def read_target(path: Path, key: str | None, options: Options) -> np.ndarray:
    return _one(path, key, _TARGETS, "--target-key", options)


def _one(path: Path, key: str | None, usual: tuple[str, ...], flag: str, options: Options) -> np.ndarray:
    values = _read_cells(path, key, options) if _is_text(path) else _choose(path, key, usual, flag)
    return values[:, 0] if values.shape[1:] == (1,) else values


def _is_text(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_TEXT)


def _choose(path: Path, key: str | None, usual: tuple[str, ...], flag: str) -> np.ndarray:
    if path.suffix.lower() not in arrays.KINDS:
        path.stat()
        raise ValueError(f"{path} must end in one of {', '.join([*arrays.KINDS, *_TEXT])}")
    found = arrays.read_arrays(path)
    names = [name for name in found if name.lower() in usual] if key is None else [key] * (key in found)
    names = list(found) if key is None and len(found) == 1 else names
    if len(names) != 1:
        raise ValueError(f"{path} holds the arrays {list(found)[:20]}; choose one with {flag}")
    return found[names[0]]


def _read_cells(path: Path, column: str | None, options: Options) -> np.ndarray:
    """``(rows, columns)`` of integers, floats or words."""
    import pandas as pd

    grid = read_delimited(path, options.separator, options.encoding)
    sheet = lay_out(grid, column, options.header, options.decimal, MISSING)
    names = [name.casefold() for name in sheet.frame.columns]
    if column is not None and names.count(column.casefold()) != 1:
        raise ValueError(f"{path} must have one column {column!r}, but has {list(sheet.frame.columns)[:20]}")
    kept = [name == column.casefold() if column else name not in _ROW_NAMES or len(names) == 1 for name in names]
    cells = sheet.frame.to_numpy()[:, kept]
    codes, distinct = pd.factorize(cells.ravel())
    codes, numbers = codes.reshape(cells.shape), [as_number(text, sheet.decimal) for text in distinct]
    words = np.array([number is None for number in numbers])[codes]
    absent = np.isin([text.casefold() for text in distinct], [mark.casefold() for mark in MISSING])[codes]
    _refuse(sheet, cells, absent, "every cell needs a value")
    if words.mean() > 0.5:
        return cells
    _refuse(sheet, cells, words, "the cells are numbers")
    values = np.array(numbers)[codes]
    if (
        len(values) > 10
        and values.shape[1] > 1
        and (np.diff(values[:, 0]) == 1).all()
        and (np.diff(values[:, 1]) != 1).any()
    ):
        raise ValueError(f"the first column of {path} counts the rows; remove it, or give it the header 'id'")
    return values.astype(np.int64) if (values == values.round()).all() and np.abs(values).max() < 2**53 else values


def _refuse(sheet: Sheet, cells: np.ndarray, wrong: np.ndarray, rule: str) -> None:
    for row, column in np.argwhere(wrong)[:1]:
        raise ValueError(f"{rule}, but {sheet.where(row)} holds {cells[row, column]!r}")
