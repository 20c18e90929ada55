"""The terms of a decomposition along an axis of the grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from ..results.plots import Size
from .curves import (
    MOST_CURVES,
    TERM_STYLES,
    THRESHOLD_COLOR,
    TOO_NARROW,
    TOO_NARROW_STYLE,
    Curve,
    Layout,
    Style,
    by_setting,
    colors_for,
    curve_styles,
    draw_with_band,
    draw_with_bars,
    legend_key,
    too_narrow,
)
from .panels import finish, new_panels, style_axes
from .rows import Row, choose_terms, is_number, plain, show_point, train_error_label

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_THRESHOLD = "interpolation threshold"
_TWIN_INCHES = 0.6  # of the ticks and label of a second y axis


def plot(
    rows: Sequence[Row],
    loss: str,
    *,
    x: str | None = None,
    hue: str | None = None,
    ax: Axes | None = None,
    threshold: float | str | None = "auto",
    terms: Sequence[str] | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    xscale: str | None = None,
    lines: bool | None = None,
    legend: bool = True,
    figsize: Size = None,
) -> Figure:
    """Draw the rows of ``figure_rows``, whose loss has the label ``loss``. See ``Sweep.plot``."""
    if not (threshold is None or threshold == "auto" or is_number(threshold)):
        raise ValueError(f"threshold must be 'auto', None or a place along x, not {threshold!r}")
    layout = Layout(by_setting(rows, x, hue), x, hue)
    _check_scale(xscale, layout)
    curves = layout.curves
    panel_each = ax is None and len(curves) > 1
    error_label = train_error_label(rows)
    shown = choose_terms(rows, terms, train_error=panel_each or error_label is None)

    panels = [ax] if ax is not None else new_panels(len(shown) if panel_each else 1, figsize)
    panel_of = {term: panels[index if panel_each else 0] for index, term in enumerate(shown)}
    twin = None
    if error_label is not None and "train_error" in shown and len(shown) > 1 and not panel_each:
        twin = panel_of["train_error"] = panels[0].twinx()

    joined = layout.numeric if lines is None else lines
    keys = list(zip(*panels[0].get_legend_handles_labels(), strict=True))  # what the caller drew before
    if len(curves) == 1:
        keys += _draw_one(panel_of, layout, joined)
    else:
        keys += _draw_family(panel_of, layout, joined, panel_each)
    keys += _draw_thresholds(panels, layout, threshold, panel_each)
    if "variance" in shown and any(map(too_narrow, curves)):
        keys.append(legend_key(TOO_NARROW, color="grey", **TOO_NARROW_STYLE))

    for panel in panels:
        style_axes(panel, layout, xscale)
        if xlabel is not None:
            panel.set_xlabel(xlabel)
    panels[0].set_ylabel(loss)
    if error_label is not None and "train_error" in shown:
        panel_of["train_error"].set_ylabel(error_label)
    if ylabel is not None:
        panels[0].set_ylabel(ylabel)
    if twin is not None:
        twin.spines["top"].set_visible(False)
        twin.update_datalim([(curves[0].places[0], 0)])
        twin.autoscale_view()
    return finish(panels, keys if legend else [], rows, own_figure=ax is None, gap=0 if twin is None else _TWIN_INCHES)


def _check_scale(xscale: str | None, layout: Layout) -> None:
    if xscale not in (None, "linear", "log"):
        raise ValueError(f"xscale must be 'linear', 'log' or None, not {xscale!r}")
    if xscale == "log" and not (layout.numeric and min(layout.places) >= 0):
        raise ValueError(f"xscale='log' needs numbers of at least 0, but {layout.x} has {list(layout.places)}")


def _join(style: Style, joined: bool) -> Style:
    return style if joined else {**style, "linestyle": ""}


def _spread(panel: Axes, layout: Layout, count: int, joined: bool) -> float:
    """Return the width, in points, over which ``count`` series stand side by side at one place."""
    if joined:
        return min(2.0 * count, 10)
    slot = 72 * panel.bbox.width / panel.figure.dpi / len(layout.places)
    return min(9.0 * count, 0.7 * slot)


def _draw_one(panel_of: dict[str, Axes], layout: Layout, joined: bool) -> list[tuple[Artist, str]]:
    """Draw one curve with a colour for each term, and return the legend's keys."""
    (curve,) = layout.curves
    count = len(panel_of)
    keys = []
    for index, (term, panel) in enumerate(panel_of.items()):
        style = _join(TERM_STYLES[term], joined)
        if joined and len(curve.places) > 1:
            draw_with_band(panel, curve, term, style)
        else:
            draw_with_bars(panel, curve, term, style, index, count, _spread(panel, layout, count, False))
        keys.append(legend_key(**style))
    return keys


def _family_styles(curves: Sequence[Curve], panel_each: bool) -> list[Style]:
    """Style each curve. In a shared panel the lines and markers belong to the terms, so only colours are left."""
    if panel_each:
        return curve_styles(curves)
    keys = [tuple(curve.point.values()) for curve in curves]
    return [{"color": color} for color in colors_for([key[0] if len(key) == 1 else key for key in keys])]


def _draw_family(panel_of: dict[str, Axes], layout: Layout, joined: bool, panel_each: bool) -> list[tuple[Artist, str]]:
    """Draw each curve in a colour and each term in a panel or a line style, and return the legend's keys."""
    curves = layout.curves
    styles = _family_styles(curves, panel_each)
    count = len(curves) * (1 if panel_each else len(panel_of))
    for place, (term, panel) in enumerate(panel_of.items()):
        spread = _spread(panel, layout, count, joined)
        for index, (curve, own) in enumerate(zip(curves, styles, strict=True)):
            style = _join({**TERM_STYLES[term], **own, "label": plain(f"{term}, {show_point(curve.point)}")}, joined)
            series = index if panel_each else place * len(curves) + index
            draw_with_bars(panel, curve, term, style, series, count, spread)
        if panel_each:
            panel.set_title(TERM_STYLES[term]["label"])

    keys = [
        legend_key(plain(show_point(curve.point)), **_join(style, joined or not panel_each))
        for curve, style in zip(curves, styles, strict=True)
    ]
    if len(layout.others) == 1 and all(is_number(curve.point[layout.others[0]]) for curve in curves):
        # The colours are in order, so some of them explain the rest.
        keys = [*keys[: -1 : math.ceil(len(keys) / MOST_CURVES)], keys[-1]]
    if not panel_each:
        keys += [legend_key(**_join({**TERM_STYLES[term], "color": "black"}, joined)) for term in panel_of]
    return keys


def _draw_thresholds(
    panels: Sequence[Axes], layout: Layout, threshold: Any, panel_each: bool
) -> list[tuple[Artist, str]]:
    """Draw a vertical line for each curve, or one for all where they agree, and return the legend's key."""
    if threshold != "auto":
        places = [threshold]
    else:
        places = [_threshold(curve) if layout.numeric else None for curve in layout.curves]
    if all(place is None for place in places):
        return []
    if len(set(places)) == 1:
        for panel in panels:
            panel.axvline(places[0], color=THRESHOLD_COLOR, linewidth=1.2, zorder=0, label=_THRESHOLD)
        return [legend_key(_THRESHOLD, color=THRESHOLD_COLOR, linewidth=1.2)]
    for place, style in zip(places, _family_styles(layout.curves, panel_each), strict=True):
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
