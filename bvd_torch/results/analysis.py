"""A run's decompositions: which apply, what each is given, their sources of variance, and their terms as tables."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .._utils.arguments import check_choice
from ..decompose import call
from ..decompose.spec import LossSpec, Predictions, all_losses, get_loss
from ..decompose.stats.groups import Crossing
from ..decompose.stats.intervals import TOO_NARROW, Estimated
from ..decompose.stats.jackknife import NoErrorBar
from ..decompose.terms import TERMS, Decomposition, html_table
from ..plans import FACTORS
from .calibration import with_temperatures
from .record import Record, check_known_outputs

if TYPE_CHECKING:
    from pandas import DataFrame

_MOST_TO_PRINT = 2**27  # outputs; a larger run would take too long to print with advice


def applicable_losses(run: Predictions) -> tuple[str, ...]:
    """Name the losses that apply to the run. The first is its default."""
    if run.output == "scores":
        return ("zero_one",)
    specs = sorted(all_losses(), key=lambda spec: spec.default_for != run.output)
    return tuple(spec.name for spec in specs if spec.why_not(run) is None)


def loss_of(run: Predictions, decomposition: Any) -> LossSpec:
    """Look up the named loss, or for None the run's default."""
    return get_loss(applicable_losses(run)[0] if decomposition is None else decomposition)


def decompose(run: Predictions, decomposition: Any, *, calibrated: bool = False, **options: Any) -> Decomposition:
    """Apply a tensor function to the run's outputs. ``options`` replace what the run would pass."""
    spec = loss_of(run, decomposition)
    if calibrated:
        run = with_temperatures(run)
    votes_alone = spec.name == "zero_one" and not options.get("soft")
    if not votes_alone and options.get("from_logits") is None:
        check_known_outputs(run)
    if reason := spec.why_not(run):
        raise ValueError(reason)
    predictions, known = spec.from_run(run, options)
    shared = {"groups": run.groups, "clusters": run.clusters, "mask": run.mask, "ignore_index": run.ignore_index}
    return call.decompose(spec, predictions, scope=run.scope, **shared | known | options)


def source_variances(run: Predictions, decomposition: Any) -> dict[str, float]:
    """Estimate the variance from each factor of a crossed plan, and from each of their interactions."""
    crossing = run.groups
    if not isinstance(crossing, Crossing):
        raise ValueError(f"sources of variance need the plan Crossed, but this run's is {run.plan or 'not known'}")
    quadratic = [spec.name for spec in all_losses() if spec.quadratic]
    check_choice(loss_of(run, decomposition).name, "the decomposition for sources of variance", quadratic)
    return {
        " × ".join(FACTORS[factor] for factor in source): float(
            decompose(run, decomposition, groups=replace(crossing, source=source)).variance
        )
        for source in crossing.sources()
    }


def variance_sources(run: Record, decomposition: str | None = None) -> DataFrame:
    """List each source's unbiased ``variance`` and ``share`` under a ``Crossed`` plan. They sum to the variance.

    As in the other analyses, the default decomposition is the first of ``losses``.
    """
    import pandas as pd

    variances = source_variances(run._predictions, decomposition)
    frame = pd.DataFrame({"source": list(variances), "variance": list(variances.values())})
    return frame.assign(share=frame["variance"] / frame["variance"].sum(), scope=run.scope)


def with_error_bars(terms: Estimated, level: float | None = None) -> dict[str, Any]:
    """Return each term and its ``_stderr`` by name and, with a ``level``, the ``_low`` and ``_high`` of its interval.

    ``caveat`` is empty, or says why there are no error bars, or that they are too narrow.
    """
    row: dict[str, Any] = terms.as_dict()
    try:
        errors = terms.stderr
    except NoErrorBar as refusal:
        return row | {"caveat": str(refusal)}
    row |= {f"{name}_stderr": float(getattr(errors, name)) for name in TERMS}
    if level is not None:
        bounds = terms.interval(level)
        for name in TERMS:
            row[f"{name}_low"], row[f"{name}_high"] = getattr(bounds, name)
        row["too_narrow"] = bounds.too_narrow
    return row | {"caveat": TOO_NARROW if errors.too_narrow else ""}


def terms_frame(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> DataFrame:
    """Make a data frame of ``columns``, NaN where a row lacks one, and of any row's ``caveat`` and ``failure``."""
    from .terms_frame import TermsFrame

    cells = {column: [row.get(column, math.nan) for row in rows] for column in columns}
    for remark in ("caveat", "failure"):
        if remark not in cells and any(row.get(remark) for row in rows):
            cells[remark] = [row.get(remark) or "" for row in rows]
    return TermsFrame(cells)


def advice(run: Predictions) -> str | None:
    """Say what would narrow the intervals of the default loss most, unless that would make printing slow."""
    if run.outputs.numel() > _MOST_TO_PRINT:
        return None
    try:
        remedy = decompose(run, None).narrowed_by()
    except ValueError:  # there are no terms, or no error bars
        return None
    remedy = "a larger pool" if run.mask is not None and remedy == "more points" else remedy
    return f"{remedy} would narrow the intervals most"


def notebook_table(run: Predictions, description: str) -> str:
    """Show each loss's terms and standard errors. ``description`` is a title, and then a note on each line."""
    title, *notes = map(str.strip, description.splitlines())
    rows = [["", *TERMS]]
    remarks: dict[str, list[str]] = {}
    for name in applicable_losses(run):
        cells, found = _notebook_row(run, name)
        rows.append([name, *cells])
        for remark in found:
            remarks.setdefault(remark, []).append(name)
    notes += [f"{', '.join(names)}: {remark}" for remark, names in remarks.items() if remark != run.scope]
    if not any(row[-1] for row in rows[1:]):
        rows = [row[:-1] for row in rows]
    return html_table(title, rows, ["± is one standard error", *notes])


def _notebook_row(run: Predictions, loss: str) -> tuple[list[str], list[str]]:
    """Return one loss's cells, and the remarks on them."""
    try:
        terms = decompose(run, loss)
    except ValueError as refusal:
        return [""] * len(TERMS), [str(refusal)]
    row = with_error_bars(terms)
    cells = []
    for term in TERMS:
        value = f"{row[term]:.4g}" if term != "noise" or terms.noise_known else ""
        cells.append(f"{value} ± {error:.2g}" if (error := row.get(f"{term}_stderr")) else value)
    return cells, list(filter(None, [*terms._remarks(), row["caveat"]]))
