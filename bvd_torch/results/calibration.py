"""A run's calibration: its error, and its outputs after a held-out temperature."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._utils.arguments import check_int
from ..decompose import compute
from ..decompose.calibration import Reliability, folds_of, inverse_temperatures, reliability
from ..decompose.ensembles import variance_over_points
from ..decompose.spec import Predictions, get_loss
from ..decompose.stats.jackknife import NoErrorBar
from ..decompose.training_rows import mean_where
from .record import as_logits, check_known_outputs, class_probabilities, has_logits, has_votes

if TYPE_CHECKING:
    from pandas import DataFrame

Z_95 = 1.96


@dataclass(frozen=True, eq=False)
class _Labels:
    """A run's labels along one axis, each pixel, token or binary label by itself. ``counted`` has the members first."""

    truth: Tensor
    counted: Tensor
    clusters: Tensor


def _labels(run: Predictions, what: str) -> _Labels:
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
    return _Labels(truth.where(counted.any(0), 0), counted, clusters.repeat_interleave(positions))


def calibrated(run: Predictions) -> Predictions:
    """Divide each member's logits at a point by the temperature that suits it best on the other folds of points."""
    labels = _labels(run, "a temperature")
    if not has_logits(run):
        outputs, output = as_logits(run.outputs, run.target)
        run = replace(run, outputs=outputs, output=output)
    logits = run.scores().flatten(1, -2)
    if run.output == "binary_logits":
        own = logits[..., 1] * labels.truth
    else:
        own = logits.gather(2, labels.truth.expand(logits.shape[:2])[..., None])[..., 0]
    if (own.isinf() & labels.counted).any():
        raise ValueError("a member gives a label the probability of 0, and no temperature makes that loss finite")
    folds = folds_of(labels.clusters)
    factors = inverse_temperatures(logits, own, labels.counted, folds).to(logits.dtype)
    at_points = factors[:, folds.view(len(run.target), -1)[:, 0]]
    return replace(run, outputs=run.outputs * at_points.view(*at_points.shape, *[1] * (run.outputs.ndim - 2)))


def reliabilities(run: Predictions, bins: int) -> tuple[list[Reliability], Reliability]:
    """Bin each member's predictions, and those of the ensemble that averages their probabilities."""
    labels = _labels(run, "calibration")
    bins = check_int(bins, "bins")
    probabilities = class_probabilities(run).flatten(1, -2)
    members = [
        reliability(own, labels.truth, counted, labels.clusters, bins)
        for own, counted in zip(probabilities, labels.counted, strict=True)
    ]
    mean = mean_where(probabilities, labels.counted)
    return members, reliability(mean, labels.truth, labels.counted.any(0), labels.clusters, bins)


def pooled_reliability(run: Predictions, bins: int) -> Reliability:
    """Bin the predictions of all members together."""
    labels = _labels(run, "calibration")
    members = len(run.outputs)
    probabilities = class_probabilities(run).flatten(0, -2)
    truth, clusters = labels.truth.repeat(members), labels.clusters.repeat(members)
    return reliability(probabilities, truth, labels.counted.flatten(), clusters, bins)


def calibration(run: Predictions, bins: int) -> DataFrame:
    import pandas as pd

    labels = _labels(run, "calibration")
    members, ensemble = reliabilities(run, bins)
    pulls = ensemble.pulls.where(labels.counted.any(0), torch.nan)
    errors = _error_of_mean(run, torch.stack([own.pulls for own in members]), labels)
    rows = [
        _row("member", members, errors),
        _row("ensemble", [ensemble], float(variance_over_points(pulls[None], labels.clusters).sqrt())),
    ]
    return pd.DataFrame(rows)


def _error_of_mean(run: Predictions, pulls: Tensor, labels: _Labels) -> float:
    """Return the standard error of the mean of ``(members, points)``, as it would be for a loss of this run."""
    # Any values that are not negative are the squared loss of their roots.
    roots = (pulls + 1).sqrt()
    mask = None if labels.counted.all() else labels.counted
    known = {"groups": run.groups, "clusters": labels.clusters, "mask": mask, "unbiased": len(roots) > 1}
    with suppress(NoErrorBar):
        terms = compute.decompose(get_loss("squared"), roots, target=0 * roots[0], scope=run.scope, **known)
        return float(terms.stderr.loss)
    return math.nan


def _row(name: str, models: list[Reliability], stderr: float) -> dict[str, object]:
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
