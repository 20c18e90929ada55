"""The formats of tables: which reader a file gets, and those that other libraries read, Parquet, Excel and OpenML's."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from ..._utils import limits
from ..cells import as_text, vote_decimal
from .arff import read_arff
from .arrays import reading_as, unpacked_size
from .delimited import TextOptions, read_delimited
from .sheet import Sheet, find_layout


def read_sheet(path: Path, name: str | None, options: TextOptions, sheet: str | int | None) -> Sheet:
    """Read a table in the format of its suffix. ``name`` is that of a column, which shows the header."""

    def warn_of_unused(*unused: str) -> None:
        for option in unused:
            if (vars(options) | {"sheet": sheet})[option] is not None:
                warnings.warn(f"{option}= (--{option}) has no effect on a file of the format of {path}", stacklevel=4)

    suffix = suffix_of(path)
    if suffix == ".arff":
        warn_of_unused("header", "separator", "decimal", "sheet")
        return read_arff(path, options.encoding)
    if suffix in (".parquet", ".pq"):
        warn_of_unused("header", "separator", "decimal", "encoding", "sheet")
        return _read_parquet(path)
    if suffix in (".xlsx", ".xlsm", ".xls"):
        warn_of_unused("separator", "encoding")
        return _read_excel(path, name, options, sheet)
    warn_of_unused("sheet")
    return read_delimited(path, name, options)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_parquet(path: Path) -> Sheet:
    import pandas as pd
    from pyarrow import parquet

    with reading_as(path, "Parquet"):
        described = parquet.read_metadata(path)
    cells = described.num_rows * described.num_columns
    limits.check_cells(cells, limits.CELLS, path)
    limits.check_memory(40 * cells, f"the {cells:,} cells of {path}", "use a part of it")
    with reading_as(path, "Parquet"):
        return Sheet(str(path), pd.read_parquet(path).reset_index(drop=True))


def _read_excel(path: Path, name: str | None, options: TextOptions, sheet: str | int | None) -> Sheet:
    """Read a sheet as text. Where numbers that are stored as text have decimal commas, the others get them too."""
    cells = _read_cells(path, sheet)
    decimal = options.decimal or vote_decimal(cell for row in cells for cell in row if isinstance(cell, str)) or "."

    def spell(cell: Any) -> str:
        return as_text(cell).replace(".", decimal) if isinstance(cell, float) else as_text(cell)

    rows = [(line, texts) for line, row in enumerate(cells, 1) if any(texts := list(map(spell, row)))]
    layout = find_layout(str(path), rows, name, options.header, decimal, options.missing)
    lines, body = zip(*layout.body, strict=True)
    return layout.make_sheet(list(np.array(body, dtype=object).T), lines, decimal)


def _read_cells(path: Path, sheet: str | int | None) -> list[tuple[Any, ...]]:
    import pandas as pd

    if (unpacked := unpacked_size(path)) > limits.TEXT_BYTES:
        raise ValueError(f"{path} unpacks to {limits.size(unpacked)}, above the limit of 1 GiB; save it as Parquet")
    with reading_as(path, "an Excel workbook (text must have another suffix, such as .csv)"):
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    names = [name for name, frame in sheets.items() if frame.size]
    chosen = [name for at, name in enumerate(sheets) if sheet == at or str(sheet).casefold() == name.casefold()]
    chosen = names if sheet is None else chosen
    if len(chosen) != 1:
        raise ValueError(f"{path} has cells in the sheets {names}; choose one with sheet= (--sheet)")
    return list(sheets[chosen[0]].fillna("").itertuples(index=False, name=None))


def read_openml(id: int, root: str | None) -> tuple[Sheet, list[str]]:
    """Download a data set, and return it with the names of its default targets."""
    source = f"OpenML's data set {id}"
    try:
        frame, targets = _fetch(id, root, source)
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
