"""How every figure is set up, and a run's learning curves."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch

from .._utils.arguments import check_positive
from .record import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Size = tuple[float, float] | None

Z_95 = 1.96
# The first six are Okabe and Ito's, which survive colour blindness.
BLUE, RED, GREEN, PURPLE, ORANGE, SKY, GREY = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#777777",
)
SERIES = ((BLUE, "o"), (RED, "s"), (GREEN, "^"))  # a colour and a marker
MOST_MARKERS = 30  # on one line

_PAGE_INCHES = 6.5  # the text of a paper's page
_LOG_SPAN = 30  # the factor between the largest and the least loss from which the axis is logarithmic


def new_panels(
    count: int, figsize: Size, *, columns: int = 2, height: float | None = None, sharey: bool = False
) -> list[Axes]:
    """Make a figure of ``count`` panels. Without a size it is as wide as a page; with one, that sets the columns."""
    import matplotlib.pyplot as plt

    if figsize is None:
        columns = min(count, columns)
        figsize = _PAGE_INCHES, height or (4.0 if count == 1 else 0.5 + 2.3 * math.ceil(count / columns))
    elif isinstance(figsize, tuple | list) and len(figsize) == 2:
        figsize = check_positive(figsize[0], "figsize's width"), check_positive(figsize[1], "figsize's height")
        columns = min(count, max(1, round(math.sqrt(count * figsize[0] / figsize[1]))))
    else:
        raise ValueError(f"figsize must be (width, height) in inches, not {figsize!r}")
    figure = plt.figure(figsize=figsize, layout="constrained")
    cells = list(figure.subplots(math.ceil(count / columns), columns, squeeze=False, sharey=sharey).flat)
    for spare in cells[count:]:
        spare.remove()
    return cells[:count]


def figure_of(ax: Axes) -> Figure:
    """Return the whole figure, where ``ax`` may be in a subfigure."""
    figure: Figure = ax.figure.figure
    return figure


def finish_panel(ax: Axes, xlabel: str, ylabel: str, *, whole_x: bool = True, **legend: Any) -> Figure:
    """Label one of a run's figures, and return it. ``whole_x`` keeps the ticks along x to whole numbers."""
    from matplotlib.ticker import MaxNLocator

    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    if whole_x:
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.legend(frameon=False, fontsize="small", **legend)
    return figure_of(ax)


def plot_history(run: Record, *, ax: Axes | None = None, figsize: Size = None) -> Figure:
    """Draw each member's training loss by epoch, their mean, and where members stopped before the others."""
    history, stopped_at = run.history, run.stopped_at
    if history is None or stopped_at is None or not history.numel():
        raise ValueError("this run has no training history; only a Net records one, after its first epoch")
    # In the caller's panel there may be no room beside it, and falling curves leave a corner free.
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if ax is None else {"loc": "best"}
    ax = ax or new_panels(1, figsize)[0]
    # The last epoch of a run that counts steps may be a short one.
    epochs = torch.arange(1.0, history.shape[1] + 1, device="cpu").clamp(max=float(stopped_at.max()))
    marker = "." if len(epochs) == 1 else ""
    opacity = min(0.6, 2 / len(history) ** 0.5)
    members = ax.plot(epochs, history.T, color=BLUE, linewidth=0.7, alpha=opacity, marker=marker)
    members[0].set_label("members")
    # It ends with the first stop, since the members that train longer are not typical.
    ax.plot(epochs, history.mean(0), color="black", marker=marker, label="mean")

    stopped = (stopped_at < stopped_at.max()).nonzero()[:, 0]
    if len(stopped):
        ends = stopped_at[stopped]
        losses = history[stopped, ends.ceil().long() - 1]
        ax.plot(ends, losses, "x", color=RED, markersize=5, label="stopped")

    finite = history[history.isfinite()]
    if len(finite) and 0 < _LOG_SPAN * finite.min() <= finite.max():
        ax.set_yscale("log")
    return finish_panel(ax, "epoch", "training loss", **place)
