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
        columns = self.frame.set_axis(_distinct(map(str, self.frame.columns)), axis=1)
        # Parquet has no column of mixed types.
        mixed = {name: "string" for name, column in columns.items() if _is_mixed(column)}
        content = columns.astype(mixed).to_parquet(index=False, compression="zstd")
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


def _is_mixed(column: Any) -> bool:
    from pandas.api.types import infer_dtype

    values = column.cat.categories if column.dtype == "category" else column
    return values.dtype == object and infer_dtype(values) not in ("string", "boolean", "date", "floating")


def _distinct(names: Any) -> list[str]:
    found: dict[str, None] = {}
    for name in names:
        while name in found:
            name += "_"
        found[name] = None
    return list(found)
