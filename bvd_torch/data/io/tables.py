"""``table`` and ``openml``."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..._utils.arguments import check_choice, check_int
from ..cells import MISSING
from ..data import Data
from . import formats
from .arff import read_arff
from .delimited import TextOptions, read_delimited
from .eval_files import with_eval_sheet
from .selection import Names, Selection, as_data, listed
from .sheet import POSITION, Sheet


def table(
    path: str | os.PathLike[str],
    target: Names | None = None,
    *,
    pool: int | None = None,
    seed: int = 0,
    task: str | None = None,
    nominal: Names = (),
    numeric: Names = (),
    drop: Names = (),
    keep: Names = (),
    drop_unlabelled: bool = False,
    clusters: str | int | None = None,
    out_of_bag: bool = False,
    eval_sets: Mapping[str, str | os.PathLike[str]] | None = None,
    totals: bool | None = None,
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
        numeric: columns to take as numbers, without their unit, as in ``181 mm``.
        drop: columns to leave out of the inputs. A run in memory still has them, in ``Run.columns``.
        keep: columns to store with a run. By default a stored run holds none of the table's cells.
        drop_unlabelled: leave out the rows without a target, which are otherwise refused.
        clusters: the column, such as a patient's id, that says which rows belong together. It is no input.
        out_of_bag: in place of a split, put all rows in the pool, as ``Data.out_of_bag`` does.
        eval_sets: by name, further files with the same columns to evaluate at; see ``Run.on``.
        missing: the cells that mean a missing value, in any letter case. An empty one always does.
        totals: whether the table has a row of totals, which is left out; for where the file does not show it.
        header, separator, decimal, encoding, sheet: for where the file does not show them.
    """
    marks = ("", *map(str, listed(missing)))
    if decimal is not None:
        check_choice(decimal, "decimal", (".", ","))
    options = TextOptions(header, separator, decimal, encoding, marks)
    found = _read_sheet(Path(path).expanduser(), target, options, sheet)
    if target is None and _suffix(Path(path)) == ".arff":
        target = -1
    selection = Selection(target, nominal, numeric, drop, clusters, drop_unlabelled, totals, marks, keep)
    data = as_data(found, selection, pool=pool, seed=seed, task=task, out_of_bag=out_of_bag)
    for name, other in (eval_sets or {}).items():
        data = with_eval_sheet(data, name, _read_sheet(Path(other).expanduser(), target, options, sheet), selection)
    return data


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _read_sheet(file: Path, target: Names | None, options: TextOptions, sheet: str | int | None) -> Sheet:
    name = next((name for name in listed(target) if isinstance(name, str) and not POSITION.fullmatch(name)), None)
    layout = {"header": options.header, "separator": options.separator, "decimal": options.decimal}
    if _suffix(file) == ".arff":
        _warn_of_unused(file, **layout, sheet=sheet)
        return read_arff(file, options.encoding)
    if _suffix(file) in (".parquet", ".pq"):
        _warn_of_unused(file, **layout, encoding=options.encoding, sheet=sheet)
        return formats.read_parquet(file)
    if _suffix(file) in (".xlsx", ".xlsm", ".xls"):
        _warn_of_unused(file, separator=options.separator, encoding=options.encoding)
        return formats.read_excel(file, sheet, name, options)
    _warn_of_unused(file, sheet=sheet)
    return read_delimited(file, name, options)


def openml(
    id: int,
    *,
    target: Names | None = None,
    pool: int | None = None,
    seed: int = 0,
    task: str | None = None,
    nominal: Names = (),
    numeric: Names = (),
    drop: Names = (),
    keep: Names = (),
    drop_unlabelled: bool = False,
    clusters: str | int | None = None,
    out_of_bag: bool = False,
    totals: bool | None = None,
    root: str | os.PathLike[str] | None = None,
) -> Data:
    """The data set with this number on OpenML, downloaded by scikit-learn into ``root``. See ``table``."""
    found, default_targets = formats.read_openml(check_int(id, "id"), root)
    target = default_targets if target is None else target
    selection = Selection(target, nominal, numeric, drop, clusters, drop_unlabelled, totals, MISSING, keep)
    return as_data(found, selection, pool=pool, seed=seed, task=task, out_of_bag=out_of_bag)


def _warn_of_unused(file: Path, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            warnings.warn(f"{name}= (--{name}) has no effect on a file of the format of {file}", stacklevel=4)
