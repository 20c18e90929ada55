"""The terms of a decomposition along an axis of the grid."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from ..arguments import one_of
from ..run import Run
from .rows import Entry, Row, collect, results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, with a marker and a line each, so that print and colour blindness lose nothing.
_STYLES: dict[str, dict[str, Any]] = {
    "loss": {"label": "loss", "color": "#000000", "marker": "o", "linestyle": "-"},
    "bias": {"label": "bias", "color": "#0072B2", "marker": "s", "linestyle": "--"},
    "variance": {"label": "variance", "color": "#D55E00", "marker": "^", "linestyle": "-."},
    "noise": {"label": "noise", "color": "#009E73", "marker": "d", "linestyle": (0, (5, 1, 1, 1, 1, 1))},
    "train_error": {"label": "training error", "color": "#777777", "marker": ".", "linestyle": ":"},
}
_LOSSES = {"zero_one": "zero-one loss", "squared": "squared loss"}
_INTERPOLATION = 1e-3


@dataclass(frozen=True)
class _Curve:
    """The points that differ only along x, in order. A failed point has no values."""

    label: str
    places: list[float]
    values: list[Mapping[str, Any]]

    def of(self, term: str) -> list[float]:
        return [values.get(term, math.nan) for values in self.values]

    def threshold(self) -> float | None:
        """The first place, coming from the side that does not interpolate, where the members do."""
        known = [(place, v["interpolates"]) for place, v in zip(self.places, self.values, strict=True) if v]
        for (before, fitted_before), (after, fitted_after) in pairwise(known):
            if fitted_before != fitted_after:
                return after if fitted_after else before
        return None


def interpolates(run: Run) -> bool:
    """Whether the median member gets at most 0.1% of its labels wrong, or leaves 0.1% of their variance."""
    scale = 1.0 if run.task == "classification" else float(run.target.var(0, correction=0).sum())
    return float(run.train_error.median()) <= _INTERPOLATION * scale


def plot(
    entries: Sequence[Entry],
    decomposition: str,
    *,
    x: str | None,
    hue: str | None,
    ax: Axes | None,
    threshold: float | str | None,
    **options: Any,
) -> Figure:
    import matplotlib.pyplot as plt

    rows = collect(entries, lambda run: [results(run, decomposition, **options) | {"interpolates": interpolates(run)}])
    rows = _spread_failures(rows)
    axes = {name: list(dict.fromkeys(row.point[name] for row in rows)) for name in rows[0].point}
    x, others = _roles(axes, x, hue)
    numeric = all(map(_is_number, axes[x]))
    if not (threshold is None or threshold == "auto" or _is_number(threshold)):
        raise ValueError(f"threshold must be 'auto', None or a value of {x}, not {threshold!r}")
    places = {value: value if numeric else place for place, value in enumerate(axes[x])}
    curves = _curves(rows, x, others, places)
    terms = [term for term in _STYLES if term != "noise" or any(v > 0 for c in curves for v in c.of("noise"))]
    marks = [(curve.threshold() if numeric else None) if threshold == "auto" else threshold for curve in curves]

    if ax is not None:
        panels = [ax]
    elif len(curves) == 1:
        panels = [plt.figure(figsize=(6, 4.2), layout="constrained").subplots()]
    else:
        panels = list(plt.figure(figsize=(3.3 * len(terms), 3.6), layout="constrained").subplots(1, len(terms)))
    if len(curves) == 1:
        _draw_one(panels[0], curves[0], terms, marks[0])
    else:
        _draw_family(panels, curves, terms, marks)
    for panel in panels:
        _dress(panel, x, places, numeric, crowded=len(panels) > 1)
    panels[0].set_ylabel(_LOSSES[decomposition])
    figure: Figure = panels[0].figure.figure
    return figure


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _roles(axes: dict[str, list[Any]], x: str | None, hue: str | None) -> tuple[str, list[str]]:
    """The axis along x, and those that tell the curves apart, ``hue`` first."""
    for role, name in (("x", x), ("hue", hue)):
        if name is not None:
            one_of(name, role, list(axes))
    free = [name for name in axes if name != hue]
    if (x is not None and x == hue) or not free:
        raise ValueError(f"x and hue must be different axes, but both would be {hue!r}")
    if x is None:
        x = max(free, key=lambda n: (len(axes[n]) > 1, all(map(_is_number, axes[n])), n == "width"))
    return x, ([hue] if hue else []) + [name for name in free if name != x and len(axes[name]) > 1]


def _spread_failures(rows: list[Row]) -> list[Row]:
    """A failed point has no epochs, so it gets those of the others, to leave a gap in each of their curves."""
    epochs = list(dict.fromkeys(row.point.get("epoch") for row in rows if not row.failure))
    return [
        Row({**row.point, "epoch": epoch}, {}, row.failure) if epoch is not None else row
        for row in rows
        for epoch in (epochs if row.failure and epochs and row.point.get("epoch") is None else [None])
    ]


def _curves(rows: Sequence[Row], x: str, others: list[str], places: dict[Any, float]) -> list[_Curve]:
    curves: dict[tuple[Any, ...], _Curve] = {}
    for row in sorted(rows, key=lambda row: places[row.point[x]]):
        key = tuple(row.point[name] for name in others)
        label = ", ".join(f"{name} = {_show(value)}" for name, value in zip(others, key, strict=True))
        curve = curves.setdefault(key, _Curve(label, [], []))
        curve.places.append(places[row.point[x]])
        curve.values.append(row.values)
    return list(curves.values())


def _draw_one(ax: Axes, curve: _Curve, terms: list[str], mark: Any) -> None:
    for term in terms:
        ax.plot(curve.places, curve.of(term), markersize=4, **_STYLES[term])
    if mark is not None:
        ax.axvline(mark, color="#CC79A7", linewidth=1.2, zorder=0, label="interpolation threshold")
    ax.legend(frameon=False, fontsize="small")


def _draw_family(panels: list[Axes], curves: list[_Curve], terms: list[str], marks: list[Any]) -> None:
    """A colour for each curve; and a panel for each term or, in the caller's one panel, a line style."""
    from matplotlib import colormaps
    from matplotlib.lines import Line2D

    colors = [colormaps["viridis"](0.85 * place / (len(curves) - 1)) for place in range(len(curves))]
    for place, term in enumerate(terms):
        panel = panels[place % len(panels)]
        for curve, color in zip(curves, colors, strict=True):
            style: dict[str, Any] = dict(_STYLES[term], color=color, label=_plain(f"{term}, {curve.label}"))
            panel.plot(curve.places, curve.of(term), markersize=4, **style)
        if len(panels) > 1:
            panel.set_title(_STYLES[term]["label"])
    for panel in panels:
        for mark, color in zip(marks, colors, strict=True):
            if mark is not None:
                panel.axvline(mark, color=color, linewidth=1, alpha=0.5, zorder=0)
    keys = [Line2D([], [], color=color) for color in colors]
    labels = [_plain(curve.label) for curve in curves]
    if len(panels) == 1:
        black: list[dict[str, Any]] = [dict(_STYLES[term], color="black") for term in terms]
        keys += [Line2D([], [], markersize=4, **style) for style in black]
        labels += [_STYLES[term]["label"] for term in terms]
    if any(mark is not None for mark in marks):
        keys.append(Line2D([], [], color="grey", marker="|", markersize=12, linestyle=""))
        labels.append("interpolation threshold")
    beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(panels) > 1 else {}
    panels[-1].legend(keys, labels, frameon=False, fontsize="small", **beside)


