"""A sheet's columns become inputs, a target and clusters, or a further evaluation set."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..cells import Reading, UnusableColumn, check_not_row_numbers, read_column, refuse_columns
from ..columns import encode, gather, join_columns
from ..data import Data
from ..labels import task_of_numbers
from ..origin import Origin
from ..splitting import read_clusters, split_rows
from .sheet import Sheet
from .totals import remove_totals

Names = str | int | Sequence[str | int]
_SAY_TASK = "task='classification' or 'regression' (--task)"


@dataclass(frozen=True)
class Selection:
    """The arguments of ``datasets.table`` that choose rows and columns."""

    target: Names | None
    nominal: Names
    numeric: Names
    drop: Names
    clusters: str | int | None
    drop_unlabelled: bool
    totals: bool | None
    missing: Sequence[str]
    keep: Names


def listed(names: Any) -> list[Any]:
    return [] if names is None else [names] if isinstance(names, str | int | np.integer) else list(names)


def as_data(
    sheet: Sheet, selection: Selection, *, pool: int | None, seed: int, task: str | None, out_of_bag: bool
) -> Data:
    _check_shape(sheet, selection)
    if out_of_bag and pool is not None:
        raise ValueError(f"pool={pool} cannot apply with out_of_bag, which puts every row in the pool")

    def find(names: Any) -> list[int]:
        return [sheet.find(name) for name in listed(names)]

    names = sheet.frame.columns
    targets = find(selection.target)
    others = {*targets, *find(selection.drop), *find(selection.clusters)}
    inputs = [position for position in range(len(names)) if position not in others]
    everything = listed(selection.nominal) == ["all"] and "all" not in names
    nominal = inputs if everything else find(selection.nominal)
    numeric = find(selection.numeric)
    if both := [names[position] for position in numeric if position in nominal and not everything]:
        raise ValueError(f"column {both[0]!r} cannot be both nominal and numeric")
    nominal = [position for position in nominal if position not in numeric]
    sheet = remove_totals(sheet.with_text(nominal), selection.totals)

    columns, y, rows = read_sheet_columns(sheet, selection, targets, inputs, set(nominal), set(numeric))
    if not inputs:
        raise ValueError(f"{sheet.source} has no columns left as inputs; {sheet.show_columns()}")
    notes = [f"target: {', '.join(map(repr, y.columns))}", *sheet.notes]
    if len(rows) < len(y):
        notes.append(f"left out {len(y) - len(rows)} row(s) without a target")
    labels, task = _read_target(y.iloc[rows], task, sheet.declared.get(targets[0]))
    clusters = (
        None if selection.clusters is None else read_cluster_column(sheet, selection.clusters, rows, selection.missing)
    )

    first = rest = np.arange(len(rows))
    if not out_of_bag:
        pool = 2 * len(rows) // 3 if pool is None else pool
        first, rest = split_rows(len(rows), pool, seed, read_clusters(clusters, "clusters", len(rows)))
    table = gather(names[inputs], [columns[position] for position in inputs], rows[np.r_[first, rest]], len(first))
    x, x_eval = encode(table)
    if out_of_bag:
        data = Data.out_of_bag(x, labels, task=task, clusters=clusters)
    else:
        sides = (None, None) if clusters is None else (clusters[first], clusters[rest])
        data = Data(x, labels[first], x_eval, labels[rest], task=task, clusters=sides[0], eval_clusters=sides[1])
    keep = list(names[find(selection.keep)])
    pool_origin, origin = (sheet_origin(sheet, columns, numeric, rows[part]).keeping(keep) for part in (first, rest))
    return data._with(_columns=table, _origin=origin, _pool_origin=pool_origin, _notes=tuple(notes))


def _check_shape(sheet: Sheet, selection: Selection) -> None:
    rows, width = sheet.frame.shape
    if width < 2:
        raise ValueError(
            f"{sheet.source} has one column, but needs inputs and a target; if spaces or another mark separate "
            "its columns, give that as separator= (--separator)"
        )
    if rows < 2:
        raise ValueError(f"{sheet.source} has {rows} row(s), too few for a pool and points")
    if not listed(selection.target):
        raise ValueError(
            f"name the column of {sheet.source} to predict with target= (--target); {sheet.show_columns()}"
        )


def read_sheet_columns(
    sheet: Sheet,
    selection: Selection,
    targets: list[int],
    inputs: list[int],
    nominal: set[int],
    numeric: set[int],
    first: bool = True,
) -> tuple[dict[int, Any], Any, np.ndarray]:
    """Return the columns by position, the target and the rows that have one. Refuse all unusable columns at once.

    Only the ``first`` file shows which columns can be inputs.
    """
    reading = Reading(
        sheet.where,
        declare="list it in nominal= (--nominal)",
        drop="drop it",
        mark_missing="list it in missing= (--missing)",
        strip_unit="list it in numeric= (--numeric) to take the numbers alone",
        decimal=sheet.decimal,
        missing=selection.missing,
        typed=sheet.typed,
    )
    raw = list(sheet.frame.items())
    columns = {}
    errors = {}
    for position in [*targets, *inputs]:
        name, column = raw[position]
        role = "target" if position in targets else "input"
        try:
            if sheet.declared.get(position) == "relational":
                raise UnusableColumn(f"column {name!r} is relational: each of its cells is a table")
            columns[position] = read_column(
                column, name, reading, nominal=position in nominal, numeric=position in numeric, role=role
            )
            if (
                first
                and role == "input"
                and len(inputs) > 1
                and position not in numeric
                and column.dtype.kind not in "mM"
            ):
                check_not_row_numbers(columns[position], name, "list it in numeric= (--numeric)")
        except UnusableColumn as error:
            errors[position] = error
    if errors.keys().isdisjoint(targets):  # a row without a target may be why the others look wrong
        y = join_columns([columns[position] for position in targets], sheet.frame.columns[targets])
        rows = np.flatnonzero(labelled_rows(y, sheet, selection))
    if errors:
        unusable = [position for position in errors if position not in targets]
        raise refuse_columns(list(errors.values()), _drop_advice(sheet, selection, unusable) if unusable else "")
    return columns, y, rows


def _drop_advice(sheet: Sheet, selection: Selection, positions: list[int]) -> str:
    names = [str(name) for name in sheet.frame.columns]

    def spelling(position: int) -> str | int:
        name = names[position]
        return name if name and "," not in name and names.count(name) == 1 else position

    drop = [*listed(selection.drop), *map(spelling, positions)]
    return f"To go on without: drop={drop} (--drop={shlex.quote(','.join(map(str, drop)))})"


def sheet_origin(sheet: Sheet, read: dict[int, Any], numeric: list[int], points: np.ndarray) -> Origin:
    """Return the rows' origin, with all of the file's columns. Whole numbers become integers, as in pandas."""
    named = list(sheet.frame.items())
    if sheet.row_names is not None:
        named.append(("index", sheet.row_names))
    columns = []
    for position, (_, column) in enumerate(named):
        values = column.to_numpy() if column.dtype == np.float64 else column.array
        if not sheet.typed and column.dtype == "category":
            values = read[position] if position in read and position not in numeric else np.asarray(values)
        whole = values.dtype == np.float64 and sheet.line_of is not None and _are_whole(values)
        columns.append(values[points].astype(np.int64) if whole else values[points])
    numbers = torch.from_numpy(sheet.frame.index.to_numpy()[points])
    return Origin(numbers, join_columns(columns, [name for name, _ in named]))


def _are_whole(values: np.ndarray) -> bool:
    return bool(values[0].is_integer() and (values == values.round()).all() and np.abs(values).max() < 2**53)


def labelled_rows(y: Any, sheet: Sheet, selection: Selection) -> np.ndarray:
    missing = y.isna().to_numpy()
    labelled: np.ndarray = ~missing.any(1)
    if not labelled.all() and not (selection.drop_unlabelled and labelled.any()):
        row, column = np.argwhere(missing)[0]
        raise ValueError(
            f"every row needs a target, but {y.columns[column]!r} is missing at {sheet.where(row)} "
            f"({(~labelled).sum()} row(s) in all). Leave them out with drop_unlabelled=True (--drop-unlabelled) or, "
            "if that cell is a class, say what is missing with missing= (--missing)"
        )
    return labelled


def _read_target(y: Any, task: str | None, declared: str | None) -> tuple[Any, str]:
    words = [name for name, dtype in y.dtypes.items() if dtype == "category"]
    if words and (task == "regression" or y.shape[1] > 1):
        raise ValueError(f"a regression needs numbers, but the target {words[0]!r} is nominal")
    if y.shape[1] > 1:
        return y.to_numpy(), task or "regression"
    if words:
        return y.iloc[:, 0].to_numpy(dtype=object), task or "classification"
    values = y.iloc[:, 0].to_numpy(dtype=float)
    name = f"the target {y.columns[0]!r}"
    if task is None:
        task = "regression" if declared == "date" else task_of_numbers(values, name, _SAY_TASK)
        if task == "classification" and declared is not None:
            raise ValueError(
                f"{name} is declared {declared}, but its few whole numbers could be classes; say {_SAY_TASK}"
            )
    return values.astype(np.int64) if task == "classification" and _are_whole(values) else values, task


def read_cluster_column(sheet: Sheet, name: str | int, rows: np.ndarray, missing: Sequence[str]) -> np.ndarray:
    column = sheet.frame.iloc[rows, sheet.find(name)]
    marks = {mark.casefold() for mark in missing} if column.dtype == object or not sheet.typed else set()
    absent = column.isna() | column.isin([cell for cell in column.unique() if str(cell).casefold() in marks])
    if absent.any():
        where = sheet.where(rows[absent.to_numpy().argmax()])
        raise ValueError(f"every row needs a cluster, but {column.name!r} is missing at {where}")
    return np.asarray(column)


def with_eval_sheet(data: Data, name: str, sheet: Sheet, selection: Selection) -> Data:
    """Add an evaluation set to ``data``, and read its columns as the pool's were."""
    table = data._columns
    assert table is not None
    targets = [sheet.find(column) for column in listed(selection.target)]
    inputs = [sheet.find(column) for column in table.names]
    numeric = [sheet.find(column) for column in listed(selection.numeric)]
    nominal = [position for position, is_nominal in zip(inputs, table.nominal, strict=True) if is_nominal]
    if data.classes is not None and isinstance(data.classes[0], str):
        nominal += targets
    sheet = remove_totals(sheet.with_text(nominal), selection.totals)

    read, y, rows = read_sheet_columns(sheet, selection, targets, inputs, set(nominal), set(numeric), first=False)
    # Times stay as they are, so that they count from the pool's earliest and not from this file's.
    raw = [column for _, column in sheet.frame.items()]
    columns = [raw[position].array if raw[position].dtype.kind in "mM" else read[position] for position in inputs]
    given = [join_columns(columns, table.names).iloc[rows], y.iloc[rows].to_numpy()]
    if selection.clusters is not None:
        given.append(read_cluster_column(sheet, selection.clusters, rows, selection.missing))

    data = data.with_eval_sets({name: given})
    origin = replace(sheet_origin(sheet, read, numeric, rows), keep=data._origin.keep)
    own = replace(data.eval_sets[name], origin=origin)
    return data._with(eval_sets={**data.eval_sets, name: own})
