"""A finished sweep."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..decompose.spec import get_loss
from ..decompose.terms import TERMS
from ..report import figures
from ..report.layout import Canvas
from ..report.rows import NAMES, RUN_AXES, Row, choose_terms, collect, results, select, view_of
from ..report.tables import NOTEBOOK_ROWS, RESULTS, as_html, as_latex, frame, of_results
from ..results.plots import Size
from ..results.run import Entry, Run
from . import grid

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from ..report.comparison import Differences


class Sweep:
    """A sweep holds the runs of a grid. ``sweep`` and ``load_sweep`` return one.

    Stored runs are read from their folder when they are needed, so a sweep may be larger than memory.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        with_model: Callable[[Mapping[str, Any], Run], Run] | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """Hold the entries. ``with_model`` gives a grid point's run the user's function that builds its modules.

        ``defaults`` are the values of the axes that a grid's list of settings may leave out.
        """
        self._defaults = grid.stored_point(defaults or {})
        self._with_model = with_model
        self._by_key = {grid.key(entry.point): entry for entry in entries}
        self._entries = list(self._by_key.values())

    @property
    def points(self) -> list[dict[str, Any]]:
        """All grid points, failed ones included, in the order of the table."""
        return [dict(entry.point) for entry in self._entries]

    @property
    def failed(self) -> list[tuple[dict[str, Any], str]]:
        """The grid points that have no run, each with its reason: a member diverged, or some are not stored yet."""
        return [(dict(entry.point), entry.failure) for entry in self._entries if entry.failure]

    def run(self, /, **point: Any) -> Run:
        """Return the run at one grid point. ``epoch`` or ``step`` picks a checkpoint, and ``eval_set`` its points."""
        grid_axes = self._entries[0].point
        place = {name: point.pop(name) for name in RUN_AXES if name in point and name not in grid_axes}
        entry = self._by_key.get(grid.key(self._defaults | grid.stored_point(point)))
        if entry is None:
            raise ValueError(f"the sweep has no point {grid.show(point) or '()'}; its axes are {self._axes()}")
        if entry.load is None:
            raise ValueError(f"{grid.show(point)} has no run: {entry.failure}")
        run = entry.load()
        return view_of(run if self._with_model is None else self._with_model(entry.point, run), place)

    def table(self, decomposition: str, **options: Any) -> DataFrame:
        """Make a row for each grid point: the axes, ``parameters``, ``members``, ``train_error``, the terms, their
        standard errors, and what they are: the ``decomposition``, its ``estimator`` and its ``scope``.

        ``decomposition`` names the method of ``Run`` that gets ``options``, such as ``calibrated=True``. Where runs
        have checkpoints or evaluation sets, ``epoch`` (or ``step``) and ``eval_set`` are axes. An axis named like a
        result column gets the prefix ``grid_``. A noise of 0 is not shown. A failed grid
        point's row is NaN, and a column ``failure`` says why.
        """
        return frame(self._rows(decomposition, **options), RESULTS)

    def to_latex(
        self,
        decomposition: str,
        *,
        baseline: Mapping[str, Any] | None = None,
        terms: Sequence[str] | None = None,
        where: Mapping[str, Any] | None = None,
        caption: str | None = None,
        label: str | None = None,
        **options: Any,
    ) -> str:
        """Write the table for LaTeX's package booktabs, each term ± its standard error, with all text escaped.

        ``terms`` are the columns after the axes, among those of ``table``; ``where`` is as in ``plot``. With a
        ``caption`` or a ``label`` it is a floating ``table``, and otherwise a bare ``tabular``. With a
        ``baseline`` it is the table of ``compare``.
        """
        if baseline is None:
            table = of_results(select(self._rows(decomposition, **options), _stored(where)), terms)
        else:
            table = self._differences(decomposition, baseline, terms, where, **options).display()
        return as_latex(table, caption, label)

    def plot(
        self,
        decomposition: str,
        *,
        x: str | None = None,
        hue: str | None = None,
        ax: Axes | None = None,
        threshold: float | str | None = "auto",
        level: float | None = 0.95,
        terms: Sequence[str] | None = None,
        where: Mapping[str, Any] | None = None,
        xlabel: str | None = None,
        ylabel: str | None = None,
        xscale: str | None = None,
        lines: bool | None = None,
        legend: bool = True,
        figsize: Size = None,
        **options: Any,
    ) -> Figure:
        """Draw the terms with their intervals along the axis ``x``, a curve for each value of the other axes.

        Args:
            x, hue: the axis along the figure, and the one that sets the colours. Settings that form no curves, as in
                an ablation, stand side by side.
            ax: draw everything into this panel. Without it, several curves get a panel for each term.
            threshold: where to mark interpolation. ``"auto"`` finds it from the training error; None omits it.
            level: of the intervals, or None for none.
            terms: among ``"loss"``, ``"bias"``, ``"variance"``, ``"noise"`` and ``"train_error"``. By default the
                noise is drawn unless it is 0, and the training error unless it would share a panel with a loss
                in other units. Asked for there, it gets a second y axis.
            where: keep only these values of some axes, such as ``{"epoch": 100, "width": [4, 64]}``.
            xlabel, ylabel: in place of the axis's name and the loss's. Matplotlib's formulas work in them.
            xscale: ``"linear"`` or ``"log"``, where 0 stands before a break. By default it follows the grid.
            lines: whether to join the values. By default numbers are joined, and names are not.
            legend: whether to put a legend beside the last panel.
            figsize: ``(width, height)`` in inches, without ``ax``. By default it is 6.5 wide, as a paper's text is.
            options: for the decomposition, as in ``table``.
        """
        rows = select(figures.figure_rows(self._entries, decomposition, level, **options), _stored(where))
        canvas = Canvas(ax, figsize, xlabel, ylabel, legend)
        return figures.plot(rows, decomposition, canvas, x, hue, terms, threshold=threshold, xscale=xscale, lines=lines)

    def plot_heat_map(
        self,
        decomposition: str,
        *,
        x: str | None = None,
        y: str | None = None,
        terms: Sequence[str] | None = None,
        where: Mapping[str, Any] | None = None,
        xlabel: str | None = None,
        ylabel: str | None = None,
        figsize: Size = None,
        **options: Any,
    ) -> Figure:
        """Draw each term and the training error over two axes that vary. The arguments are as in ``plot``."""
        rows = select(figures.figure_rows(self._entries, decomposition, **options), _stored(where))
        return figures.heat_map(rows, decomposition, Canvas(None, figsize, xlabel, ylabel), x, y, terms)

    def compare(
        self,
        decomposition: str,
        baseline: Mapping[str, Any] | None = None,
        *,
        terms: Sequence[str] | None = None,
        where: Mapping[str, Any] | None = None,
        level: float = 0.95,
        **options: Any,
    ) -> DataFrame:
        """Compare every grid point with the baseline, such as ``{"method": "none"}``; by default with the first.

        Axes that ``baseline`` does not name are held equal, so each width is compared with its own baseline.
        There is a row for each other grid point and ``term``: the ``difference`` (it minus the baseline), its
        ``stderr``, the interval at ``level`` from ``low`` to ``high``, the ``p_value``, and ``p_holm``, which is
        adjusted by Holm's method over that term's rows. ``terms`` and ``where`` are as in ``plot``.
        """
        return self._differences(decomposition, baseline, terms, where, level, **options).frame()

    def plot_comparison(
        self,
        decomposition: str,
        baseline: Mapping[str, Any] | None = None,
        *,
        terms: Sequence[str] | None = None,
        where: Mapping[str, Any] | None = None,
        level: float = 0.95,
        ax: Axes | None = None,
        xlabel: str | None = None,
        ylabel: str | None = None,
        legend: bool = True,
        figsize: Size = None,
        **options: Any,
    ) -> Figure:
        """Draw ``compare`` as a forest plot. A marker is filled where ``p_holm`` is at most ``1 - level``."""
        differences = self._differences(decomposition, baseline, terms, where, level, **options)
        return differences.plot(Canvas(ax, figsize, xlabel, ylabel, legend))

    def variance_sources(self, decomposition: str | None = None) -> DataFrame:
        """Make a row for each grid point of a sweep over ``Crossed`` plans, with a column for each source."""
        rows, sources = figures.source_rows(self._entries, decomposition)
        return frame(rows, (*sources, "variance", *NAMES))

    def plot_variance_sources(
        self,
        decomposition: str | None = None,
        *,
        x: str | None = None,
        ax: Axes | None = None,
        where: Mapping[str, Any] | None = None,
        xlabel: str | None = None,
        ylabel: str | None = None,
        figsize: Size = None,
    ) -> Figure:
        """Stack the sources of variance along the axis ``x``, with a panel for each value of the others."""
        rows, sources = figures.source_rows(self._entries, decomposition)
        return figures.stacked_sources(select(rows, _stored(where)), sources, Canvas(ax, figsize, xlabel, ylabel), x)

    def _rows(self, decomposition: str, most: int | None = None, **options: Any) -> list[Row]:
        return collect(self._entries, lambda run: [results(run, decomposition, **options)], most)

    def _differences(
        self,
        decomposition: str,
        baseline: Mapping[str, Any] | None,
        terms: Sequence[str] | None,
        where: Mapping[str, Any] | None = None,
        level: float = 0.95,
        **options: Any,
    ) -> Differences:
        from ..report.comparison import Differences, compare_rows

        if baseline is None:
            baseline = self.points[0]
        elif baseline == {} and self._defaults:
            baseline = self._defaults
        elif isinstance(baseline, Mapping) and baseline:
            baseline = grid.stored_point(baseline)
        else:
            raise ValueError(f"baseline must map axes to values, as {{'method': 'none'}} does, not {baseline!r}")
        rows = select(compare_rows(self._entries, decomposition, baseline, level, **options), _stored(where))
        return Differences(rows, choose_terms(rows, terms, TERMS), decomposition, baseline, level)

    def _axes(self) -> dict[str, list[Any]]:
        points = self.points
        return {name: list(dict.fromkeys(point[name] for point in points)) for name in points[0]}

    def __repr__(self) -> str:
        failures = [f"\n  {grid.show(point)} failed: {reason}" for point, reason in self.failed]
        return f"Sweep({len(self._entries)} points over {self._axes()}){''.join(failures)}"

    def _repr_html_(self) -> str | None:
        """Show a notebook the first rows, under a loss that all their runs have. None leaves it to ``repr``."""
        losses = [entry.load().losses for entry in self._entries[: NOTEBOOK_ROWS + 1] if entry.load is not None]
        shared = [name for own in losses[:1] for name in own if all(name in other for other in losses)]
        if not shared:
            return None
        title = f"Sweep of {len(self._entries):,} grid points: {get_loss(shared[0]).label}, ± one standard error"
        return as_html(of_results(self._rows(shared[0], NOTEBOOK_ROWS + 1)), NOTEBOOK_ROWS, title)


def _stored(where: Mapping[str, Any] | None) -> dict[str, Any]:
    """Put ``where`` in the values that files and tables use. A list stays a list of values."""
    if not isinstance(where, Mapping | None):
        raise ValueError(f"where must map axes to values, as {{'epoch': 100}} does, not {where!r}")
    return {
        name: [grid.stored_value(value) for value in given] if isinstance(given, list) else grid.stored_value(given)
        for name, given in (where or {}).items()
    }
