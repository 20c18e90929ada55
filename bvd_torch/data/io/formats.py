"""Parquet, Excel and OpenML."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from ..._utils import limits
from ..cells import as_text
from ..numerals import vote_decimal
from .arrays import reading_as, unpacked_size
from .delimited import TextOptions
from .layout import Grid, as_categories, find_layout, make_sheet
from .sheet import Sheet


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
    """Numbers that are stored as text may have decimal commas. The others are then spelt so too."""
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
    """The data set, and the names of its default targets."""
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
