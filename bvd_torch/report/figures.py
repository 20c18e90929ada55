"""A sweep's terms as curves along one axis or as heat maps over two, and its sources of variance as stacks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import TYPE_CHECKING, Any

import numpy as np

from ..decompose.spec import get_loss
from ..decompose.terms import TERMS
from ..results.analysis import source_variances
from ..results.plots import BLUE, GREEN, MOST_MARKERS, ORANGE, PURPLE, RED, SKY, figure_of
from ..results.run import Entry, Run
from .layout import (
    MOST_CURVES,
    RING,
    TERM_STYLES,
    Canvas,
    Curve,
    Key,
    Layout,
    Style,
    by_setting,
    inches,
    legend_key,
    plain,
    slant_crowded_labels,
)
from .rows import Row, Values, choose_terms, collect, is_number, names_of, results, show, show_point

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DRAWN = (*TERMS, "train_error")
_INTERPOLATION = 1e-3
_THRESHOLD = "interpolation threshold"
_TWIN_INCHES = 0.6  # of the ticks and label of a second y axis
_COLORS = (BLUE, RED, GREEN, PURPLE, ORANGE, SKY, "black")
_MARKERS = "os^dvPX<>"
_LINES = ("-", "--", ":", "-.")
_SOURCE_COLORS = {
    "sample": BLUE,
    "seed": ORANGE,
    "label noise": GREEN,
    "sample × seed": SKY,
    "sample × label noise": PURPLE,
    "seed × label noise": "#F0E442",
    "sample × seed × label noise": "#999999",
}


def figure_rows(entries: Iterable[Entry], decomposition: Any, level: float | None = None, **options: Any) -> list[Row]:
    """Gather a table's rows with what figures need too: intervals, and how to read the training error."""

    def compute(run: Run) -> list[dict[str, Any]]:
        values = results(run, decomposition, level=level, **options)
        classifies = "zero_one" in run.losses
        error_loss = get_loss("zero_one" if classifies else "squared")
        values["error_label"] = None if error_loss is get_loss(decomposition) else error_loss.label
        # The median member gets at most 0.1% of its labels wrong, or leaves at most 0.1% of their variance.
        scale = 1.0 if classifies else _label_variance(run)
        values["interpolates"] = float(run.train_error.median()) <= _INTERPOLATION * scale
        return [values]

    return collect(entries, compute)


def _label_variance(run: Run) -> float:
    """Return the labels' variance in the units of the training error: summed over outputs, at one position."""
    labels = run.target.double().flatten() if run.target.ndim > 2 else run.target.double()
    if run.ignore_index is not None:
        labels = labels.masked_fill(labels == run.ignore_index, math.nan)
    return float((labels - labels.nanmean(0)).square().nanmean(0).nansum())


def _train_error_label(rows: Sequence[Row]) -> str:
    """Name the training error's units, or return "" where they are those of the terms."""
    labels = dict.fromkeys(row.values.get("error_label") for row in rows)
    return " or ".join(f"{label} in training" for label in labels if label)


def plot(
    rows: Sequence[Row],
    decomposition: Any,
    canvas: Canvas,
    x: str | None,
    hue: str | None,
    terms: Sequence[str] | None,
    *,
    threshold: float | str | None = "auto",
    xscale: str | None = None,
    lines: bool | None = None,
) -> Figure:
    """Draw the rows of ``figure_rows`` as ``Sweep.plot`` describes."""
    if not (threshold is None or threshold == "auto" or is_number(threshold)):
        raise ValueError(f"threshold must be 'auto', None or a place along x, not {threshold!r}")
    if xscale not in (None, "linear", "log"):
        raise ValueError(f"xscale must be 'linear', 'log' or None, not {xscale!r}")
    layout = Layout(by_setting(rows, x, hue), x, hue)
    if xscale == "log" and not (layout.numeric and min(layout.places) >= 0):
        raise ValueError(f"xscale='log' needs numbers of at least 0, but {layout.x} has {list(layout.places)}")
    curves = layout.curves
    panel_each = canvas.ax is None and len(curves) > 1
    error_label = _train_error_label(rows)
    shown = choose_terms(rows, terms, _DRAWN, _DRAWN if panel_each or not error_label else TERMS)
    other_units = error_label and "train_error" in shown

    panels = canvas.panels(len(shown) if panel_each else 1)
    panel_of = {term: panels[index if panel_each else 0] for index, term in enumerate(shown)}
    twin = None
    if other_units and len(shown) > 1 and not panel_each:
        twin = panel_of["train_error"] = panels[0].twinx()

    styles = _curve_styles(curves, panel_each)
    keys = list(zip(*panels[0].get_legend_handles_labels(), strict=True))  # what the caller drew before
    keys += _draw_curves(panel_of, layout, styles, layout.numeric if lines is None else lines, panel_each)
    keys += _draw_thresholds(panels, layout, styles, threshold)
    if "variance" in shown and any(row.values.get("too_narrow") for row in rows):
        keys.append(legend_key(color="grey", **RING))

    for panel in panels:
        layout.draw_axis(panel, xscale)
        canvas.label_x(panel, layout.x)
    panels[0].set_ylabel(get_loss(decomposition).label)
    if other_units:
        panel_of["train_error"].set_ylabel(error_label)
    canvas.label_y(panels[0], panels[0].get_ylabel())
    if twin is not None:
        twin.spines["top"].set_visible(False)
        twin.update_datalim([(curves[0].places[0], 0)])
        twin.autoscale_view()
    return canvas.finish(panels, keys, rows, gap=0 if twin is None else _TWIN_INCHES)


