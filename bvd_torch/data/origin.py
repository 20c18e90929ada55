"""Where the points came from, so that results can be joined back to the caller's table."""

from __future__ import annotations

import io
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .columns import is_frame
from .features import count_rows


@dataclass(frozen=True, eq=False)
class Origin:
    """Each point's row in the array or table that it was taken from, and for a table its raw columns.

    A run in memory has all of those columns. A stored one has only those in ``keep``.
    """

    row_numbers: Tensor | None = None
    frame: Any = None
    keep: tuple[str, ...] = ()

    @classmethod
    def of(cls, x: Any) -> Origin:
        """Number the rows of ``x``. A data frame is kept, with an index other than 0, 1, 2, ... as a column."""
        numbers = torch.arange(count_rows(x), device="cpu")
        if not is_frame(x):
            return cls(numbers)
        import pandas as pd

        return cls(numbers, x.reset_index(drop=x.index.equals(pd.RangeIndex(len(x))), allow_duplicates=True))

    def take(self, rows: np.ndarray) -> Origin:
        assert self.row_numbers is not None
        frame = None if self.frame is None else self.frame.iloc[rows].reset_index(drop=True)
        return Origin(self.row_numbers[rows], frame, self.keep)

    def keeping(self, names: Any) -> Origin:
        """Return a copy that stores the columns of these names, which must exist."""
        names = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        keep = tuple(dict.fromkeys(map(str, names)))
        if keep and self.frame is None:
            raise ValueError(f"keep={list(keep)} names the columns of a table to store, but x is no data frame")
        for name in keep:
            if name not in (known := _distinct(self.frame.columns)):
                raise ValueError(f"keep names the column {name!r}, but the table has {known!r:.300}")
        return replace(self, keep=keep)

    @property
    def kept(self) -> Any:
        """The raw columns that a stored run holds, or None."""
        kept = [name in self.keep for name in _distinct(self.frame.columns)] if self.frame is not None else []
        return self.frame.loc[:, kept] if any(kept) else None

    @cached_property
    def packed(self) -> Tensor | None:
        """The raw columns as the bytes of a Parquet file, which is how a run holds them."""
        if self.frame is None:
            return None
        import pandas as pd

        names = _distinct(self.frame.columns)
        columns = pd.DataFrame(dict(zip(names, (_storable(column) for _, column in self.frame.items()), strict=True)))
        columns.attrs = {"keep": [name for name in self.keep if name in names]}
        return _pack(columns)


def unpack_columns(packed: Tensor) -> Any:
    columns = _unpack(packed)
    columns.attrs = {}
    return columns


def kept_columns(packed: Tensor | None) -> Tensor | None:
    """Return the part of the packed columns that the user asked to store, if any."""
    keep = None if packed is None else _unpack(packed, []).attrs.get("keep")
    return _pack(_unpack(packed, keep)) if packed is not None and keep else None


def _pack(columns: Any) -> Tensor:
    return torch.from_numpy(np.frombuffer(columns.to_parquet(index=False, compression="zstd"), np.uint8).copy())


def _unpack(packed: Tensor, names: list[str] | None = None) -> Any:
    import pandas as pd

    return pd.read_parquet(io.BytesIO(packed.numpy().tobytes()), columns=names)


def _storable(column: Any) -> Any:
    """Turn a column into text, as for intervals, unless it holds numbers, truth values or times."""
    import pandas as pd

    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    column = column.infer_objects()
    values = column.cat.categories if column.dtype == "category" else column
    if values.dtype.kind in "biufmM" or pd.api.types.infer_dtype(values) in ("string", "boolean", "date"):
        return column
    return column.astype(object).map(str, na_action="ignore").astype("string")


def _distinct(names: Any) -> list[str]:
    """Spell the names as text, with underscores after those that repeat."""
    found: dict[str, None] = {}
    for name in map(str, names):
        while name in found:
            name += "_"
        found[name] = None
    return list(found)
