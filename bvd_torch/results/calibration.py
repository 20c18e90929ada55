"""A run's calibration: its outputs after a held-out temperature, its calibration error and its reliability diagram."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._utils.arguments import check_int
from ..decompose import squared
from ..decompose.calibration import Reliability, folds_of, inverse_temperatures, reliability
from ..decompose.ensembles import variance_over_points
from ..decompose.spec import Predictions
from ..decompose.stats.jackknife import NoErrorBar
from ..decompose.training_rows import mean_where
from .plots import GREY, SERIES, Z_95, Size, finish_panel, new_panels
from .record import AnyRun, Record, as_logits, check_known_outputs, has_logits, has_votes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

_LEAST_SHARE = 0.005  # of the points, for a bin to be drawn


def calibrated(run: AnyRun) -> AnyRun:
    """Return the run with each member's logits divided by a temperature, which minimises its cross-entropy.

    The points, or their clusters, form five folds, and each gets the temperature of the other four. So no point
    sets its own. Each checkpoint and evaluation set has its own temperatures. No vote changes. The result has no
    modules, since those would not give its outputs.
    """

    def earlier_outputs(view: Record) -> Tensor | None:
        earlier = [with_temperatures(view.at(stop)._predictions).outputs for stop in (view.steps or view.epochs)[:-1]]
        return torch.stack(earlier, 1) if earlier else view._checkpoint_outputs

    main = with_temperatures(run._predictions)
    evaluations = {}
    for name, own in run._evaluations.items():
        view = run.on(name)
        outputs = with_temperatures(view._predictions).outputs
        evaluations[name] = replace(own, outputs=outputs, checkpoint_outputs=earlier_outputs(view))
    return replace(
        run,
        outputs=main.outputs,
        output=main.output,
        settings={**run.settings, "calibrated": True},
        modules=None,
        _checkpoint_outputs=earlier_outputs(run),
        _evaluations=evaluations,
    )


def with_temperatures(run: Predictions) -> Predictions:
    """Divide each member's logits at a point by the temperature that suits it best on the other folds of points."""
    truth, counted, clusters = _flat_labels(run, "a temperature")
    run = run if has_logits(run) else as_logits(run)
    logits = run.scores().flatten(1, -2)
    if run.output == "binary_logits":
        own = logits[..., 1] * truth
    else:
        own = logits.gather(2, truth.expand(logits.shape[:2])[..., None])[..., 0]
    if (own.isinf() & counted).any():
        raise ValueError("a member gives a label the probability of 0, and no temperature makes that loss finite")
    folds = folds_of(clusters)
    factors = inverse_temperatures(logits, own, counted, folds).to(logits.dtype)
    at_points = factors[:, folds.view(len(run.target), -1)[:, 0]]
    return replace(run, outputs=run.outputs * at_points.view(*at_points.shape, *[1] * (run.outputs.ndim - 2)))


def calibration(run: Record, *, bins: int = 15) -> DataFrame:
    """Give the expected calibration error of a ``member`` on average, and of the ``ensemble`` of all of them.

    It is the mean gap between the probability of the most probable class and its accuracy, in ``bins`` of equal
    width. The ensemble averages probabilities, and its ``stderr`` is over the points alone. Chance makes the
    estimate too high, so the 95% interval from ``low`` to ``high`` reaches further down than up.
    """
    import pandas as pd

    predictions = run._predictions
    _, counted, clusters = labels = _flat_labels(predictions, "calibration")
    members, ensemble = _reliabilities(class_probabilities(predictions), *labels, bins)
    member_error = _error_of_mean(predictions, torch.stack([own.pulls for own in members]), counted, clusters)
    ensemble_error = float(variance_over_points(ensemble.pulls.where(counted.any(0), torch.nan)[None], clusters).sqrt())
    return pd.DataFrame([_row("member", members, member_error), _row("ensemble", [ensemble], ensemble_error)])