def _curve_styles(curves: Sequence[Curve], panel_each: bool) -> list[Style]:
    """Return what tells each curve from the others, to lay over the style of a term.

    That is a colour by the first axis, a line by any others, and a marker that differs from the next curve's. In a
    shared panel the lines and markers belong to the terms, so only colours are left.
    """
    keys = [tuple(curve.point.values()) for curve in curves]
    if len(keys) == 1:
        return [{}]
    if not panel_each:
        return [{"color": color} for color in _colors([key[0] if len(key) == 1 else key for key in keys])]
    hues = list(dict.fromkeys(key[0] for key in keys))
    rests = list(dict.fromkeys(key[1:] for key in keys))
    colors = dict(zip(hues, _colors(hues), strict=True))
    styles = []
    for index, key in enumerate(keys):
        rest = rests.index(key[1:])
        marker = _MARKERS[(rest if len(rests) > 1 else index) % len(_MARKERS)]
        styles.append({"color": colors[key[0]], "marker": marker, "linestyle": _LINES[rest % len(_LINES)]})
    return styles


def _colors(values: Sequence[Any]) -> list[Any]:
    """Choose ordered colours for numbers, and distinct ones for names."""
    from matplotlib import colormaps

    if len(values) <= len(_COLORS) and not all(map(is_number, values)):
        return list(_COLORS[: len(values)])
    return [colormaps["viridis"](0.85 * index / max(len(values) - 1, 1)) for index in range(len(values))]


def _draw_curves(
    panel_of: dict[str, Axes], layout: Layout, styles: list[Style], joined: bool, panel_each: bool
) -> list[Key]:
    """Draw each term of each curve, and return the legend's keys.

    One curve of lines has bands. Any other series have bars.
    """
    curves = layout.curves
    several = len(curves) > 1
    line: Style = {} if joined else {"linestyle": ""}
    count = len(curves) * (1 if panel_each else len(panel_of))  # of the series in a panel
    for index, (term, (curve, own)) in enumerate(product(panel_of, zip(curves, styles, strict=True))):
        panel = panel_of[term]
        style = TERM_STYLES[term] | own | line
        if several:
            style["label"] = plain(f"{term}, {show_point(curve.point)}")
        if joined and not several and len(layout.places) > 1:
            _draw_with_band(panel, curve, term, style)
        else:
            slot = 72 * inches(panel) / len(layout.places)  # in points, as the spread is
            spread = min(2.0 * count, 10) if joined and several else min(9.0 * count, 0.7 * slot)
            _draw_with_bars(panel, curve, term, style, index % count, count, spread)
        if panel_each:
            panel.set_title(TERM_STYLES[term]["label"])
    if not several:
        return [legend_key(**TERM_STYLES[term] | line) for term in panel_of]

    keys = [
        legend_key(plain(show_point(curve.point)), **(own | line if panel_each else own))
        for curve, own in zip(curves, styles, strict=True)
    ]
    if len(layout.others) == 1 and all(is_number(curve.point[layout.others[0]]) for curve in curves):
        # The colours are in order, so some of them explain the rest.
        keys = [*keys[: -1 : math.ceil(len(keys) / MOST_CURVES)], keys[-1]]
    if not panel_each:
        keys += [legend_key(**TERM_STYLES[term] | {"color": "black"} | line) for term in panel_of]
    return keys


