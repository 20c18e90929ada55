"""A table as a file holds it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

POSITION = re.compile(r"-?\d+")
NO_HEADER = "no header: the columns are numbered from 0"


@dataclass(frozen=True)
class Sheet:
    """A data frame whose index numbers the file's rows of data from 0, and what is known of their origin."""

    source: str
    frame: Any
    line_of: Callable[[int], int] | None = None  # from a row's number to its line
    decimal: str = "."
    notes: tuple[str, ...] = ()  # on what was left out or assumed
    typed: bool = True  # or else a category column is just text
    declared: Mapping[int, str] = field(default_factory=dict)  # the types that the file gives its columns
    row_names: Any = None  # the unnamed first column that pandas and R write
    reread: Callable[[Collection[int]], Sheet] | None = None

    def where(self, position: int) -> str:
        row = int(self.frame.index[position])
        return f"{f'row {row + 1}' if self.line_of is None else f'line {self.line_of(row)}'} of {self.source}"

    def with_text(self, positions: Collection[int]) -> Sheet:
        """With these columns as they are spelt in the file, where they were parsed as numbers."""
        dtypes = self.frame.dtypes.tolist()
        parsed = [position for position in positions if dtypes[position].kind == "f"]
        return self.reread(parsed) if parsed and self.reread else self

    def find(self, name: str | int) -> int:
        """A column by name, then by name in any letter case, then by position."""
        names = [str(column) for column in self.frame.columns]
        for fold in (str, lambda text: text.strip().casefold()) if isinstance(name, str) else ():
            found = [position for position, column in enumerate(names) if fold(column) == fold(name)]
            if len(found) > 1:
                raise ValueError(f"{self.source} has columns named {name!r} at positions {found}; give the position")
            if found:
                return found[0]
        if POSITION.fullmatch(str(name)) and -len(names) <= int(name) < len(names):
            return int(name) % len(names)
        raise ValueError(f"{self.source} has no column {name!r}; {self.show_columns()}")

    def show_columns(self) -> str:
        names = list(self.frame.columns)
        more = f" and {len(names) - 30} more" if len(names) > 30 else ""
        advice = ", as it has no header; give a position, such as -1 for the last" if NO_HEADER in self.notes else ""
        return f"its columns are {names[:30]}{more}{advice}"
