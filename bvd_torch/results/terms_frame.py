"""The data frame of terms. Importing this module loads pandas."""

from __future__ import annotations

from html import escape
from typing import Any

import pandas as pd

_NOISE = "The noise is 0, or is included in the bias, so its columns are not shown."


class TermsFrame(pd.DataFrame):  # type: ignore[misc]
    """A data frame that is shown without a noise of 0, and with a note in place of the names that all rows share.

    Programs can read every column, and frames derived from it are plain ones.
    """

    def _without_noise(self) -> Any:
        noiseless = "noise" in self and not self["noise"].any()
        return self.drop(columns=["noise", "noise_stderr"] if noiseless else [], errors="ignore")

    def _shown(self) -> tuple[Any, list[str]]:
        """Return the columns to show, as a plain frame, and the notes below them."""
        table = self._without_noise()
        shared = [
            name for name in ("decomposition", "estimator", "scope") if name in self and self[name].nunique() == 1
        ]
        said = "; ".join(f"{name}: {value}" for name in shared if (value := self[name].dropna().iloc[0]))
        return table.drop(columns=shared), [said] * bool(said) + [_NOISE] * (table.shape != self.shape)

    def __repr__(self) -> str:
        table, notes = self._shown()
        with pd.option_context("display.max_columns", 20):  # a terminal would otherwise hide the terms
            return "\n".join([repr(table), *notes])

    def _repr_html_(self) -> Any:
        table, notes = self._shown()
        page = table._repr_html_()
        return page and page + "".join(f"<p>{escape(note)}</p>" for note in notes)