def _draw_with_band(ax: Axes, curve: Curve, term: str, style: Style) -> None:
    """Draw a term with its interval as a band, whose outline can be followed through another."""
    from matplotlib.colors import to_rgba

    _draw_line(ax, curve, term, style, ax.transData, 0)
    low, high, color = curve.of(f"{term}_low"), curve.of(f"{term}_high"), style["color"]
    if not np.isnan(low).all():
        limits = ax.dataLim.frozen()
        ax.fill_between(curve.places, low, high, facecolor=to_rgba(color, 0.1), edgecolor=to_rgba(color, 0.4), lw=0.5)
        ax.dataLim.set(limits)


def _draw_with_bars(ax: Axes, curve: Curve, term: str, style: Style, index: int, count: int, spread: float) -> None:
    """Draw series ``index`` of ``count``. They are spread over ``spread`` points, so that no bar hides another."""
    from matplotlib.collections import LineCollection
    from matplotlib.transforms import offset_copy

    shifted = offset_copy(ax.transData, figure_of(ax), x=spread * ((index + 0.5) / count - 0.5), units="points")
    marked = _draw_line(ax, curve, term, style, shifted, index / count)
    places, low, high = curve.places, curve.of(f"{term}_low"), curve.of(f"{term}_high")
    if bars := [[(places[at], low[at]), (places[at], high[at])] for at in marked if not math.isnan(low[at])]:
        ax.add_collection(LineCollection(bars, colors=[style["color"]], linewidths=1, transform=shifted), autolim=False)


def _draw_line(ax: Axes, curve: Curve, term: str, style: Style, transform: Any, phase: float) -> list[int]:
    """Draw a term's values, and return which got a marker: all, or on a dense line some, staggered by ``phase``."""
    places, values = np.array(curve.places), curve.of(term)
    step = math.ceil(2 * len(places) / MOST_MARKERS) if len(places) > MOST_MARKERS and style["linestyle"] else 1
    marked = list(range(int(phase * step), len(places), step))
    ax.plot(places, values, markersize=4, markevery=marked, transform=transform, **style)
    if term == "variance" and (doubted := curve.of("too_narrow") == 1).any():
        ax.plot(places[doubted], values[doubted], color=style["color"], transform=transform, **RING)
    # An interval gets room for half its line's height. A wider one runs off the panel, lest it flatten the lines.
    room = np.abs(values[np.isfinite(values)]).max(initial=0) / 2
    for edge in (values, curve.of(f"{term}_low"), curve.of(f"{term}_high")):
        ax.update_datalim(np.column_stack([places, np.clip(edge, values - room, values + room)]))
    return marked


def _draw_thresholds(panels: Sequence[Axes], layout: Layout, styles: list[Style], threshold: Any) -> list[Key]:
    """Draw a vertical line for each curve, or one for all where they agree, and return the legend's key."""
    if threshold != "auto":
        places = [threshold]
    else:
        places = [_threshold(curve) if layout.numeric else None for curve in layout.curves]
    if all(place is None for place in places):
        return []
    if len(set(places)) == 1:
        for panel in panels:
            panel.axvline(places[0], color=PURPLE, linewidth=1.2, zorder=0, label=_THRESHOLD)
        return [legend_key(_THRESHOLD, color=PURPLE, linewidth=1.2)]
    for place, style in zip(places, styles, strict=True):
        for panel in panels if place is not None else ():
            panel.axvline(place, color=style["color"], linewidth=1, alpha=0.5, zorder=0)
    return [legend_key(_THRESHOLD, color="grey", marker="|", markersize=12, linestyle="")]


def _threshold(curve: Curve) -> float | None:
    """Find the first place, coming from the side that does not interpolate, where the members do."""
    known = [(place, row["interpolates"]) for place, row in zip(curve.places, curve.values, strict=True) if row]
    for (before, fitted_before), (after, fitted_after) in pairwise(known):
        if fitted_before != fitted_after:
            return after if fitted_after else before
    return None


