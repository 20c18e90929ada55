"""The suspect rows of a sweep's pool, by the grid point whose members predict its labels best."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .rows import show_point
from .tables import Display

if TYPE_CHECKING:
    from pandas import DataFrame

_SHOWN = 50


@dataclass(frozen=True, eq=False)
class Judged:
    """A grid point, and the table of its run's ``by_row``."""

    point: Mapping[str, Any]
    rows: DataFrame


def misfit(judged: Judged) -> float:
    """Return how badly the members predict the labels of rows that they did not train on."""
    return float(np.nanmean(_doubt(judged.rows)))


def _doubt(rows: DataFrame) -> np.ndarray:
    if "suggested" in rows.columns[:4]:  # a later column is the user's own
        return -np.log(rows["label_probability"].to_numpy() + 1e-6)
    return np.square(rows["residual"].tolist()).reshape(len(rows), -1).sum(1)


def table(judged: Judged) -> DataFrame:
    """List the suspect rows, the most doubtful first."""
    ranked = judged.rows.iloc[np.argsort(-_doubt(judged.rows), kind="stable")]
    return ranked[ranked["suspect"]].drop(columns="suspect")


def display(judged: Judged) -> Display:
    rows = table(judged)
    estimates = ("label_probability", "prediction", "residual", "memorisation", "memorisation_stderr")
    cells = [
        [f"{cell:.3g}" if name in estimates and isinstance(cell, float) else str(cell) for name, cell in row.items()]
        for row in rows[:_SHOWN].to_dict("records")
    ]
    where = f" at {show_point(judged.point)}" if judged.point else ""
    notes = [
        f"{len(rows):,} of the pool's {len(judged.rows):,} rows are suspect to the members{where} that did not train "
        "on them. That is the models' opinion, and no proof of a wrong label.",
        "Rows count from 0, after the header. suspect_rows.csv lists them all, with any columns named in --keep.",
    ]
    return Display(list(map(str, rows.columns)), cells, 1, notes)