def plot_reliability(run: Record, *, bins: int = 15, ax: Axes | None = None, figsize: Size = None) -> Figure:
    """Draw accuracy against confidence in the bins of ``calibration``, for a member and for the ensemble."""
    predictions = run._predictions
    truth, counted, clusters = _flat_labels(predictions, "calibration")
    probabilities = class_probabilities(predictions)
    members, ensemble = _reliabilities(probabilities, truth, counted, clusters, bins)
    count = len(members)
    pooled = reliability(
        probabilities.flatten(0, -2), truth.repeat(count), counted.flatten(), clusters.repeat(count), bins
    )
    curves = {
        f"a member, error {sum(float(own.error) for own in members) / count:.3f}": pooled,
        f"ensemble, error {float(ensemble.error):.3f}": ensemble,
    }
    ax = ax or new_panels(1, (4.5, 4.5) if figsize is None else figsize)[0]
    ax.plot([0, 1], [0, 1], color=GREY, linestyle=":", label="perfect calibration")
    for (label, own), (color, marker) in zip(curves.items(), SERIES, strict=False):
        sums = torch.stack([own.confidence, own.accuracy, own.noise])
        confidence, accuracy, noise = (sums / own.shares)[:, own.shares >= _LEAST_SHARE]
        reach = torch.stack([accuracy, 1 - accuracy]).clamp(min=0).minimum(Z_95 * noise).numpy()
        ax.errorbar(confidence, accuracy, reach, label=label, color=color, marker=marker, markersize=4, elinewidth=0.6)
    ax.set(xlim=(0, 1.02), ylim=(0, 1.02))
    return finish_panel(ax, "probability of the most probable class", "accuracy", whole_x=False, loc="lower right")


def class_probabilities(run: Predictions) -> Tensor:
    """Return each class's probability, along the last axis. Values are cut off at 0, and scaled to sum to 1."""
    if has_logits(run):
        return run.scores().softmax(-1)
    shares = run.outputs.clamp(min=torch.finfo(run.outputs.dtype).tiny)
    return shares / shares.sum(-1, keepdim=True)


def _flat_labels(run: Predictions, what: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return the labels, where they count ``(members, labels)``, and their clusters, numbered from 0.

    Each pixel, token or binary label stands by itself. A run without probabilities is refused, in the name of ``what``.
    """
    check_known_outputs(run)
    if not has_votes(run):
        raise ValueError(f"{what} needs classes or binary labels, but this run's task is regression")
    if not has_logits(run) and (run.outputs.min() < 0 or (run.outputs.sum(-1) - 1).abs().max() > 1e-3):
        raise ValueError(f"{what} needs logits or probabilities, but this run's outputs are values that are neither")
    members, points = run.outputs.shape[:2]
    positions = run.target[0].numel()
    counted = torch.ones(members, points, dtype=torch.bool, device="cpu") if run.mask is None else run.mask
    counted = counted.repeat_interleave(positions, 1)
    truth = run.target.flatten()
    if run.ignore_index is not None:
        counted = counted & (truth != run.ignore_index)
    clusters = (
        torch.arange(points, device="cpu") if run.clusters is None else run.clusters.unique(return_inverse=True)[1]
    )
    return truth.where(counted.any(0), 0), counted, clusters.repeat_interleave(positions)


def _reliabilities(
    probabilities: Tensor, truth: Tensor, counted: Tensor, clusters: Tensor, bins: int
) -> tuple[list[Reliability], Reliability]:
    """Bin each member's probabilities, and their mean."""
    bins = check_int(bins, "bins")
    flat = probabilities.flatten(1, -2)
    members = [reliability(own, truth, where, clusters, bins) for own, where in zip(flat, counted, strict=True)]
    return members, reliability(mean_where(flat, counted), truth, counted.any(0), clusters, bins)


def _error_of_mean(run: Predictions, pulls: Tensor, counted: Tensor, clusters: Tensor) -> float:
    """Return the standard error of the mean of ``(members, points)``, as it would be for a loss of this run."""
    # Any values that are not negative are the squared loss of their roots.
    roots = (pulls + 1).sqrt()
    mask = None if counted.all() else counted
    with suppress(NoErrorBar):
        terms = squared(roots, 0 * roots[0], groups=run.groups, clusters=clusters, mask=mask, unbiased=len(roots) > 1)
        return float(terms.stderr.loss)
    return math.nan


def _row(name: str, models: list[Reliability], stderr: float) -> dict[str, Any]:
    """Average the models' calibration errors, and give the mean its 95% interval."""
    values = [[own.error, own.largest_bias, own.confidence.sum(), own.accuracy.sum()] for own in models]
    error, bias, confidence, accuracy = torch.tensor(values, dtype=torch.float64, device="cpu").mean(0).tolist()
    return {
        "model": name,
        "calibration_error": error,
        "stderr": stderr,
        "low": max(error - bias - Z_95 * stderr, 0.0),
        "high": min(error + Z_95 * stderr, 1.0),
        "confidence": confidence,
        "accuracy": accuracy,
    }
