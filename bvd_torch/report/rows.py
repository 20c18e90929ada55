"""Runs on a grid as rows of values, which tables and figures are made from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

from .._utils.arguments import check_choice
from ..data.eval_sets import MAIN
from ..decompose.stats.intervals import TOO_NARROW
from ..decompose.stats.jackknife import NoErrorBar
from ..decompose.terms import TERMS
from ..results.entry import Entry
from ..results.run import Run

RUN_AXES = ("epoch", "eval_set")  # axes that lie within one run


@dataclass(frozen=True)
class Row:
    """``point`` includes those of ``RUN_AXES`` that any run has. A failed grid point has no values."""

    point: Mapping[str, Any]
    values: Mapping[str, Any]
    failure: str | None


def collect(
    entries: Sequence[Entry], compute: Callable[[Run], Iterable[Mapping[str, Any]]], most: int | None = None
) -> list[Row]:
    """The rows that ``compute`` gives at each grid point, checkpoint and evaluation set, or the first ``most``.

    One run is in memory at a time.
    """

    def rows() -> Iterator[tuple[Row, Mapping[str, Any]]]:
        for entry in entries:
            if entry.load is None:
                yield Row(entry.point, {}, entry.failure), {}
                continue
            run = entry.load()
            for place in places_in(run):
                for values in compute(view_of(run, place)):
                    yield Row(entry.point, values, entry.failure), place

    return with_run_axes(list(islice(rows(), most)))


def places_in(run: Run) -> list[dict[str, Any]]:
    """Each combination of the run's checkpoints and evaluation sets. An axis that it lacks is left out."""
    axes = {name: values for name, values in zip(RUN_AXES, (run.epochs, run.eval_sets), strict=True) if values}
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def view_of(run: Run, place: Mapping[str, Any]) -> Run:
    if "eval_set" in place:
        run = run.on(place["eval_set"])
    return run.at(place["epoch"]) if "epoch" in place else run


def with_run_axes(found: Sequence[tuple[Row, Mapping[str, Any]]]) -> list[Row]:
    """Each row's place within its run joins its grid point."""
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
    """The rows at which each axis in ``where`` has the given value, or one in the given list."""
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
    """Each axis's name, with the prefix ``grid_`` where it is taken."""
    columns = {name: name for name in names}
    for name in columns:
        while columns[name] in taken or (columns[name] != name and columns[name] in columns):
            columns[name] = f"grid_{columns[name]}"
    return columns


def results(run: Run, decomposition: Any, *, level: float | None = None, **options: Any) -> dict[str, Any]:
    """The terms with their standard errors, and with their bounds if there is a ``level``.

    ``caveat`` says why there are no error bars, that they are too narrow, or that points were left out.
    """
    terms = run.decompose(decomposition, **options)
    row: dict[str, Any] = {"parameters": run.parameters, "members": run.members}
    row["train_error"] = run.train_error.mean().item()
    row |= terms.as_dict()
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
