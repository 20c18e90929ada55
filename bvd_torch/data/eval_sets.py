"""Further sets of points. A learner is handed all the points joined, and its outputs are cut apart again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import columns, lazy
from .clusters import read_clusters
from .columns import Columns
from .new_rows import Preprocessing
from .origin import Origin, origin_of

MAIN = "main"  # the name of x_eval and y_eval among the sets


@dataclass(frozen=True, eq=False)
class EvalSet:
    """Points with their labels, as on ``Data``. ``table_values`` are a table's before their encoding."""

    x: Any
    y: Tensor
    clusters: Tensor | None = None
    table_values: np.ndarray | None = None
    origin: Origin = field(default_factory=Origin)


def check_names(eval_sets: Any) -> Mapping[str, Any]:
    if not isinstance(eval_sets, Mapping):
        raise ValueError(f"eval_sets must map names to sets of points, but is a {type(eval_sets).__name__}")
    for name in eval_sets:
        if not isinstance(name, str) or name in ("", MAIN):
            raise ValueError(f"a set's name must be text other than {MAIN!r}, which is x_eval's, not {name!r}")
    return eval_sets


def read_eval_set(
    name: str, given: Any, preprocessing: Preprocessing, read_labels: Callable[[Any, str], Tensor]
) -> tuple[EvalSet, Columns | None]:
    """Return the set, and the table with any nominal levels that only this set has."""
    what = f"eval_sets[{name!r}]"
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise ValueError(f"{what} must be (x, y) or (x, y, clusters), not a {type(given).__name__}")
    if preprocessing.table is not None and not columns.is_frame(given[0]):
        raise ValueError(f"x of {what} must be a data frame, as the pool is a table, not a {type(given[0]).__name__}")
    x, table = preprocessing.read(given[0], f"x of {what}")
    rows = lazy.count_rows(x)
    y = read_labels(given[1], f"y of {what}")
    if len(y) != rows:
        raise ValueError(f"{what} has {rows} rows of x but {len(y)} of y")
    clusters = read_clusters(given[2], f"the clusters of {what}", rows) if len(given) == 3 else None
    if table is None:
        return EvalSet(x, y, clusters), None
    return EvalSet(x, y, clusters, table.points, origin_of(given[0])), table


def join(sets: Sequence[EvalSet]) -> EvalSet:
    tables = [own.table_values for own in sets if own.table_values is not None]
    return EvalSet(
        x=lazy.concatenate([own.x for own in sets]),
        y=torch.cat([own.y for own in sets]),
        table_values=np.concatenate(tables) if tables else None,
    )
