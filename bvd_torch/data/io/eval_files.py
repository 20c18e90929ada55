"""A further table as an evaluation set."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..columns import join_columns
from ..data import Data
from .selection import Selection, labelled_rows, listed, read_cluster_column, read_sheet_columns, sheet_origin
from .sheet import Sheet
from .totals import remove_totals


def with_eval_sheet(data: Data, name: str, sheet: Sheet, selection: Selection) -> Data:
    """``data`` with one more evaluation set, whose columns are read as the pool's were."""
    table = data._columns
    assert table is not None
    targets = [sheet.find(column) for column in listed(selection.target)]
    inputs = [sheet.find(column) for column in table.names]
    numeric = [sheet.find(column) for column in listed(selection.numeric)]
    nominal = [position for position, is_nominal in zip(inputs, table.nominal, strict=True) if is_nominal]
    if data.classes is not None and isinstance(data.classes[0], str):
        nominal += targets
    sheet = remove_totals(sheet.with_text(nominal), selection.totals)

    read = read_sheet_columns(sheet, selection, targets, inputs, set(nominal), set(numeric), first=False)
    y = join_columns([read[position] for position in targets], sheet.frame.columns[targets])
    rows = np.flatnonzero(labelled_rows(y, sheet, selection))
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
