"""The data frame of a sweep's comparison. Importing this module loads pandas."""

from __future__ import annotations

from typing import Any

from ..results.terms_frame import TermsFrame
from .comparison import COLUMNS, of_comparison
from .rows import NAMES, Row
from .tables import NOTEBOOK_ROWS, as_html

_RESULTS = ("term", *COLUMNS, *NAMES)


class ComparisonFrame(TermsFrame):
    """A data frame that a notebook shows with ± and whole caveats. Frames derived from it are plain ones."""

    def _repr_html_(self) -> Any:
        names = [name for name in self.columns if name not in ("caveat", "failure")]
        axes = names[: -len(_RESULTS)]
        if self.empty or tuple(names[len(axes) :]) != _RESULTS:  # it was changed in place
            return super()._repr_html_()
        rows = [Row({name: row[name] for name in axes}, row, row.get("failure")) for row in self.to_dict("records")]
        return as_html(of_comparison(rows, **self.attrs), NOTEBOOK_ROWS)
