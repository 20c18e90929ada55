"""A run's decompositions: which apply, what each is given, and the sources of variance."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .._utils.arguments import check_choice
from ..decompose import compute, display
from ..decompose.spec import LossSpec, Predictions, all_losses, get_loss
from ..decompose.stats.groups import Crossing
from ..decompose.stats.intervals import TOO_NARROW
from ..decompose.stats.jackknife import NoErrorBar
from ..decompose.terms import TERMS, Decomposition
from ..plans import FACTORS
from . import calibration
from .record import check_known_outputs

if TYPE_CHECKING:
    from pandas import DataFrame

_MOST_TO_PRINT = 2**27


def applicable_losses(run: Predictions) -> tuple[str, ...]:
    """Name the losses that apply to the run. The first is its default."""
    if run.output == "scores":
        return ("zero_one",)
    specs = sorted(all_losses(), key=lambda spec: spec.default_for != run.output)
    return tuple(spec.name for spec in specs if spec.why_not(run) is None)


def loss_of(run: Predictions, decomposition: Any) -> LossSpec:
    return get_loss(applicable_losses(run)[0] if decomposition is None else decomposition)


def decompose(run: Predictions, decomposition: Any, *, calibrated: bool = False, **options: Any) -> Decomposition:
    """Apply a tensor function to the run's outputs. ``options`` replace what the run would pass."""
    spec = loss_of(run, decomposition)
    if calibrated:
        run = calibration.calibrated(run)
    votes_alone = spec.name == "zero_one" and not options.get("soft")
    if not votes_alone and options.get("from_logits") is None:
        check_known_outputs(run)
    if reason := spec.why_not(run):
        raise ValueError(reason)
    predictions, known = spec.from_run(run, options)
    shared = {"groups": run.groups, "clusters": run.clusters, "mask": run.mask, "ignore_index": run.ignore_index}
    return compute.decompose(spec, predictions, scope=run.scope, **shared | known | options)


def source_variances(run: Predictions, decomposition: Any) -> dict[str, float]:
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


def variance_sources(run: Predictions, decomposition: Any) -> DataFrame:
    import pandas as pd

    variances = source_variances(run, decomposition)
    frame = pd.DataFrame({"source": list(variances), "variance": list(variances.values())})
    return frame.assign(share=frame["variance"] / frame["variance"].sum(), scope=run.scope)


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
    return display.html_table(title, rows, ["± is one standard error", *notes])


def _notebook_row(run: Predictions, name: str) -> tuple[list[str], list[str]]:
    try:
        terms = decompose(run, name)
    except ValueError as refusal:
        return [""] * len(TERMS), [str(refusal)]
    cells = [f"{getattr(terms, term):.4g}" if term != "noise" or terms.noise_known else "" for term in TERMS]
    try:
        errors = terms.stderr
    except NoErrorBar as refusal:
        return cells, [*terms._remarks(), str(refusal)]
    for at, term in enumerate(TERMS):
        cells[at] += f" ± {error:.2g}" if (error := getattr(errors, term)) else ""
    return cells, terms._remarks() + [TOO_NARROW] * errors.too_narrow
