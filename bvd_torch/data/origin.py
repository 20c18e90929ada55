"""Where the points came from, so that results can be joined back to the caller's table."""

from __future__ import annotations

import io
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Origin:
    """Each point's row in the array or table that it was taken from, and for a table its raw columns."""

    row_numbers: Tensor | None = None
    frame: Any = None

    @cached_property
    def packed(self) -> Tensor | None:
        """The raw columns as the bytes of a Parquet file, which is how a run holds them."""
        if self.frame is None:
            return None
        import pandas as pd

        names = _distinct(map(str, self.frame.columns))
        columns = pd.DataFrame(dict(zip(names, (_storable(column) for _, column in self.frame.items()), strict=True)))
        content = columns.to_parquet(index=False, compression="zstd")
        return torch.from_numpy(np.frombuffer(content, np.uint8).copy())


def origin_of(frame: Any, rows: np.ndarray | None = None) -> Origin:
    """For some ``rows`` of a frame, or all. An index other than 0, 1, 2, ... becomes a column too."""
    import pandas as pd

    rows = np.arange(len(frame)) if rows is None else rows
    counted = frame.index.equals(pd.RangeIndex(len(frame)))
    return Origin(torch.from_numpy(rows), frame.iloc[rows].reset_index(drop=counted, allow_duplicates=True))


def unpack_columns(packed: Tensor) -> Any:
    import pandas as pd

    return pd.read_parquet(io.BytesIO(packed.numpy().tobytes()))


def _storable(column: Any) -> Any:
    """Numbers, truth values, times and text stay what they are. Anything else, such as intervals, becomes text."""
    import pandas as pd

    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    column = column.infer_objects()
    values = column.cat.categories if column.dtype == "category" else column
    if values.dtype.kind in "biufmM" or pd.api.types.infer_dtype(values) in ("string", "boolean", "date"):
        return column
    return column.astype(object).map(str, na_action="ignore").astype("string")


def _distinct(names: Any) -> list[str]:
    found: dict[str, None] = {}
    for name in names:
        while name in found:
            name += "_"
        found[name] = None
    return list(found)
