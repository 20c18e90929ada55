"""Every grid point's difference from a baseline."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from .._utils.arguments import check_choice
from ..data.eval_sets import MAIN
from ..decompose import Decomposition, compare
from ..decompose.prepared import GIVEN_POOL
from ..decompose.spec import get_loss
from ..decompose.stats.intervals import check_level, holm
from ..decompose.stats.jackknife import NoErrorBar
from ..decompose.terms import TERMS
from ..results.run import Run
from .rows import (
    NAMES,
    RUN_AXES,
    Entry,
    Row,
    caption,
    check_terms,
    choose_terms,
    names_of,
    places_in,
    show_point,
    view_of,
    with_run_axes,
)
from .tables import Display, display, frame, with_error

if TYPE_CHECKING:
    from pandas import DataFrame

COLUMNS = ("difference", "stderr", "low", "high", "p_value", "p_holm")
Found = tuple[Row, Mapping[str, Any]]


def compare_rows(
    entries: Sequence[Entry], decomposition: Any, baseline: Mapping[str, Any], level: float, **options: Any
) -> list[Row]:
    """Make a row for all but the baselines, with each term's difference, ``term_stderr`` and the other ``COLUMNS``.

    An axis that ``baseline`` does not name stays as it is, so there may be several baselines. One of them and one
    other run are in memory at a time.
    """
    on_grid, in_run = _split_baseline(entries, baseline)
    check_level(level)

    def decompose(run: Run) -> Decomposition:
        return run.decompose(decomposition, **options)

    def difference(before: Decomposition, after: Decomposition) -> dict[str, Any]:
        names = names_of(after, get_loss(decomposition).name, options)
        if before.scope != after.scope:
            names["scope"] = GIVEN_POOL if GIVEN_POOL in (before.scope, after.scope) else ""
        return _difference(before, after, level) | names

    groups: dict[tuple[Any, ...], list[int]] = {}
    for index, entry in enumerate(entries):
        groups.setdefault(tuple(value for name, value in entry.point.items() if name not in on_grid), []).append(index)
    by_entry: dict[int, list[Found]] = {}
    for indices in groups.values():
        group = [entries[index] for index in indices]
        reference = next((entry for entry in group if on_grid.items() <= entry.point.items()), None)
        by_entry.update(zip(indices, _compare_group(group, reference, in_run, decompose, difference), strict=True))
    found = [item for index in sorted(by_entry) for item in by_entry[index]]
    if not found:
        raise ValueError(f"the sweep has nothing to compare with {show_point(baseline)}")
    return with_run_axes(found)


def _split_baseline(entries: Sequence[Entry], baseline: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a baseline into its values on the grid and those within a run."""
    on_grid = {name: value for name, value in baseline.items() if name in entries[0].point}
    for name in baseline:
        check_choice(name, "an axis in baseline", list(dict.fromkeys([*entries[0].point, *RUN_AXES])))
    for name, value in on_grid.items():
        values = list(dict.fromkeys(entry.point[name] for entry in entries))
        if value not in values:
            raise ValueError(f"the baseline has {name}={value!r}, but the values of {name} are {values}")
    return on_grid, {name: value for name, value in baseline.items() if name not in on_grid}


def _compare_group(
    group: Sequence[Entry],
    reference: Entry | None,
    in_run: Mapping[str, Any],
    decompose: Callable[[Run], Decomposition],
    difference: Callable[[Decomposition, Decomposition], dict[str, Any]],
) -> Iterator[list[Found]]:
    """Yield the rows of each entry, all of which share the baseline ``reference``."""
    if reference is None or reference.load is None:
        reason = "the sweep has no baseline here" if reference is None else f"the baseline failed: {reference.failure}"
        for entry in group:
            yield [] if entry is reference and not in_run else [(Row(entry.point, {}, entry.failure or reason), {})]
        return
    base = reference.load()
    view_of(base, in_run)  # refuses a checkpoint or an evaluation set that the baseline lacks

    @cache
    def base_terms(**place: Any) -> Decomposition:
        return decompose(view_of(base, place))

    for entry in group:
        if entry.load is None:
            yield [(Row(entry.point, {}, entry.failure), {})]
            continue
        run = base if entry is reference else entry.load()
        rows: list[Found] = []
        for place in places_in(run):
            counterpart = {**place, **in_run}
            if not base.epochs:  # then every checkpoint is compared with its only result
                counterpart = {name: value for name, value in counterpart.items() if name == "eval_set"}
            if entry is reference and counterpart == place:
                continue
            if lacking := _lacking(base, counterpart):
                rows.append((Row(entry.point, {}, f"the baseline has no {show_point(lacking)}"), place))
                continue
            terms = decompose(view_of(run, place))
            try:
                values = difference(base_terms(**counterpart), terms)
            except ValueError as error:
                raise ValueError(f"{show_point({**entry.point, **place})} and its baseline: {error}") from error
            rows.append((Row(entry.point, values, entry.failure), place))
        yield rows


