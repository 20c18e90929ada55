"""A finished sweep."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..report import figures, heat_map, sources, tables
from ..report.rows import Entry
from ..results.run import Run
from . import grid
from .store import shards

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Sweep:
    """The runs of a grid, as ``sweep`` and ``load_sweep`` return them.

    Stored runs are read from their folder when they are needed, so a sweep may be larger than memory.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = {grid.key(entry.point): entry for entry in entries}

    @property
    def points(self) -> list[dict[str, Any]]:
        """Every grid point, failed ones included, in the order of the table."""
        return [dict(entry.point) for entry in self._entries.values()]

    @property
    def failed(self) -> list[tuple[dict[str, Any], str]]:
        """Each point without a run, with the reason: a member that diverged, or members that are not stored yet."""
        return [(dict(entry.point), entry.failure) for entry in self._entries.values() if entry.failure]

    def run(self, /, **point: Any) -> Run:
        """The run at one grid point; with ``epoch``, at that checkpoint."""
        if "epoch" in point and "epoch" not in self._axes():
            epoch = point.pop("epoch")
            return self.run(**point).at(epoch)
        entry = self._entries.get(grid.key(grid.labels(point)))
        if entry is None:
            raise ValueError(f"the sweep has no point {grid.show(point) or '()'}; its axes are {self._axes()}")
        if entry.load is None:
            raise ValueError(f"{grid.show(point)} has no run: {entry.failure}")
        return entry.load()

    def table(self, decomposition: str, **options: Any) -> DataFrame:
        """A row for each point: the axes, ``parameters``, ``members``, ``train_error``, the terms and
        their standard errors.

        ``decomposition`` names the method of ``Run`` that gets ``options``. An axis named like a result
        column gets the prefix ``grid_``. If a point failed, its row is NaN and a column ``failure`` says why.
        """
        return tables.table(list(self._entries.values()), decomposition, **options)

    def plot(
        self,
        decomposition: str,
        *,
        x: str | None = None,
        hue: str | None = None,
        ax: Axes | None = None,
        threshold: float | str | None = "auto",
        level: float | None = 0.95,
        **options: Any,
    ) -> Figure:
        """Draw the terms and the training error along the axis ``x``, a curve for each value of the others.

        ``threshold`` is where to mark interpolation: ``"auto"`` finds it from the training error, and
        None leaves it out. Bands are intervals at ``level``, or None for no bands.
        """
        entries = list(self._entries.values())
        return figures.plot(entries, decomposition, x=x, hue=hue, ax=ax, threshold=threshold, level=level, **options)

    def plot_heat_map(
        self, decomposition: str, *, x: str | None = None, y: str | None = None, **options: Any
    ) -> Figure:
        """For a grid with two axes that vary, a panel for each term and for the training error."""
        return heat_map.plot(list(self._entries.values()), decomposition, x=x, y=y, **options)

    def variance_sources(self, decomposition: str | None = None) -> DataFrame:
        """For a sweep over ``Crossed`` plans, a row for each point with a column for each source."""
        return sources.table(list(self._entries.values()), decomposition)

    def plot_variance_sources(
        self, decomposition: str | None = None, *, x: str | None = None, ax: Axes | None = None
    ) -> Figure:
        """The sources stacked along the axis ``x``, with a panel for each value of the others."""
        return sources.plot(list(self._entries.values()), decomposition, x=x, ax=ax)

    def _axes(self) -> dict[str, list[Any]]:
        points = self.points
        return {name: list(dict.fromkeys(point[name] for point in points)) for name in points[0]}

    def __repr__(self) -> str:
        failures = [f"\n  {grid.show(point)} failed: {reason}" for point, reason in self.failed]
        return f"Sweep({len(self._entries)} points over {self._axes()}){''.join(failures)}"


def load_sweep(path: str | os.PathLike[str]) -> Sweep:
    """Every point and member stored in the folder of a sweep, finished or still running."""
    place = Path(path).expanduser().absolute()
    if not place.exists():
        raise FileNotFoundError(f"there is no folder {place}")
    entries = shards.read_entries(place)
    if not entries:
        raise ValueError(f"{place} is not the folder of a sweep: it has no runs/*.safetensors")
    return Sweep(entries)
