"""A run's own figures: its learning curves, its reliability diagram and its ensemble curves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._utils.arguments import check_positive
from ..decompose.prepared import GIVEN_POOL
from ..decompose.spec import Predictions
from .calibration import Z_95, pooled_reliability, reliabilities

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

Size = tuple[float, float] | None

PAGE_INCHES = 6.5  # the text of a paper's page
_LOG_SPAN = 30  # the factor between the largest and the least loss from which the axis is logarithmic
_STYLES = (("#0072B2", "o"), ("#D55E00", "s"), ("#009E73", "^"))


def check_size(figsize: Any) -> tuple[float, float]:
    if not isinstance(figsize, tuple | list) or len(figsize) != 2:
        raise ValueError(f"figsize must be (width, height) in inches, not {figsize!r}")
    return check_positive(figsize[0], "figsize's width"), check_positive(figsize[1], "figsize's height")


def figure_of(ax: Axes) -> Figure:
    """Return the whole figure, where ``ax`` may be in a subfigure."""
    figure: Figure = ax.figure.figure
    return figure


def _panel(ax: Axes | None, figsize: Size, default: tuple[float, float] = (PAGE_INCHES, 4)) -> Axes:
    import matplotlib.pyplot as plt

    if ax is None:
        ax = plt.figure(figsize=default if figsize is None else check_size(figsize), layout="constrained").subplots()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _count_along_x(ax: Axes) -> None:
    from matplotlib.ticker import MaxNLocator

    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def history(history: Tensor, stopped_at: Tensor, ax: Axes | None, figsize: Size) -> Figure:
    """Draw ``(members, epochs)``, which is NaN after a member's end. ``stopped_at`` is ``(members,)``."""
    # In the caller's panel there may be no room beside it, and falling curves leave a corner free.
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if ax is None else {"loc": "best"}
    ax = _panel(ax, figsize)
    # The last epoch of a run that counts steps may be a short one.
    epochs = torch.arange(1.0, history.shape[1] + 1, device="cpu").clamp(max=float(stopped_at.max()))
    marker = "." if len(epochs) == 1 else ""
    opacity = min(0.6, 2 / len(history) ** 0.5)
    members = ax.plot(epochs, history.T, color="#0072B2", linewidth=0.7, alpha=opacity, marker=marker)
    members[0].set_label("members")
    # It ends with the first stop, since the members that train longer are not typical.
    ax.plot(epochs, history.mean(0), color="black", marker=marker, label="mean")

    stopped = (stopped_at < stopped_at.max()).nonzero()[:, 0]
    if len(stopped):
        ends = stopped_at[stopped]
        losses = history[stopped, ends.ceil().long() - 1]
        ax.plot(ends, losses, "x", color="#D55E00", markersize=5, label="stopped")

    finite = history[history.isfinite()]
    if len(finite) and 0 < _LOG_SPAN * finite.min() <= finite.max():
        ax.set_yscale("log")
    ax.set(xlabel="epoch", ylabel="training loss")
    _count_along_x(ax)
    ax.legend(frameon=False, fontsize="small", **place)
    return figure_of(ax)


def reliability(run: Predictions, bins: int, ax: Axes | None, figsize: Size) -> Figure:
    """Draw each bin's accuracy against its confidence, with a 95% interval, where it has 0.5% of the points."""
    members, ensemble = reliabilities(run, bins)
    curves = [
        ("a member", pooled_reliability(run, bins), sum(float(own.error) for own in members) / len(members)),
        ("ensemble", ensemble, float(ensemble.error)),
    ]
    ax = _panel(ax, figsize, (4.5, 4.5))
    ax.plot([0, 1], [0, 1], color="#777777", linestyle=":", label="perfect calibration")
    for (name, own, error), (color, marker) in zip(curves, _STYLES, strict=False):
        sums = torch.stack([own.confidence, own.accuracy, own.noise])
        confidence, accuracy, noise = (sums / own.shares)[:, own.shares >= 0.005]
        reach = torch.stack([accuracy, 1 - accuracy]).clamp(min=0).minimum(Z_95 * noise)
        style: dict[str, Any] = {"color": color, "marker": marker, "markersize": 4, "elinewidth": 0.6}
        ax.errorbar(confidence, accuracy, reach.numpy(), label=f"{name}, error {error:.3f}", **style)
    ax.set(xlabel="probability of the most probable class", ylabel="accuracy", xlim=(0, 1.02), ylim=(0, 1.02))
    ax.legend(frameon=False, fontsize="small", loc="lower right")
    return figure_of(ax)


def ensemble_curves(curves: Sequence[DataFrame], loss: str, ax: Axes | None, figsize: Size) -> Figure:
    """Draw tables of ``Run.ensemble_curve`` with their 95% intervals as bands."""
    ax = _panel(ax, figsize)
    for curve, (color, marker) in zip(curves, _STYLES, strict=False):
        way = curve["combine"].iloc[0]
        for column, line, among in (("loss", "-", ""), ("deep_loss", "--", ", one training set")):
            if column in curve:
                label = ("vote" if way == "votes" else f"mean of {way}") + among
                dot = marker if len(curve) <= 30 else ""
                ax.plot(curve.k, curve[column], color=color, marker=dot, markersize=4, linestyle=line, label=label)
                reach = Z_95 * curve[f"{column}_stderr"]
                low, high = curve[column] - reach, curve[column] + reach
                ax.fill_between(curve.k, low, high, color=color, alpha=0.1, linewidth=0.5)
    given = curves[0]["scope"].iloc[0] == GIVEN_POOL
    ax.set(xlabel="members in the ensemble", ylabel=f"{loss}, {GIVEN_POOL}" if given else loss)
    _count_along_x(ax)
    ax.legend(frameon=False, fontsize="small")
    return figure_of(ax)