def _dress(ax: Axes, x: str, places: dict[Any, float], numeric: bool, *, crowded: bool) -> None:
    ticks = sorted(places, key=places.__getitem__)
    log = numeric and ticks[0] > 0 and (x == "width" or ticks[-1] >= 10 * ticks[0])
    if log:
        ax.set_xscale("log")
        ax.minorticks_off()
    if numeric:
        ticks = _thin(ticks, log, most=7 if crowded else 20)
    ax.set_xticks([places[value] for value in ticks], [_plain(_show(value)) for value in ticks])
    ax.set_xlabel(_plain(x))
    ax.update_datalim([(places[ticks[0]], 0)])
    ax.autoscale_view()
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", color="#EEEEEE")


def _thin(values: list[float], log: bool, most: int) -> list[float]:
    """The grid's own values as ticks, less those whose labels would touch."""
    at = [math.log(value) if log else value for value in values]
    kept = [0]
    for place in range(1, len(values)):
        letters = max(2.0, (len(_show(values[place])) + len(_show(values[kept[-1]]))) / 2)
        if at[place] - at[kept[-1]] >= (at[-1] - at[0]) / most * letters / 2.5:
            kept.append(place)
    return [values[place] for place in kept]


def _show(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _plain(text: str) -> str:
    """Matplotlib would read what lies between dollar signs as a formula."""
    return text.replace("$", r"\$")