def heat_map(
    rows: Sequence[Row], decomposition: Any, canvas: Canvas, x: str | None, y: str | None, terms: Sequence[str] | None
) -> Figure:
    """Draw the rows of ``figure_rows`` as ``Sweep.plot_heat_map`` describes."""
    layout = Layout(rows, x, y)
    if len(layout.others) != 1:
        raise ValueError(
            f"a heat map needs exactly two axes that vary, but they are {[layout.x, *layout.others]}"
            + ("; fix the others with where=" if layout.others else "")
        )
    (y,) = layout.others
    columns = sorted(layout.places, key=layout.places.__getitem__)
    shown = choose_terms(rows, terms, _DRAWN)
    panels = canvas.panels(len(shown), sharey=True)
    for panel, term in zip(panels, shown, strict=True):
        by_place = [dict(zip(curve.places, curve.of(term), strict=True)) for curve in layout.curves]
        cells = np.array([[row.get(layout.places[column], np.nan) for column in columns] for row in by_place])
        image = panel.imshow(cells, origin="lower", aspect="auto", cmap="viridis", interpolation="nearest")
        units = _train_error_label(rows) if term == "train_error" else None
        panel.figure.colorbar(image, ax=panel, label=units or get_loss(decomposition).label)
        panel.set_title(TERM_STYLES[term]["label"])
        canvas.label_x(panel, layout.x)
        panel.set_xticks(*_ticks(columns, 6))
        if any(label.get_visible() for label in panel.get_yticklabels()):
            canvas.label_y(panel, y)
        slant_crowded_labels(panel)
    panels[0].set_yticks(*_ticks([curve.point[y] for curve in layout.curves], 12))
    return canvas.finish(panels, [], rows)


def _ticks(values: list[Any], most: int) -> tuple[list[int], list[str]]:
    """Choose the ticks: every name, or at most ``most`` numbers."""
    step = math.ceil(len(values) / most) if all(map(is_number, values)) else 1
    places = list(range(0, len(values), step))
    return places, [plain(show(values[place])) for place in places]


def source_rows(entries: Iterable[Entry], decomposition: Any) -> tuple[list[Row], list[str]]:
    """Gather each source's variance, and list the sources that any row has."""

    def compute(run: Run) -> list[Values]:
        loss = run.losses[0] if decomposition is None else decomposition
        variances = source_variances(run._predictions, loss)
        return [{**variances, "variance": sum(variances.values()), **names_of(run.decompose(loss), loss, {})}]

    rows = collect(entries, compute)
    # A factor that one point does not vary adds nothing to its variance.
    zeros = {name: 0.0 for name in _SOURCE_COLORS if any(name in row.values for row in rows)}
    return [replace(row, values={**zeros, **row.values}) if row.values else row for row in rows], list(zeros)


def stacked_sources(rows: Sequence[Row], sources: Sequence[str], canvas: Canvas, x: str | None) -> Figure:
    """Draw the rows of ``source_rows`` as ``Sweep.plot_variance_sources`` describes."""
    layout = Layout(by_setting(rows, x), x, None)
    count = len(layout.curves)
    if canvas.ax is not None and count > 1:
        raise ValueError(f"the other axes of the grid need {count} panels, so leave out ax, or fix them with where=")
    panels = canvas.panels(count, sharey=True)
    for panel, curve in zip(panels, layout.curves, strict=True):
        keys = _draw_stack(panel, curve, sources, joined=layout.numeric and len(layout.places) > 1)
        panel.set_title(plain(show_point(curve.point)))
        layout.draw_axis(panel)
        canvas.label_x(panel, layout.x)
    canvas.label_y(panels[0], "variance")
    return canvas.finish(panels, keys[::-1], rows)


def _draw_stack(ax: Axes, curve: Curve, sources: Sequence[str], *, joined: bool) -> list[Key]:
    """Draw areas along numbers or bars over names, and return the legend's keys."""

    def stack(base: np.ndarray, heights: np.ndarray, **style: Any) -> Any:
        if joined:
            return ax.fill_between(curve.places, base, base + heights, **style)
        return ax.bar(curve.places, heights, 0.6, base, **style)

    above = below = np.zeros(len(curve.places))
    keys = []
    for name in sources:
        values = curve.of(name)
        style: Style = {"facecolor": _SOURCE_COLORS[name], "edgecolor": "white", "linewidth": 0.5}
        style["hatch"] = "//" * name.count("×")
        keys.append((stack(above, values.clip(min=0), label=name, **style), name))
        stack(below, values.clip(max=0), **style)  # an unbiased estimate can be negative
        above = above + values.clip(min=0)
        below = below + values.clip(max=0)
    ax.use_sticky_edges = False
    (total,) = ax.plot(curve.places, curve.of("variance"), "ko-" if joined else "ko", markersize=4, label="variance")
    return [*keys, (total, "variance")]
