"""Double descent of minimum-norm least squares, beside its closed form: over features, over rows, and with ridge.

Features are standard normal, the true weights have length 1, and the labels have noise of variance 1/4.
"""

from functools import cache

import numpy as np
from common import BIAS, VARIANCE, Experiment, legend_below, panels, stack

import bvd_torch as bvd

experiment = Experiment(__doc__)
members, points = experiment.pick((20, 200), (400, 2000), (2000, 10_000))
noise = 0.25
fixed = 40
counts = experiment.pick([10, 80], *[[4, 8, 14, 20, 26, 31, 35, 40, 45, 50, 58, 70, 90, 120, 160]] * 2)


@cache
def population(features: int, rows: int) -> bvd.Data:
    """Draw a pool with fresh rows for every member."""
    draws = np.random.default_rng([features, rows])
    weights = np.ones(features) / features**0.5
    x = draws.normal(size=(members * rows, features))
    x_eval = draws.normal(size=(points, features))
    y, y_eval = (draws.normal(values @ weights, noise**0.5) for values in (x, x_eval))
    return bvd.Data(x, y, x_eval, y_eval, expected=x_eval @ weights, noise=noise)


def setup(
    features: int = fixed, rows: int = fixed, ridge: float = 0
) -> tuple[bvd.LeastSquares, bvd.Data, bvd.Disjoint]:
    return bvd.LeastSquares(ridge), population(features, rows), bvd.Disjoint(members, rows)


def theory(features: int = fixed, rows: int = fixed) -> tuple[float, float]:
    """Return the closed form's bias and its variance, which is infinite within one of the threshold."""
    seen = min(1, rows / features)
    gap = abs(features - rows) - 1
    return (1 - seen) ** 2, seen * (1 - seen) + noise * min(features, rows) / gap if gap > 0 else np.inf


def with_ridge(features: int) -> tuple[bvd.LeastSquares, bvd.Data, bvd.Disjoint]:
    return setup(features, ridge=noise * features)  # the penalty that is best for these data


figure, axes = panels(3, width=4.4)
tables = {}
for ax, axis, other in zip(axes, ("features", "rows"), ("rows", "features"), strict=False):
    result = experiment.sweep(setup, {axis: counts}, axis)
    result.plot("squared", ax=ax, threshold=fixed, legend=False)
    places = range(counts[0], counts[-1] + 1)
    curves = np.array([theory(**{axis: place}) for place in places]).T
    for curve, color in zip(curves, (BIAS, VARIANCE), strict=True):
        ax.plot(places, curve, color=color, linewidth=5, alpha=0.3, zorder=1)
    ax.set_title(f"{fixed} {other}; broad lines are the theory")
    tables[axis] = result.table("squared")
    tables[axis][["theory_bias", "theory_variance"]] = [theory(**{axis: count}) for count in counts]
result = experiment.sweep(with_ridge, {"features": counts}, "ridge")
result.plot("squared", ax=axes[2], threshold=None, legend=False)
axes[2].set_title(f"{fixed} rows, with the best ridge")
for ax in axes:
    ax.set_ylim(-0.05, 3)
legend_below(figure)
experiment.save(stack("sweep", tables | {"ridge": result.table("squared")}), figure)
