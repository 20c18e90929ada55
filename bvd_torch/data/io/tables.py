"""``table`` and ``openml``, with the formats that other libraries read: Parquet, Excel and OpenML's."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..._utils import limits
from ..._utils.arguments import check_choice, check_int
from ..cells import MISSING, as_text, vote_decimal
from ..data import Data
from .arff import read_arff
from .arrays import reading_as, unpacked_size
from .delimited import TextOptions, read_delimited
from .selection import Names, Selection, as_data, listed, with_eval_sheet
from .sheet import POSITION, Grid, Sheet, as_categories, find_layout, make_sheet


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
    """Read a CSV, TSV or ARFF file, gzipped or not, or a Parquet or Excel file. ``describe()`` says how it was read.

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
        return read_parquet(file)
    if _suffix(file) in (".xlsx", ".xlsm", ".xls"):
        _warn_of_unused(file, separator=options.separator, encoding=options.encoding)
        return read_excel(file, sheet, name, options)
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
    """Download the data set with this number on OpenML into ``root``, by scikit-learn. See ``table``."""
    found, default_targets = read_openml(check_int(id, "id"), root)
    target = default_targets if target is None else target
    selection = Selection(target, nominal, numeric, drop, clusters, drop_unlabelled, totals, MISSING, keep)
    return as_data(found, selection, pool=pool, seed=seed, task=task, out_of_bag=out_of_bag)


def _warn_of_unused(file: Path, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            warnings.warn(f"{name}= (--{name}) has no effect on a file of the format of {file}", stacklevel=4)


def read_parquet(path: Path) -> Sheet:
    import pandas as pd
    from pyarrow import parquet

    with reading_as(path, "Parquet"):
        described = parquet.read_metadata(path)
    cells = described.num_rows * described.num_columns
    limits.check_cells(cells, limits.CELLS, path)
    limits.check_memory(40 * cells, f"the {cells:,} cells of {path}", "use a part of it")
    with reading_as(path, "Parquet"):
        return Sheet(str(path), pd.read_parquet(path).reset_index(drop=True))


def read_excel(path: Path, sheet: str | int | None, name: str | None, options: TextOptions) -> Sheet:
    """Read a sheet of an Excel file.

    Numbers that are stored as text may have decimal commas. The others are then spelt so too.
    """
    rows = _read_cells(path, sheet)
    decimal = options.decimal or vote_decimal(cell for row in rows for cell in row if isinstance(cell, str)) or "."
    grid = Grid(str(path), [], [])
    for line, row in enumerate(rows, 1):
        cells = [as_text(cell).replace(".", decimal) if isinstance(cell, float) else as_text(cell) for cell in row]
        if any(cells):
            grid.rows.append(cells)
            grid.lines.append(line)
    layout = find_layout(grid, name, options.header, decimal, options.missing)
    columns = np.array(grid.rows[layout.body :], dtype=object).T
    return make_sheet(layout, list(map(as_categories, columns)), decimal, grid.lines[layout.body :].__getitem__)[0]


def _read_cells(path: Path, sheet: str | int | None) -> list[tuple[Any, ...]]:
    import pandas as pd

    if (unpacked := unpacked_size(path)) > limits.TEXT_BYTES:
        raise ValueError(f"{path} unpacks to {limits.size(unpacked)}, above the limit of 1 GiB; save it as Parquet")
    with reading_as(path, "Excel"):
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    names = [name for name, frame in sheets.items() if frame.size]
    chosen = [name for at, name in enumerate(sheets) if sheet == at or str(sheet).casefold() == name.casefold()]
    chosen = names if sheet is None else chosen
    if len(chosen) != 1:
        raise ValueError(f"{path} has cells in the sheets {names}; choose one with sheet= (--sheet)")
    return list(sheets[chosen[0]].fillna("").itertuples(index=False, name=None))


def read_openml(id: int, root: str | os.PathLike[str] | None) -> tuple[Sheet, list[str]]:
    """Read the data set, and the names of its default targets."""
    source = f"OpenML's data set {id}"
    try:
        frame, targets = _fetch(id, None if root is None else os.fspath(root), source)
    except OSError as error:
        raise OSError(
            f"could not download {source} ({error}). Get its ARFF file from "
            f"https://www.openml.org/d/{id} and read it with datasets.table"
        ) from error
    kinds = [dtype.kind for dtype in frame.dtypes]
    declared = {at: "numeric" if kind == "f" else "integer" for at, kind in enumerate(kinds) if kind in "fiu"}
    return Sheet(source, frame.reset_index(drop=True), declared=declared), targets


def _fetch(id: int, root: str | None, source: str) -> tuple[Any, list[str]]:
    import pandas as pd
    from sklearn.datasets import fetch_openml

    try:
        found = fetch_openml(data_id=id, data_home=root, as_frame=True)
        return found.frame, found.target_names
    except ValueError as error:
        if "sparse" not in str(error).lower():
            raise
    # The target is read as one more column: as a target, scikit-learn leaves its zeros uninitialised.
    found = fetch_openml(data_id=id, data_home=root, as_frame=False, target_column=None)
    cells = found.data.shape[0] * found.data.shape[1]
    limits.check_memory(40 * cells, f"the {cells:,} cells of {source}, which is sparse,", "choose a smaller one")
    frame = pd.DataFrame(found.data.toarray(), columns=found.feature_names)
    for name, levels in found.categories.items():
        frame[name] = pd.Categorical.from_codes(frame[name].fillna(-1).astype(int), levels)
    return frame, [name for name in found.details.get("default_target_attribute", "").split(",") if name]
