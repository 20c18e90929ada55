"""Runs on a grid as rows of values, which tables and figures are made from, and their values as text."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any
from unicodedata import east_asian_width

from .._utils.arguments import check_choice
from ..data.eval_sets import MAIN
from ..decompose.prepared import GIVEN_POOL
from ..decompose.spec import get_loss
from ..decompose.stats.intervals import TOO_NARROW
from ..decompose.stats.jackknife import NoErrorBar
from ..decompose.terms import TERMS, Decomposition
from ..results.run import Entry, Run


class Setting(str):
    """A value that names its own axes, such as ``"mixup = 0.4"``."""


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def show(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def show_point(point: Mapping[str, Any]) -> str:
    return ", ".join(
        value if isinstance(value, Setting) else f"{name} = {show(value)}" for name, value in point.items()
    )


def wrapped(text: str, width: int = 28) -> str:
    """Break a label into lines, but never at the equals sign between a name and its value."""
    return textwrap.fill(text.replace(" = ", "\0=\0"), width, break_long_words=False).replace("\0", " ")


def letters(text: str) -> int:
    """Measure a text's width, in which a Chinese or Japanese character counts twice."""
    return sum(2 if east_asian_width(character) in "WF" else 1 for character in text)


def plain(text: str) -> str:
    """Escape dollar signs, between which matplotlib would read a formula."""
    return text.replace("$", r"\$")


RUN_AXES = ("epoch", "step", "eval_set")  # axes that lie within one run
NAMES = ("decomposition", "estimator", "scope")  # the values by which a row says what its terms are


@dataclass(frozen=True)
class Row:
    """``point`` includes those of ``RUN_AXES`` that any run has. A failed grid point has no values."""

    point: Mapping[str, Any]
    values: Mapping[str, Any]
    failure: str | None


def collect(
    entries: Sequence[Entry], compute: Callable[[Run], Iterable[Mapping[str, Any]]], most: int | None = None
) -> list[Row]:
    """Gather what ``compute`` gives at each grid point, checkpoint and evaluation set, or the first ``most`` rows.

    One run is in memory at a time.
    """
    return with_run_axes(list(islice((found for entry in entries for found in rows_at(entry, compute)), most)))


def rows_at(
    entry: Entry, compute: Callable[[Run], Iterable[Mapping[str, Any]]]
) -> Iterator[tuple[Row, Mapping[str, Any]]]:
    """Yield the rows of one grid point, each with its place within the run."""
    if entry.load is None:
        yield Row(entry.point, {}, entry.failure), {}
        return
    run = entry.load()
    for place in places_in(run):
        for values in compute(view_of(run, place)):
            yield Row(entry.point, values, entry.failure), place


def places_in(run: Run) -> list[dict[str, Any]]:
    """List the run's checkpoints, each with the evaluation sets that it has. An axis that the run lacks is left out."""
    unit, stops = ("step", run.steps) if run.steps else ("epoch", run.epochs)
    axes = {name: values for name, values in ((unit, stops), ("eval_set", run.eval_sets)) if values}
    places = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    late = [name for name, own in run._evaluations.items() if stops and own.checkpoint_outputs is None]
    return [place for place in places if place.get("eval_set") not in late or place[unit] == stops[-1]]


def view_of(run: Run, place: Mapping[str, Any]) -> Run:
    """Return the run at a checkpoint and on an evaluation set, where ``place`` names them."""
    unit, other = ("step", "epoch") if run.steps else ("epoch", "step")
    if other in place:
        raise ValueError(f"the run has no checkpoints by {other}" + f"; pass {unit}=" * bool(run.epochs))
    if unit in place:
        run = run.at(place[unit])
    return run.on(place["eval_set"]) if "eval_set" in place else run


def with_run_axes(found: Sequence[tuple[Row, Mapping[str, Any]]]) -> list[Row]:
    """Add each row's place within its run to its grid point."""
    axes = [name for name in RUN_AXES if any(name in place for _, place in found)]
    names = set_apart(found[0][0].point, axes)
    rows = []
    for row, place in found:
        point = {names[name]: value for name, value in row.point.items()}
        own = {"eval_set": MAIN, **place} if row.values else place
        rows.append(Row(point | {name: own.get(name) for name in axes}, row.values, row.failure))
    return rows


def axes_of(rows: Sequence[Row]) -> dict[str, list[Any]]:
    return {name: list(dict.fromkeys(row.point[name] for row in rows)) for name in rows[0].point}


def select(rows: Sequence[Row], where: Mapping[str, Any] | None) -> list[Row]:
    """Keep the rows at which each axis in ``where`` has the given value, or one in the given list."""
    axes = axes_of(rows)
    for name, given in (where or {}).items():
        check_choice(name, "an axis in where", list(axes))
        wanted = given if isinstance(given, list) else [given]
        if not wanted or any(value not in axes[name] for value in wanted):
            raise ValueError(f"where asks for {name}={given!r}, but its values are {axes[name]}")
        kept = [*wanted, None] if name in RUN_AXES else wanted  # a run without that axis, or a failed one, stays
        rows = [row for row in rows if row.point[name] in kept]
    if not rows:
        raise ValueError(f"no grid point has {where}")
    return list(rows)


