"""Runs on a grid as rows of values, which tables and figures are made from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._utils.arguments import check_choice
from ..decompose.stats.intervals import TOO_NARROW
from ..decompose.stats.jackknife import NoErrorBar
from ..decompose.terms import TERMS
from ..results.entry import Entry
from ..results.run import Run

RUN_AXES = ("epoch", "eval_set")  # axes that lie within one run


@dataclass(frozen=True)
class Row:
    """``point`` includes ``epoch`` if any run has checkpoints. A failed point has no values."""

    point: Mapping[str, Any]
    values: Mapping[str, Any]
    failure: str | None


def collect(entries: Sequence[Entry], compute: Callable[[Run], Iterable[Mapping[str, Any]]]) -> list[Row]:
    """The rows that ``compute`` gives at each point and checkpoint. One run is in memory at a time."""
    found: list[tuple[Entry, float | None, Mapping[str, Any]]] = []
    for entry in entries:
        if entry.load is None:
            found.append((entry, None, {}))
            continue
        run = entry.load()
        for epoch in run.epochs or (None,):
            found += [(entry, epoch, values) for values in compute(run if epoch is None else run.at(epoch))]
    if all(epoch is None for _, epoch, _ in found):
        return [Row(entry.point, values, entry.failure) for entry, _, values in found]
    names = set_apart(entries[0].point, ["epoch"])
    return [
        Row({names[name]: value for name, value in entry.point.items()} | {"epoch": epoch}, values, entry.failure)
        for entry, epoch, values in found
    ]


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
        rows = [row for row in rows if row.point[name] in wanted]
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

    ``caveat`` says why there are no error bars, or that they are too narrow.
    """
    terms = run.decompose(decomposition, **options)
    row = {"parameters": run.parameters, "members": run.members, "train_error": run.train_error.mean().item()}
    row |= terms.as_dict()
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
    return row | ({"caveat": TOO_NARROW} if errors.too_narrow else {})
