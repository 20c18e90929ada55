"""The figure of a run's training loss by epoch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LOG_SPAN = 30  # the factor between the largest and the least loss from which the axis is logarithmic


def history(history: Tensor, stopped_at: Tensor, ax: Axes | None) -> Figure:
    """``history`` is ``(members, epochs)`` with NaN after a member's end, and ``stopped_at`` is ``(members,)``."""
    import matplotlib.pyplot as plt
    from matplotlib.ticker import MaxNLocator

    # In the caller's panel there may be no room beside it, and falling curves leave a corner free.
    place: dict[str, Any] = {"loc": "best"}
    if ax is None:
        place = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        ax = plt.figure(figsize=(6.4, 4), layout="constrained").subplots()
    # The last epoch of a run that counts steps may be a short one.
    epochs = torch.arange(1.0, history.shape[1] + 1).clamp(max=float(stopped_at.max()))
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
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, fontsize="small", **place)
    figure: Figure = ax.figure.figure
    return figure
