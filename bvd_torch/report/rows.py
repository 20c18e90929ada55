"""Runs on a grid as rows of values, which tables and figures are made from."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, product
from typing import Any

from .._utils.arguments import check_choice
from ..data.eval_sets import MAIN
from ..decompose.prepared import GIVEN_POOL
from ..decompose.spec import get_loss
from ..decompose.terms import Decomposition
from ..results.analysis import with_error_bars
from ..results.run import Entry, Run

RUN_AXES = ("epoch", "step", "eval_set")  # axes that lie within one run
NAMES = ("decomposition", "estimator", "scope")  # the values by which a row says what its terms are

Values = Mapping[str, Any]


@dataclass(frozen=True)
class Row:
    """A row holds the values at a grid point, and at a ``place`` along ``RUN_AXES``. A failed one has none."""

    point: Values
    values: Values
    failure: str | None = None
    place: Values = field(default_factory=dict)


def collect(entries: Iterable[Entry], compute: Callable[[Run], Iterable[Values]], most: int | None = None) -> list[Row]:
    """Gather what ``compute`` gives at each grid point, checkpoint and evaluation set, or the first ``most`` rows.

    One run is in memory at a time.
    """
    return with_run_axes(list(islice((row for entry in entries for row in rows_at(entry, compute)), most)))


def rows_at(entry: Entry, compute: Callable[[Run], Iterable[Values]]) -> Iterator[Row]:
    """Yield the rows of one grid point."""
    if entry.load is None:
        yield Row(entry.point, {}, entry.failure)
        return
    run = entry.load()
    for place in places_in(run):
        for values in compute(view_of(run, place)):
            yield Row(entry.point, values, entry.failure, place)


def places_in(run: Run) -> Iterator[dict[str, Any]]:
    """Yield the run's checkpoints, each with the evaluation sets that it has. An axis that it lacks is left out."""
    unit, stops = ("step", run.steps) if run.steps else ("epoch", run.epochs)
    axes = {name: values for name, values in ((unit, stops), ("eval_set", run.eval_sets)) if values}
    added_later = [name for name, own in run._evaluations.items() if stops and own.checkpoint_outputs is None]
    for values in product(*axes.values()):
        place = dict(zip(axes, values, strict=True))
        if place.get("eval_set") not in added_later or place[unit] == stops[-1]:
            yield place


def view_of(run: Run, place: Values) -> Run:
    """Return the run at a checkpoint and on an evaluation set, where ``place`` names them."""
    unit, other = ("step", "epoch") if run.steps else ("epoch", "step")
    if other in place:
        raise ValueError(f"the run has no checkpoints by {other}" + f"; pass {unit}=" * bool(run.epochs))
    if unit in place:
        run = run.at(place[unit])
    return run.on(place["eval_set"]) if "eval_set" in place else run


def with_run_axes(rows: Sequence[Row]) -> list[Row]:
    """Add to each row's grid point those of ``RUN_AXES`` that any run has."""
    axes = [name for name in RUN_AXES if any(name in row.place for row in rows)]
    names = set_apart(rows[0].point, axes)

    def point_of(row: Row) -> Values:
        place = {"eval_set": MAIN, **row.place} if row.values else row.place
        return {names[name]: value for name, value in row.point.items()} | {name: place.get(name) for name in axes}

    return [replace(row, point=point_of(row)) for row in rows]


def set_apart(names: Iterable[str], taken: Sequence[str]) -> dict[str, str]:
    """Map each axis to its column's name, which has the prefix ``grid_`` where its own is taken."""
    columns = {name: name for name in names}
    for name in columns:
        while columns[name] in taken or (columns[name] != name and columns[name] in columns):
            columns[name] = f"grid_{columns[name]}"
    return columns


def axes_of(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """List each axis's values, in the order in which they come."""
    return {name: list(dict.fromkeys(row.point[name] for row in rows)) for name in rows[0].point}


def select(rows: Sequence[Row], where: Values) -> list[Row]:
    """Keep the rows at which each axis in ``where`` has the given value, or one in the given list."""
    axes = axes_of(rows)
    for name, given in where.items():
        check_choice(name, "an axis in where", list(axes))
        wanted = given if isinstance(given, list) else [given]
        if not wanted or any(value not in axes[name] for value in wanted):
            raise ValueError(f"where asks for {name}={given!r}, but its values are {axes[name]}")
        kept = [*wanted, None] if name in RUN_AXES else wanted  # a run without that axis, or a failed one, stays
        rows = [row for row in rows if row.point[name] in kept]
    if not rows:
        raise ValueError(f"no grid point has all the values in where={where}")
    return list(rows)


def choose_terms(
    rows: Sequence[Row], terms: Sequence[str] | None, known: Sequence[str], default: Sequence[str] | None = None
) -> list[str]:
    """Check the caller's choice among ``known``. For None, take ``default`` or else all, less a noise of 0."""
    if terms is None:
        return [term for term in default or known if term != "noise" or has_noise(rows)]
    chosen = [terms] if isinstance(terms, str) else list(dict.fromkeys(terms))
    if not chosen:
        raise ValueError(f"terms must name at least one of {list(known)}")
    for term in chosen:
        check_choice(term, "each of terms", known)
    return chosen


def has_noise(rows: Sequence[Row]) -> bool:
    return any(abs(row.values.get("noise", 0)) > 1e-6 for row in rows)


def results(run: Run, decomposition: Any, *, level: float | None = None, **options: Any) -> dict[str, Any]:
    """Return one run's row of a table, with the bounds of its intervals if there is a ``level``."""
    terms = run.decompose(decomposition, **options)
    row = with_error_bars(terms, level) | names_of(terms, decomposition, options)
    row.update(parameters=run.parameters, members=run.members, train_error=run.train_error.mean().item())
    if terms.left_out:
        left_out = f"points with too few members are left out: {terms.left_out}"
        row["caveat"] = "; ".join(filter(None, [row["caveat"], left_out]))
    return row


def names_of(terms: Decomposition, decomposition: Any, options: Values) -> dict[str, Any]:
    """Say what the terms are: the ``NAMES``, and for a caption the loss's ``title`` and ``variant``."""
    loss = get_loss(decomposition).name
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

    def labels(points: list[Values], names: list[str]) -> dict[str, None]:
        return dict.fromkeys(show_point({name: point[name] for name in names}) for point in points)

    for name in list(axes):
        fewer = [other for other in axes if other != name]
        if not labels(given, fewer).keys() & labels(others, fewer).keys():
            axes = fewer
    return f"{GIVEN_POOL} at {'; '.join(labels(given, axes))}"


class Setting(str):
    """A setting is a value that names its own axes, such as ``"mixup = 0.4"``."""


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def show(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def show_point(point: Values) -> str:
    """Write a grid point as in ``width = 4, lr = 0.1``."""
    return ", ".join(
        value if isinstance(value, Setting) else f"{name} = {show(value)}" for name, value in point.items()
    )
