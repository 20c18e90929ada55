"""Straight lines fitted to many samples of a curve, and the bias, variance and noise at x = 5."""

import numpy as np
from common import BIAS, NOISE, VARIANCE, Experiment, panels

import bvd_torch as bvd

experiment = Experiment(__doc__)
members = experiment.pick(50, 1000, 10_000)
size = 20
deviation = 2.0
draws = np.random.default_rng(0)


def expected(x: np.ndarray) -> np.ndarray:
    return 2 + x + 0.25 * (x - 5) ** 2


x = draws.uniform(0, 10, members * size)
points = np.linspace(0, 10, 101)
y, y_eval = (draws.normal(expected(values), deviation) for values in (x, points))
data = bvd.Data(x, y, points, y_eval, expected=expected(points), noise=deviation**2)
run = bvd.measure(bvd.LeastSquares(intercept=True), data, bvd.Disjoint(members, size), device=experiment.device)
table = run.by_point().assign(x=points)[["x", "loss", "bias", "variance", "noise"]][::10]

lines = run.outputs[..., 0].numpy()
at = 50
terms = table.loc[50]
figure, (fits, near) = panels(2)
fits.plot(points, lines[:40].T, color=VARIANCE, alpha=0.2, linewidth=1)
fits.plot([], color=VARIANCE, alpha=0.5, label="40 members' fits")
fits.plot(x[run.rows[0]], y[run.rows[0]], ".", color="grey", label="one training set")
fits.plot(points, lines.mean(0), color="black", label="mean fit")
fits.plot(points, expected(points), "--", color=NOISE, label="expected label")
fits.axvline(5, color="grey", linewidth=0.8)
fits.set(xlabel="x", ylabel="y")
style = {"bins": 30, "density": True, "orientation": "horizontal", "alpha": 0.6}
labels = draws.normal(expected(points[at]), deviation, 10_000)
label = expected(points[at])
near.hist(labels, color=NOISE, label=f"labels: noise {terms.noise:.2f}", **style)  # type: ignore[arg-type]
near.hist(lines[:, at], color=VARIANCE, label=f"fits: variance {terms.variance:.2f}", **style)  # type: ignore[arg-type]
gap = f"gap between their means, squared: bias {terms.bias:.2f}"
near.plot([0.05, 0.05], [label, lines[:, at].mean()], "_-", color=BIAS, linewidth=3, markersize=14, label=gap)
near.set(xlabel="density", ylim=fits.get_ylim(), ylabel="y", title=f"At x = 5 the expected loss is {terms.loss:.2f}")
for ax in (fits, near):
    ax.legend(frameon=False, fontsize="small", loc="upper left")
experiment.save(table, figure)