def _lacking(run: Run, place: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a place that the run does not have."""
    places = [{"eval_set": MAIN, **own} for own in places_in(run)]
    if any(place.items() <= own.items() for own in places):
        return {}
    return {name: value for name, value in place.items() if all(own.get(name) != value for own in places)} or {**place}


def _difference(before: Decomposition, after: Decomposition, level: float) -> dict[str, Any]:
    difference = compare(before, after)
    values: dict[str, Any] = {term: float(getattr(difference, term)) for term in TERMS}
    caveats = difference.caveats
    with suppress(NoErrorBar):  # the caveats say why
        errors = difference.stderr
        bounds = difference.interval(level)
        p_values = difference.p_value
        values["too_narrow"] = errors.too_narrow
        for term in TERMS:
            values[f"{term}_stderr"] = float(getattr(errors, term))
            values[f"{term}_low"], values[f"{term}_high"] = getattr(bounds, term)
            values[f"{term}_p_value"] = float(getattr(p_values, term))
    return values | ({"caveat": "; ".join(caveats)} if caveats else {})


def with_holm(rows: Sequence[Row]) -> list[Row]:
    """Add Holm's adjusted p-values. The tests of one term, over all rows, form a family."""
    adjusted = {term: holm([row.values.get(f"{term}_p_value", math.nan) for row in rows]) for term in TERMS}
    return [
        Row(row.point, {**row.values, **{f"{term}_p_holm": adjusted[term][index] for term in TERMS}}, row.failure)
        if row.values
        else row
        for index, row in enumerate(rows)
    ]


def terms_of(rows: Sequence[Row], terms: Sequence[str] | None) -> list[str]:
    return choose_terms(rows, None, train_error=False) if terms is None else check_terms(terms, TERMS)


def by_term(rows: Sequence[Row], terms: Sequence[str]) -> list[Row]:
    """Make a row for each term of each row, with ``term`` and the ``COLUMNS``."""
    long = []
    for row in rows:
        for term in terms:
            values = {**row.values, "term": term, "difference": row.values.get(term, math.nan)}
            values |= {column: row.values.get(f"{term}_{column}", math.nan) for column in COLUMNS[1:]}
            long.append(Row(row.point, values, row.failure))
    return long


def table(rows: Sequence[Row]) -> DataFrame:
    """Make a data frame of the rows of ``by_term``."""
    return frame(rows, ("term", *COLUMNS, *NAMES))


def of_comparison(rows: Sequence[Row], baseline: Mapping[str, Any], level: float, title: str | None = None) -> Display:
    """Lay out the rows of ``by_term`` for people. ``title`` replaces their own caption."""
    values = [row.values for row in rows]
    columns = {
        "term": [row["term"] for row in values],
        "difference": [with_error(row["difference"], row["stderr"]) for row in values],
        f"{100 * level:g}% interval": [
            "" if math.isnan(row["low"]) else f"[{row['low']:.3g}, {row['high']:.3g}]" for row in values
        ],
        "p": [_show_p(row["p_value"]) for row in values],
        "p (Holm)": [_show_p(row["p_holm"]) for row in values],
    }
    note = (
        f"Each row minus the baseline, {show_point(baseline)}. Holm's adjustment is over the rows of one term; "
        "the intervals are not adjusted."
    )
    return display(rows, columns, [caption(rows) if title is None else title, note])


def _show_p(p: float) -> str:
    if math.isnan(p):
        return ""
    return "< 0.0001" if p < 1e-4 else f"{p:.2g}"