def set_apart(names: Iterable[str], taken: Sequence[str]) -> dict[str, str]:
    """Map each axis to its column's name, which has the prefix ``grid_`` where its own is taken."""
    columns = {name: name for name in names}
    for name in columns:
        while columns[name] in taken or (columns[name] != name and columns[name] in columns):
            columns[name] = f"grid_{columns[name]}"
    return columns


def results(run: Run, decomposition: Any, *, level: float | None = None, **options: Any) -> dict[str, Any]:
    """Return the terms with their standard errors, and with their bounds if there is a ``level``.

    ``caveat`` says why there are no error bars, that they are too narrow, or that points were left out.
    """
    terms = run.decompose(decomposition, **options)
    row: dict[str, Any] = {"parameters": run.parameters, "members": run.members}
    row["train_error"] = run.train_error.mean().item()
    row |= terms.as_dict() | names_of(terms, get_loss(decomposition).name, options)
    caveats = [f"points with too few members are left out: {terms.left_out}"] if terms.left_out else []
    try:
        errors = terms.stderr
    except NoErrorBar as refusal:
        return row | {"caveat": "; ".join([str(refusal), *caveats])}
    row |= {f"{name}_stderr": float(getattr(errors, name)) for name in TERMS}
    if level is not None:
        bounds = terms.interval(level)
        for name in TERMS:
            row[f"{name}_low"], row[f"{name}_high"] = getattr(bounds, name)
        row["too_narrow"] = bounds.too_narrow
    if errors.too_narrow:
        caveats.insert(0, TOO_NARROW)
    return row | ({"caveat": "; ".join(caveats)} if caveats else {})


def names_of(terms: Decomposition, loss: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Say what the terms are: the ``NAMES``, and for a caption the loss's ``title`` and ``variant``."""
    variant = [options.get("definition"), *(name for name in ("soft", "calibrated") if options.get(name))]
    chosen = ", ".join(filter(None, variant))
    return {
        "decomposition": f"{loss} ({chosen})" if chosen else loss,
        "variant": chosen,
        "title": terms.title.partition(" (")[0],
        "estimator": terms.estimator,
        "scope": terms.scope or "",
    }


def caption(rows: Sequence[Row]) -> str:
    """Name the rows' loss and estimator, and what their terms are taken over."""
    finished = [row.values for row in rows if "estimator" in row.values]
    if not finished:
        return ""
    first = finished[0]
    loss = f"{first['title'].capitalize()} loss" + f" ({first['variant']})" * bool(first["variant"])
    estimators = " or ".join(dict.fromkeys(values["estimator"] for values in finished))
    scopes = {values["scope"] for values in finished}
    scope = scopes.pop() if len(scopes) == 1 else where_given_pool(rows)
    return ", ".join(filter(None, [loss, f"{estimators} estimate", scope])) + "."


def where_given_pool(rows: Sequence[Row]) -> str:
    """Say which rows have their terms given the pool, by the fewest axes that tell them from the others."""
    finished = [row for row in rows if "scope" in row.values]
    given = [row.point for row in finished if GIVEN_POOL in row.values["scope"]]
    others = [row.point for row in finished if GIVEN_POOL not in row.values["scope"]]
    if not given or not others:
        return GIVEN_POOL if given else ""
    axes = list(given[0])

    def labels(points: list[Mapping[str, Any]], names: list[str]) -> dict[str, None]:
        return dict.fromkeys(show_point({name: point[name] for name in names}) for point in points)

    for name in list(axes):
        fewer = [other for other in axes if other != name]
        if not labels(given, fewer).keys() & labels(others, fewer).keys():
            axes = fewer
    return f"{GIVEN_POOL} at {'; '.join(labels(given, axes))}"


_INTERPOLATION = 1e-3


def figure_rows(entries: Sequence[Entry], decomposition: Any, level: float | None, **options: Any) -> list[Row]:
    """Gather a table's rows with what figures need too: intervals, and how to read the training error."""

    def compute(run: Run) -> list[dict[str, Any]]:
        values = results(run, decomposition, level=level, **options)
        error_loss = get_loss("zero_one" if "zero_one" in run.losses else "squared")
        values["error_label"] = None if error_loss == get_loss(decomposition) else error_loss.label
        values["interpolates"] = interpolates(run)
        return [values]

    return collect(entries, compute)


def interpolates(run: Run) -> bool:
    """Tell whether the median member gets at most 0.1% of its labels wrong, or leaves 0.1% of their variance."""
    scale = 1.0 if "zero_one" in run.losses else _label_variance(run)
    return float(run.train_error.median()) <= _INTERPOLATION * scale


def _label_variance(run: Run) -> float:
    """Return the labels' variance in the units of the training error: summed over outputs, at one position."""
    labels = run.target.double().flatten() if run.target.ndim > 2 else run.target.double()
    if run.ignore_index is not None:
        labels = labels.masked_fill(labels == run.ignore_index, math.nan)
    return float((labels - labels.nanmean(0)).square().nanmean(0).nansum())


def train_error_label(rows: Sequence[Row]) -> str | None:
    """Name the training error's units, or return None where they are those of the terms."""
    labels = dict.fromkeys(row.values.get("error_label") for row in rows)
    return " or ".join(f"{label} in training" for label in labels if label) or None


def choose_terms(rows: Sequence[Row], terms: Sequence[str] | str | None, *, train_error: bool) -> list[str]:
    """Check the caller's choice of terms. By default the noise is left out where it is 0."""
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
