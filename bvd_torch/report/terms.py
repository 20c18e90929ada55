"""Which terms a figure or a table shows, and in what units."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .._utils.arguments import check_choice
from ..decompose.spec import get_loss
from ..decompose.terms import TERMS
from ..results.run import Run
from .rows import Entry, Row, collect, results

_INTERPOLATION = 1e-3


def figure_rows(entries: Sequence[Entry], decomposition: Any, level: float | None, **options: Any) -> list[Row]:
    """A table's rows with what figures need too: intervals at ``level``, and how to read the training error."""

    def compute(run: Run) -> list[dict[str, Any]]:
        values = results(run, decomposition, level=level, **options)
        error_loss = get_loss("zero_one" if "zero_one" in run.losses else "squared")
        values["error_label"] = None if error_loss == get_loss(decomposition) else error_loss.label
        values["interpolates"] = interpolates(run)
        return [values]

    return collect(entries, compute)


def interpolates(run: Run) -> bool:
    """Whether the median member gets at most 0.1% of its labels wrong, or leaves 0.1% of their variance."""
    scale = 1.0 if "zero_one" in run.losses else _label_variance(run)
    return float(run.train_error.median()) <= _INTERPOLATION * scale


def _label_variance(run: Run) -> float:
    """In the units of the training error: summed over outputs, and for one position of a dense target."""
    labels = run.target.double().flatten() if run.target.ndim > 2 else run.target.double()
    if run.ignore_index is not None:
        labels = labels.masked_fill(labels == run.ignore_index, math.nan)
    return float((labels - labels.nanmean(0)).square().nanmean(0).nansum())


def train_error_label(rows: Sequence[Row]) -> str | None:
    """The training error's units, or None where they are those of the terms."""
    labels = dict.fromkeys(row.values.get("error_label") for row in rows)
    return " or ".join(f"{label} in training" for label in labels if label) or None


def choose_terms(rows: Sequence[Row], terms: Sequence[str] | str | None, *, train_error: bool) -> list[str]:
    """The caller's choice, checked. By default the noise is left out where it is 0."""
    if terms is None:
        noisy = any(abs(row.values.get("noise", 0)) > 1e-6 for row in rows)
        return [term for term in TERMS if noisy or term != "noise"] + (["train_error"] if train_error else [])
    return check_terms(terms, (*TERMS, "train_error"))


def check_terms(terms: Sequence[str] | str, known: Sequence[str]) -> list[str]:
    chosen = [terms] if isinstance(terms, str) else list(dict.fromkeys(terms))
    if not chosen:
        raise ValueError(f"terms must name at least one of {list(known)}")
    for term in chosen:
        check_choice(term, "each of terms", known)
    return chosen
