"""A run's terms at each point, and in subgroups of points."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..decompose.losses.zero_one.hard import agreement, cast_votes
from ..decompose.predictions import Predictions
from ..decompose.stats.intervals import TOO_NARROW
from ..decompose.stats.jackknife import NoErrorBar
from ..decompose.terms import TERMS, Decomposition, select_points
from .analysis import decompose

if TYPE_CHECKING:
    from pandas import DataFrame

_RESULTS = ("points", *TERMS, *(f"{name}_stderr" for name in TERMS))


def by_point(run: Predictions, columns: DataFrame | None, decomposition: Any, **options: Any) -> DataFrame:
    import pandas as pd

    points = len(run.target)
    per_point = decompose(run, decomposition, **options).per_point
    table = pd.DataFrame({"point": np.arange(points)})
    if run.outputs.ndim == 3:  # a row cannot show an image's worth of labels
        table["label"] = _named(run, run.target)
        table["prediction"] = _named(run, _typical_prediction(run))
    for name in TERMS:
        table[name] = getattr(per_point, name).double().reshape(points, -1).nanmean(1).numpy()
    if run.row_numbers is not None:
        table["row"] = run.row_numbers.numpy()
    if columns is None:
        return table
    names: list[str] = []
    for name in columns:
        while name in table or name in names:
            name = f"data_{name}"
        names.append(name)
    return table.join(columns.set_axis(names, axis=1))


def _named(run: Predictions, labels: Tensor) -> list[Any]:
    """NaN stands for no label."""
    if run.classes is None or labels.ndim > 1:
        return labels.tolist()
    names = dict(enumerate(run.classes))
    return [names.get(number) for number in labels.tolist()]


def _typical_prediction(run: Predictions) -> Tensor:
    """The most frequent vote, or the mean prediction, of the members that count at each point."""
    visible = torch.ones(run.outputs.shape[:2], dtype=torch.bool) if run.mask is None else run.mask
    if run.classes is None or run.target.ndim > 1:
        sums = run.means().where(visible[..., None], 0).sum(0)
        return (sums / visible.sum(0)[:, None]).view(run.target.shape)
    scores = run.scores()
    votes = cast_votes(scores)[0]
    counts = agreement(votes, scores.shape[-1], visible.long()) * visible
    leading = votes.where(counts == counts.amax(0), scores.shape[-1]).amin(0)
    return leading.where(visible.any(0), -1)


def by(run: Predictions, columns: DataFrame | None, values: Any, decomposition: Any, **options: Any) -> DataFrame:
    import pandas as pd

    if isinstance(values, str):
        values = _column(columns, values)
    name = getattr(values, "name", None)
    values = values.detach().cpu().numpy() if isinstance(values, Tensor) else values
    if not isinstance(values, pd.Series | pd.Categorical | pd.Index | np.ndarray):
        values = np.array(values, dtype=object)
    terms = decompose(run, decomposition, **options)
    shape = tuple(terms.per_point.loss.shape)
    if values.shape not in (shape, shape[:1], (shape[0], 1)):
        hint = "; for a column of the whole table, take its rows run.row_numbers" * (run.row_numbers is not None)
        shapes = " or ".join(map(str, dict.fromkeys([shape[:1], shape])))
        raise ValueError(f"values must give each point's subgroup, in shape {shapes}, not {values.shape}{hint}")
    codes, names = pd.factorize(values.ravel() if values.ndim > 1 else values, sort=True, use_na_sentinel=False)
    subgroups = torch.from_numpy(codes).view(shape[0], -1).expand(shape[0], terms.per_point.loss[0].numel())
    named = isinstance(name, str) and name not in (*_RESULTS, "caveat")
    return _table(terms, subgroups, list(names), str(name) if named else "group")


def _column(columns: DataFrame | None, name: str) -> Any:
    if columns is None:
        raise ValueError(f"this run's data was not a table, so it has no column {name!r}; pass a value for each point")
    if name not in columns:
        raise ValueError(f"the run's table has no column {name!r}; it has {', '.join(map(repr, columns)):.500}")
    return columns[name]


def by_class(run: Predictions, decomposition: Any, **options: Any) -> DataFrame:
    labels = run.outputs.shape[-1]
    if run.output == "binary_logits" and labels > 1:
        terms = decompose(run, decomposition, **options)
        if terms.per_point.loss.shape != run.target.shape:  # the loss sums over the labels
            terms = decompose(run, decomposition, class_dim=None, **options)
        return _table(terms, torch.arange(labels).expand(run.target.shape), range(labels), "class")
    if run.classes is None:
        raise ValueError("terms by class need classes, but this run's task is regression; see by(values)")
    subgroups = run.target if run.ignore_index is None else run.target.where(run.target != run.ignore_index, -1)
    return _table(decompose(run, decomposition, **options), subgroups, run.classes, "class")


def _table(terms: Decomposition, subgroups: Tensor, names: Sequence[Any], heading: str) -> DataFrame:
    """``subgroups`` gives each point's place in ``names``, or -1."""
    import pandas as pd

    numbers, order = subgroups.flatten().sort(stable=True)
    present, sizes = numbers.unique_consecutive(return_counts=True)
    rows = [
        {heading: names[number], **_row(select_points(terms, index))}
        for number, index in zip(present.tolist(), order.split(sizes.tolist()), strict=True)
        if number >= 0
    ]
    table = pd.DataFrame(rows, columns=[heading, *_RESULTS])
    if any("caveat" in row for row in rows):
        table["caveat"] = [row.get("caveat", "") for row in rows]
    return table


def _row(terms: Decomposition) -> dict[str, Any]:
    row: dict[str, Any] = {"points": int((~terms.per_point.loss.isnan()).sum()), **terms.as_dict()}
    if terms.loss.isnan():
        return row | {"caveat": "none of its points counts"}
    try:
        errors = terms.stderr
    except NoErrorBar as refusal:
        return row | {"caveat": str(refusal)}
    row |= {f"{name}_stderr": float(getattr(errors, name)) for name in TERMS}
    return row | ({"caveat": TOO_NARROW} if errors.too_narrow else {})
