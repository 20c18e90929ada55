"""Every grid point's difference from a baseline, as a table and a forest plot. Importing this loads pandas."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from .._utils.arguments import check_choice
from ..data.eval_sets import MAIN
from ..decompose import Decomposition, compare
from ..decompose.prepared import GIVEN_POOL
from ..decompose.spec import get_loss
from ..decompose.stats.intervals import check_level, holm
from ..decompose.terms import TERMS
from ..results.analysis import with_error_bars
from ..results.plots import GREY
from ..results.run import Entry, Run
from ..results.terms_frame import TermsFrame
from .layout import RING, TERM_STYLES, Canvas, Style, legend_key, plain, wrapped
from .rows import (
    NAMES,
    RUN_AXES,
    Row,
    Values,
    axes_of,
    caption,
    names_of,
    places_in,
    show_point,
    view_of,
    with_run_axes,
)
from .tables import NOTEBOOK_ROWS, Display, as_html, display, frame, rounded, with_error

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_STATISTICS = ("stderr", "low", "high", "p_value", "p_holm")
_COLUMNS = ("term", "difference", *_STATISTICS, *NAMES)
_ROW_INCHES = 0.28
_MOST_LABELS = 28


def compare_rows(
    entries: Sequence[Entry], decomposition: Any, baseline: Values, level: float, **options: Any
) -> list[Row]:
    """Make a row for all but the baselines, with each term's difference, its error bars and its p-value.

    An axis that ``baseline`` does not name stays as it is, so there may be several baselines. One of them and one
    other run are in memory at a time.
    """
    for name in baseline:
        check_choice(name, "an axis in baseline", list(dict.fromkeys([*entries[0].point, *RUN_AXES])))
    on_grid = {name: value for name, value in baseline.items() if name in entries[0].point}
    in_run = {name: value for name, value in baseline.items() if name not in on_grid}
    for name, value in on_grid.items():
        if value not in (values := list(dict.fromkeys(entry.point[name] for entry in entries))):
            raise ValueError(f"the baseline has {name}={value!r}, but the values of {name} are {values}")
    check_level(level)

    groups: dict[tuple[Any, ...], list[Entry]] = {}
    for entry in entries:
        groups.setdefault(tuple(value for name, value in entry.point.items() if name not in on_grid), []).append(entry)
    rows_of: dict[Entry, list[Row]] = {entry: [] for entry in entries}
    for group in groups.values():
        reference = next((entry for entry in group if on_grid.items() <= entry.point.items()), None)
        for entry, row in _compare_group(group, reference, in_run, decomposition, level, options):
            rows_of[entry].append(row)
    if not any(rows_of.values()):
        raise ValueError(f"the sweep has nothing to compare with {show_point(baseline)}")
    return with_run_axes([row for rows in rows_of.values() for row in rows])


def _compare_group(
    group: Sequence[Entry], reference: Entry | None, in_run: Values, decomposition: Any, level: float, options: Values
) -> Iterator[tuple[Entry, Row]]:
    """Yield the rows of entries whose baseline is ``reference``, at the checkpoint or evaluation set ``in_run``."""
    if reference is None or reference.load is None:
        reason = "the sweep has no baseline here" if reference is None else f"the baseline failed: {reference.failure}"
        for entry in group:
            if entry is not reference or in_run:
                yield entry, Row(entry.point, {}, entry.failure or reason)
        return
    base = reference.load()
    view_of(base, in_run)  # refuses a checkpoint or an evaluation set that the baseline lacks

    @cache
    def base_terms(**place: Any) -> Decomposition:
        return view_of(base, place).decompose(decomposition, **options)

    for entry in group:
        if entry.load is None:
            yield entry, Row(entry.point, {}, entry.failure)
            continue
        run = base if entry is reference else entry.load()
        for place in places_in(run):
            counterpart = {**place, **in_run}
            if not base.epochs:  # then every checkpoint is compared with its only result
                counterpart = {name: value for name, value in counterpart.items() if name == "eval_set"}
            if entry is reference and counterpart == place:
                continue
            if lacking := _lacking(base, counterpart):
                yield entry, Row(entry.point, {}, f"the baseline has no {show_point(lacking)}", place)
                continue
            terms = view_of(run, place).decompose(decomposition, **options)
            try:
                values = names_of(terms, decomposition, options) | _difference(base_terms(**counterpart), terms, level)
            except ValueError as error:
                raise ValueError(f"{show_point({**entry.point, **place})} and its baseline: {error}") from error
            yield entry, Row(entry.point, values, entry.failure, place)


def _lacking(run: Run, place: Values) -> dict[str, Any]:
    """Return the part of a place that the run does not have."""
    places = [{"eval_set": MAIN, **own} for own in places_in(run)]
    if any(place.items() <= own.items() for own in places):
        return {}
    return {name: value for name, value in place.items() if all(own.get(name) != value for own in places)} or {**place}


def _difference(before: Decomposition, after: Decomposition, level: float) -> dict[str, Any]:
    """Return ``after`` minus ``before`` as a row's values. Its scope is given only where theirs differ."""
    difference = compare(before, after)
    values = with_error_bars(difference, level) | {"caveat": "; ".join(difference.caveats)}
    if "loss_stderr" in values:
        p_values = difference.p_value
        values |= {f"{term}_p_value": float(getattr(p_values, term)) for term in TERMS}
    if before.scope != after.scope:
        values["scope"] = GIVEN_POOL if GIVEN_POOL in (before.scope, after.scope) else ""
    return values


