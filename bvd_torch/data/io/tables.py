"""``table`` and ``openml``: a sheet's columns become inputs and a target."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..._utils.arguments import check_choice, check_int
from ..cells import MISSING, Reading, read_column
from ..data import Data
from ..labels import task_of_numbers
from . import formats
from .layout import Sheet, lay_out
from .text import read_delimited

Names = str | int | Sequence[str | int]
_POSITION = re.compile(r"-?\d+")


def table(
    path: str | os.PathLike[str],
    target: Names | None = None,
    *,
    pool: int | None = None,
    seed: int = 0,
    task: str | None = None,
    nominal: Names = (),
    drop: Names = (),
    drop_unlabelled: bool = False,
    missing: str | Sequence[str] = MISSING,
    header: bool | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
) -> Data:
    """A CSV, TSV or ARFF file, gzipped or not, or a Parquet or Excel file. ``describe()`` says what was understood.

    Args:
        target: the column to predict, by name or by position from 0 (-1 is the last); several for a regression
            with several outputs. In ARFF it is the last by default.
        pool: the rows to draw training sets from, chosen by ``seed``; by default two thirds. The rest are the points.
        task: by default words and a few whole numbers are classes, and other numbers are regression.
        nominal: columns to take as nominal whatever they hold, or ``"all"``.
        drop: columns to leave out.
        drop_unlabelled: leave out the rows without a target, which are otherwise refused.
        missing: the cells that mean a missing value, in any letter case. An empty one always does.
        header, separator, decimal, encoding, sheet: for where the file does not show them.
    """
    file, marks = Path(path).expanduser(), ("", *_listed(missing))
    if decimal is not None:
        check_choice(decimal, "decimal", (".", ","))
    kind = Path(file.name.lower().removesuffix(".gz")).suffix
    if kind == ".arff":
        found, target = formats.read_arff(file, encoding), -1 if target is None else target
    elif kind in (".parquet", ".pq"):
        found = formats.read_parquet(file)
    else:
        excel = kind in (".xlsx", ".xlsm", ".xls")
        grid = formats.read_excel(file, sheet) if excel else read_delimited(file, separator, encoding)
        name = next((n for n in _listed(target) if isinstance(n, str) and not _POSITION.fullmatch(n)), None)
        found = lay_out(grid, name, header, decimal, marks)
    return _as_data(found, target, pool, seed, task, nominal, drop, drop_unlabelled, marks)


def openml(
    id: int,
    *,
    target: Names | None = None,
    pool: int | None = None,
    seed: int = 0,
    task: str | None = None,
    nominal: Names = (),
    drop: Names = (),
    drop_unlabelled: bool = False,
    root: str | os.PathLike[str] | None = None,
) -> Data:
    """The data set with this number on OpenML, downloaded by scikit-learn into ``root``. See ``table``."""
    from sklearn.datasets import fetch_openml

    try:
        found = fetch_openml(data_id=check_int(id, "id"), data_home=root and os.fspath(root), as_frame=True)
    except OSError as error:
        raise OSError(
            f"could not download OpenML's data set {id} ({error}). Get its ARFF file from "
            f"https://www.openml.org/d/{id} and read it with datasets.table"
        ) from error
    target = found.target_names or None if target is None else target
    sheet = Sheet(f"OpenML's data set {id}", found.frame)
    return _as_data(sheet, target, pool, seed, task, nominal, drop, drop_unlabelled, MISSING)


def _listed(names: Any) -> list[Any]:
    return [] if names is None else [names] if isinstance(names, str | int | np.integer) else list(names)


def _find(sheet: Sheet, name: str | int) -> int:
    """By name, then by name in any letter case, then by position."""
    names = [str(column) for column in sheet.frame.columns]
    for fold in (str, lambda text: text.strip().casefold()) if isinstance(name, str) else ():
        places = [place for place, column in enumerate(names) if fold(column) == fold(name)]
        if len(places) > 1:
            raise ValueError(f"{sheet.source} has columns named {name!r} at positions {places}; give the position")
        if places:
            return places[0]
    if _POSITION.fullmatch(str(name)) and -len(names) <= int(name) < len(names):
        return int(name) % len(names)
    raise ValueError(f"{sheet.source} has no column {name!r}; {_show_columns(sheet)}")


def _show_columns(sheet: Sheet) -> str:
    names = list(sheet.frame.columns)
    shown = f"its columns are {names[:30]}{f' and {len(names) - 30} more' * (len(names) > 30)}"
    numbered = any(note.startswith("no header") for note in sheet.notes)
    return shown + ", as it has no header; give a position, such as -1 for the last" * numbered


def _as_data(
    sheet: Sheet,
    target: Names | None,
    pool: int | None,
    seed: int,
    task: str | None,
    nominal: Names,
    drop: Names,
    drop_unlabelled: bool,
    missing: Sequence[str],
) -> Data:
    import pandas as pd

    frame = sheet.frame
    if frame.shape[1] < 2:
        raise ValueError(
            f"{sheet.source} has one column, but needs inputs and a target; if spaces or another mark separate "
            "its columns, give that as separator= (--separator)"
        )
    if len(frame) < 2:
        raise ValueError(f"{sheet.source} has {len(frame)} row(s), too few for a pool and points")
    if not _listed(target):
        raise ValueError(
            f"name the column of {sheet.source} to predict with target= (--target); {_show_columns(sheet)}"
        )
    targets, dropped = ([_find(sheet, name) for name in _listed(names)] for names in (target, drop))
    inputs = [place for place in range(frame.shape[1]) if place not in targets + dropped]
    everything = _listed(nominal) == ["all"] and "all" not in frame.columns
    declared = inputs if everything else [_find(sheet, name) for name in _listed(nominal)]
    reading = Reading(
        sheet.where,
        declare="list it in nominal= (--nominal)",
        drop="list it in drop= (--drop)",
        mark_missing="list it in missing= (--missing)",
        decimal=sheet.decimal,
        missing=missing,
    )

    def read(places: list[int], role: str) -> Any:
        columns = [
            read_column(frame.iloc[:, at], frame.columns[at], reading, nominal=at in declared, role=role)
            for at in places
        ]
        return pd.DataFrame(dict(enumerate(columns)), index=range(len(frame))).set_axis(frame.columns[places], axis=1)

    y, notes = read(targets, "target"), list(sheet.notes)
    labelled = y.notna().all(axis=1).to_numpy()
    if not labelled.all() and not (drop_unlabelled and labelled.any()):
        raise ValueError(
            f"every row needs a target, but {y.columns[0]!r} is missing at {sheet.where(int(labelled.argmin()))} "
            f"({(~labelled).sum()} row(s) in all). Leave them out with drop_unlabelled=True (--drop-unlabelled) or, "
            "if that cell is a class, say what is missing with missing= (--missing)"
        )
    notes += [f"left out {(~labelled).sum()} row(s) without a target"] * (not labelled.all())
    labels, task = _read_target(y[labelled], task)
    x = read(inputs, "input")[labelled]
    data = Data.split(x, labels, pool=2 * len(x) // 3 if pool is None else pool, seed=seed, task=task)
    return data._with(_notes=(f"target: {', '.join(map(repr, y.columns))}", *notes))


def _read_target(y: Any, task: str | None) -> tuple[Any, str]:
    words = [name for name, dtype in y.dtypes.items() if dtype == "category"]
    if words and (task == "regression" or y.shape[1] > 1):
        raise ValueError(f"a regression needs numbers, but the target {words[0]!r} is nominal")
    if y.shape[1] > 1:
        return y.to_numpy(), task or "regression"
    values = y.iloc[:, 0].to_numpy(dtype=object if words else float)
    choice = "task='classification' or 'regression' (--task)"
    task = task or ("classification" if words else task_of_numbers(values, f"the target {y.columns[0]!r}", choice))
    integers = task == "classification" and not words and (values == values.round()).all()
    return values.astype(np.int64) if integers else values, task
