"""ARFF, Parquet and Excel."""

from __future__ import annotations

from pathlib import Path

from ..._utils import limits
from ..cells import as_text
from .arrays import reading_as, unpacked_size
from .layout import Sheet
from .text import Grid, read_text


def read_arff(path: Path, encoding: str | None) -> Sheet:
    import arff
    import pandas as pd

    # liac-arff takes only a space after a keyword, where Weka takes a tab too.
    lines = [line.strip() for line in read_text(path, encoding).splitlines()]
    lines = [" ".join(line.split(maxsplit=1)) if line.startswith("@") else line for line in lines]
    declared = sum(line[:10].lower() == "@attribute" for line in lines)
    limits.check_cells(declared * (len(lines) - declared), limits.TEXT_CELLS, path)  # sparse rows are filled in
    with reading_as(path, "ARFF"):
        # Its INTEGER would cut a fraction off, where Weka reads it as NUMERIC.
        content = arff.load(iter(_as_numeric(line) if line.startswith("@") else line for line in lines))
    frame = pd.DataFrame(content["data"], columns=[name for name, _ in content["attributes"]], dtype=object)
    kinds = {name: "category" if isinstance(kind, list) else kind for name, kind in content["attributes"]}
    types = {"category": "category", "STRING": object}
    return Sheet(str(path), frame.astype({name: types.get(kind, float) for name, kind in kinds.items()}))


def _as_numeric(line: str) -> str:
    return f"{line[:-7]}numeric" if line[:10].lower() == "@attribute" and line.lower().endswith("integer") else line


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


def read_excel(path: Path, sheet: str | int | None) -> Grid:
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
    grid = Grid(str(path), [], [])
    for line, row in enumerate(sheets[chosen[0]].fillna("").itertuples(index=False), 1):
        if any(cells := list(map(as_text, row))):
            grid.rows.append(cells)
            grid.lines.append(line)
    return grid