@dataclass(frozen=True)
class Differences:
    """The rows of ``compare_rows`` that the caller chose. One term's tests in them form Holm's family."""

    rows: Sequence[Row]
    terms: Sequence[str]
    decomposition: Any
    baseline: Values
    level: float

    def _column(self, term: str, statistic: str) -> list[float]:
        """Return a term's ``difference``, or one of ``_STATISTICS``, in each row."""
        if statistic == "p_holm":
            return holm(self._column(term, "p_value"))
        name = term if statistic == "difference" else f"{term}_{statistic}"
        return [row.values.get(name, math.nan) for row in self.rows]

    def _by_term(self) -> list[Row]:
        """Make a row for each term of each row."""
        names = ("difference", *_STATISTICS)
        columns = {(term, name): self._column(term, name) for term in self.terms for name in names}
        return [
            replace(row, values={**row.values, "term": term} | {name: columns[term, name][index] for name in names})
            for index, row in enumerate(self.rows)
            for term in self.terms
        ]

    def frame(self) -> ComparisonFrame:
        table = ComparisonFrame(frame(self._by_term(), _COLUMNS))
        table.attrs.update(baseline=self.baseline, level=self.level, title=caption(self.rows))
        return table

    def display(self) -> Display:
        return _display(self._by_term(), self.baseline, self.level, caption(self.rows))

    def plot(self, canvas: Canvas) -> Figure:
        """Draw a forest plot, with a panel for each term unless they share the caller's."""
        rows, terms, labels = self.rows, self.terms, self._labels()
        panel_each = canvas.ax is None
        lines = min(max(sum(1 + label.count("\n") for label in labels), 3), _MOST_LABELS)
        panels = canvas.panels(len(terms), columns=len(terms), height=1.6 + _ROW_INCHES * lines, sharey=True)
        for index, term in enumerate(terms):
            if panel_each:
                self._draw_term(panels[index], term, 0)
                panels[index].set_title(term)
            else:
                self._draw_term(panels[0], term, 0.7 * ((index + 0.5) / len(terms) - 0.5))
        for panel in panels:
            panel.axvline(0, color=GREY, linewidth=1, zorder=0)
            panel.spines[["top", "right"]].set_visible(False)
            panel.locator_params(axis="x", nbins=3)
        step = math.ceil(len(rows) / _MOST_LABELS)
        panels[0].set_yticks(range(0, len(rows), step), [plain(label) for label in labels[::step]])
        panels[0].set_ylim(len(rows) - 0.5, -0.5)
        canvas.label_y(panels[0], "")
        what = f"{get_loss(self.decomposition).label}: difference from {show_point(self.baseline)}"
        canvas.label_x(panels[len(panels) // 2], wrapped(what, 60))

        keys = [] if panel_each else [legend_key(**TERM_STYLES[term] | {"linestyle": ""}) for term in terms]
        marker = {"color": "black", "marker": "o", "markersize": 5, "linestyle": ""}
        keys.append(legend_key(f"{100 * self.level:g}% interval", color="black"))
        keys.append(legend_key(f"Holm's p ≤ {1 - self.level:.3g}", **marker))
        keys.append(legend_key("not significant", markerfacecolor="white", **marker))
        if "variance" in terms and any(row.values.get("too_narrow") for row in rows):
            keys.append(legend_key(color="grey", **RING))
        if panel_each and canvas.legend:  # above the panels, which need the page's width
            handles, texts = zip(*keys, strict=True)
            panels[0].figure.legend(
                handles, texts, loc="outside upper center", ncols=4, frameon=False, fontsize="small"
            )
        return canvas.finish(panels, [] if panel_each else keys, rows)

    def _labels(self) -> list[str]:
        """Name each row by how it differs from its baseline, and by the axes that are held equal, a few to a line."""
        baseline = self.baseline
        held = [name for name, values in axes_of(self.rows).items() if len(values) > 1 and name not in baseline]
        labels = []
        for row in self.rows:
            point = row.point
            own = {name: value for name, value in point.items() if name in held or baseline.get(name, value) != value}
            labels.append(wrapped(show_point(own or point) + " (failed)" * (not row.values)))
        return labels

    def _draw_term(self, ax: Axes, term: str, shift: float) -> None:
        """Draw one term's rows, ``shift`` rows lower. A marker is filled where the difference is significant."""
        values, low, high, p = (np.array(self._column(term, name)) for name in ("difference", "low", "high", "p_holm"))
        places = np.arange(len(values)) + shift
        style: Style = TERM_STYLES[term] | {"linestyle": "", "markersize": 5}
        ax.hlines(places, low, high, color=style["color"], linewidth=1.2)
        significant = p <= 1 - self.level
        ax.plot(values[significant], places[significant], **style)
        style |= {"markerfacecolor": "white", "label": f"{term}, not significant"}
        ax.plot(values[~significant], places[~significant], **style)
        doubted = [at for at, row in enumerate(self.rows) if row.values.get("too_narrow")]
        if term == "variance" and doubted:
            ax.plot(values[doubted], places[doubted], color=style["color"], **RING)


class ComparisonFrame(TermsFrame):
    """A notebook shows this data frame with ± and whole caveats. Frames derived from it are plain ones."""

    def _repr_html_(self) -> Any:
        names = [name for name in self.columns if name not in ("caveat", "failure")]
        axes = names[: -len(_COLUMNS)]
        if self.empty or tuple(names[len(axes) :]) != _COLUMNS:  # it was changed in place
            return super()._repr_html_()
        rows = [Row({name: row[name] for name in axes}, row, row.get("failure")) for row in self.to_dict("records")]
        return as_html(_display(rows, **self.attrs), NOTEBOOK_ROWS)


def _display(rows: Sequence[Row], baseline: Values, level: float, title: str) -> Display:
    """Lay out rows of ``_COLUMNS`` for people."""
    values = [row.values for row in rows]
    columns = {
        "term": [row["term"] for row in values],
        "difference": [with_error(row["difference"], row["stderr"]) for row in values],
        f"{100 * level:g}% interval": [_show_interval(row["low"], row["high"], row["stderr"]) for row in values],
        "p": [_show_p(row["p_value"]) for row in values],
        "p (Holm)": [_show_p(row["p_holm"]) for row in values],
    }
    note = (
        f"Each row minus the baseline, {show_point(baseline)}. Holm's adjustment is over the rows of one term; "
        "the intervals are not adjusted."
    )
    return display(rows, columns, [title, note])


def _show_interval(low: float, high: float, error: float) -> str:
    """Round the bounds as the difference beside them is rounded."""
    return "" if math.isnan(low) else f"[{rounded(low, error)}, {rounded(high, error)}]"


def _show_p(p: float) -> str:
    if math.isnan(p):
        return ""
    return "< 0.0001" if p < 1e-4 else f"{p:.2g}"
