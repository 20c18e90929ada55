"""Turning a sheet's columns into the inputs, the target and the clusters of a ``Data``, or of an evaluation set."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..cells import MISSING, Reading, UnusableColumn, are_whole, check_not_row_numbers, read_column, refuse_columns
from ..columns import join_columns
from ..data import Data
from ..labels import LabelReader, task_of_numbers
from ..origin import Origin
from .sheet import Sheet, remove_totals

Names = str | int | Sequence[str | int]
_SAY_TASK = "task='classification' or 'regression' (--task)"


def listed(names: Any) -> list[Any]:
    return [] if names is None else [names] if isinstance(names, str | int | np.integer) else list(names)


@dataclass(frozen=True)
class _Rows:
    """The rows of a sheet that have a target. ``x`` and ``y`` are data frames of float64 and categories."""

    x: Any
    y: Any
    clusters: np.ndarray | None
    origin: Origin
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Selection:
    """The arguments of ``datasets.table`` that choose rows and columns."""

    target: Names | None
    nominal: Names
    numeric: Names
    drop: Names
    keep: Names
    clusters: str | int | None
    drop_unlabelled: bool
    totals: bool | None
    missing: Collection[str] = MISSING

    def as_data(self, sheet: Sheet, *, pool: int | None, seed: int, task: str | None, out_of_bag: bool) -> Data:
        """Split the sheet's rows into a pool and points, or put them all in the pool."""
        self._check_shape(sheet)
        check_no_pool(pool, out_of_bag)
        names = sheet.frame.columns
        others = set(_find(sheet, self.target, self.drop, self.clusters))
        inputs = [position for position in range(len(names)) if position not in others]
        if not inputs:
            raise ValueError(f"{sheet.source} has no columns left as inputs; {sheet.show_columns()}")
        numeric = _find(sheet, self.numeric)
        if listed(self.nominal) == ["all"] and "all" not in names:
            nominal = [position for position in inputs if position not in numeric]
        else:
            nominal = _find(sheet, self.nominal)
        if both := [names[position] for position in numeric if position in nominal]:
            raise ValueError(f"column {both[0]!r} cannot be both nominal and numeric")

        rows = self._read_rows(sheet, inputs, set(nominal), for_pool=True)
        y, task = _read_target(rows.y, task, sheet.declared.get(_find(sheet, self.target)[0]))
        origin = rows.origin.keeping(names[_find(sheet, self.keep)])
        split = None if out_of_bag else (2 * len(y) // 3 if pool is None else pool, seed)
        return Data._divide(rows.x, y, origin, LabelReader(y, task), rows.clusters, split)._with(_notes=rows.notes)

    def with_eval_set(self, data: Data, name: str, sheet: Sheet) -> Data:
        """Add the sheet to ``data`` as an evaluation set, and read its columns as the pool's were."""
        assert data._columns is not None
        inputs = _find(sheet, data._columns.names)
        nominal = {position for position, is_nominal in zip(inputs, data._columns.nominal, strict=True) if is_nominal}
        if data.classes is not None and isinstance(data.classes[0], str):
            nominal.update(_find(sheet, self.target))
        rows = self._read_rows(sheet, inputs, nominal, for_pool=False)
        given = rows.x.set_axis(data._columns.names, axis=1), rows.y.to_numpy(), rows.clusters
        return data._with_eval_set(name, given, rows.origin)

    def _check_shape(self, sheet: Sheet) -> None:
        rows, width = sheet.frame.shape
        if width < 2:
            raise ValueError(
                f"{sheet.source} has one column, but needs inputs and a target; if spaces or another mark separate "
                "its columns, give that as separator= (--separator)"
            )
        if rows < 2:
            raise ValueError(f"{sheet.source} has {rows} row(s), too few for a pool and points")
        if not listed(self.target):
            raise ValueError(
                f"name the column of {sheet.source} to predict with target= (--target); {sheet.show_columns()}"
            )

    def _read_rows(self, sheet: Sheet, inputs: list[int], nominal: set[int], *, for_pool: bool) -> _Rows:
        """Read the target and the ``inputs``, which are positions. All unusable columns are refused together.

        Only the file ``for_pool`` shows which columns merely number the rows.
        """
        sheet = remove_totals(sheet.with_text(nominal), self.totals)
        targets = _find(sheet, self.target)
        numeric = set(_find(sheet, self.numeric))
        of_inputs = Reading(
            sheet.where,
            sheet.decimal,
            self.missing,
            declare="list it in nominal= (--nominal)",
            mark_missing="list it in missing= (--missing)",
            strip_unit="list it in numeric= (--numeric) to take the numbers alone",
        )
        of_targets = replace(of_inputs, drop="choose another target")
        raw = [column for _, column in sheet.frame.items()]
        times = {position for position in inputs if raw[position].dtype.kind in "mM"}
        may_number_rows = set(inputs) - numeric - times if for_pool and len(inputs) > 1 else set()
        read = {}
        errors = {}
        for position in [*targets, *inputs]:
            column = raw[position]
            reading = of_targets if position in targets else of_inputs
            try:
                if sheet.declared.get(position) == "relational":
                    raise UnusableColumn(f"column {column.name!r} is relational: each of its cells is a table")
                read[position] = read_column(column, reading, nominal=position in nominal, numeric=position in numeric)
                if position in may_number_rows:
                    check_not_row_numbers(read[position], column.name, "list it in numeric= (--numeric)")
            except UnusableColumn as error:
                errors[position] = error
        if errors.keys().isdisjoint(targets):  # a row without a target may be why the others look wrong
            y = join_columns([read[position] for position in targets], sheet.frame.columns[targets])
            rows = self._labelled_rows(y, sheet)
        if errors:
            raise refuse_columns(list(errors.values()), self._drop_advice(sheet, [at for at in errors if at in inputs]))

        # An evaluation set's times stay as they are, so that they count from the pool's earliest and not their own.
        columns = [raw[at].array if at in times and not for_pool else read[at] for at in inputs]
        notes = [f"target: {', '.join(map(repr, y.columns))}", *sheet.notes]
        if len(rows) < len(y):
            notes.append(f"left out {len(y) - len(rows)} row(s) without a target")
        origin = _origin_of(sheet, {at: column for at, column in read.items() if at not in numeric}).take(rows)
        x = join_columns(columns, sheet.frame.columns[inputs]).iloc[rows]
        return _Rows(x, y.iloc[rows], self._read_clusters(sheet, rows), origin, tuple(notes))

    def _labelled_rows(self, y: Any, sheet: Sheet) -> np.ndarray:
        missing = y.isna().to_numpy()
        labelled = np.flatnonzero(~missing.any(1))
        if missing.any() and not (self.drop_unlabelled and len(labelled)):
            row, column = np.argwhere(missing)[0]
            raise ValueError(
                f"every row needs a target, but {y.columns[column]!r} is missing at {sheet.where(row)} "
                f"({len(y) - len(labelled)} row(s) in all). Leave them out with drop_unlabelled=True "
                "(--drop-unlabelled) or, if that cell is a class, say what is missing with missing= (--missing)"
            )
        return labelled

    def _drop_advice(self, sheet: Sheet, positions: list[int]) -> str:
        names = [str(name) for name in sheet.frame.columns]

        def spelling(position: int) -> str | int:
            name = names[position]
            return name if name and "," not in name and names.count(name) == 1 else position

        drop = [*listed(self.drop), *map(spelling, positions)]
        return f"To go on without: drop={drop} (--drop={shlex.quote(','.join(map(str, drop)))})" if positions else ""

    def _read_clusters(self, sheet: Sheet, rows: np.ndarray) -> np.ndarray | None:
        if self.clusters is None:
            return None
        column = sheet.frame.iloc[rows, sheet.find(self.clusters)]
        marks = {mark.casefold() for mark in self.missing} if column.dtype == object else set()
        absent = column.isna() | column.isin([cell for cell in column.unique() if str(cell).casefold() in marks])
        if absent.any():
            where = sheet.where(rows[absent.to_numpy().argmax()])
            raise ValueError(f"every row needs a cluster, but {column.name!r} is missing at {where}")
        return np.asarray(column)


def check_no_pool(pool: int | None, out_of_bag: bool) -> None:
    if out_of_bag and pool is not None:
        raise ValueError(f"pool={pool} cannot apply with out_of_bag, which puts every row in the pool")


def _find(sheet: Sheet, *arguments: Any) -> list[int]:
    return [sheet.find(name) for names in arguments for name in listed(names)]


def _read_target(y: Any, task: str | None, declared: str | None) -> tuple[Any, str]:
    """Return the labels and the task. ``declared`` is the type that the file gives the target."""
    words = [name for name, dtype in y.dtypes.items() if dtype == "category"]
    if words and (task == "regression" or y.shape[1] > 1):
        raise ValueError(f"a regression needs numbers, but the target {words[0]!r} is nominal")
    if y.shape[1] > 1:
        return y.to_numpy(), task or "regression"
    if words:
        labels = y.iloc[:, 0].array
        return np.array(labels.categories, object)[labels.codes], task or "classification"
    values = y.iloc[:, 0].to_numpy(dtype=float)
    name = f"the target {y.columns[0]!r}"
    if task is None:
        task = "regression" if declared == "date" else task_of_numbers(values, name, _SAY_TASK)
        if task == "classification" and declared is not None:
            raise ValueError(
                f"{name} is declared {declared}, but its few whole numbers could be classes; say {_SAY_TASK}"
            )
    return values.astype(np.int64) if task == "classification" and are_whole(values) else values, task


def _origin_of(sheet: Sheet, read: dict[int, Any]) -> Origin:
    """Return all of the file's columns: text as it was ``read`` where it was, and whole numbers as integers."""
    named = list(sheet.frame.items())
    if sheet.row_names is not None:
        named.append(("index", sheet.row_names))
    columns = []
    for position, (_, column) in enumerate(named):
        values = column.to_numpy() if column.dtype == np.float64 else column.array
        if not sheet.typed and column.dtype == object:
            values = read.get(position, column.to_numpy())
        whole = values.dtype == np.float64 and sheet.lines is not None and are_whole(values)
        columns.append(values.astype(np.int64) if whole else values)
    numbers = torch.from_numpy(sheet.frame.index.to_numpy(copy=True))
    return Origin(numbers, join_columns(columns, [name for name, _ in named]))
