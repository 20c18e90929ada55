"""The classical trade-off: polynomials of growing degree and trees of growing depth, on 100 noisy values of a sine."""

import numpy as np
from common import Experiment, legend_below, panels, stack
from sklearn.tree import DecisionTreeRegressor

import bvd_torch as bvd

experiment = Experiment(__doc__)
members = experiment.pick(4, 300, 5000)
size = 100
deviation = 0.5
draws = np.random.default_rng(0)
x = draws.uniform(-1, 1, members * size)
points = draws.uniform(-1, 1, 2000)
y, y_eval = (draws.normal(np.sin(2 * np.pi * values), deviation) for values in (x, points))
data = bvd.Data(x, y, points, y_eval, expected=np.sin(2 * np.pi * points), noise=deviation**2)
plan = bvd.Disjoint(members, size)

polynomials = experiment.sweep(
    lambda degree: (bvd.LeastSquares(features=bvd.Polynomial(degree)), data, plan),
    {"degree": experiment.pick([0, 7], [*range(16)], [*range(16)])},
    "polynomials",
)
trees = experiment.sweep(
    lambda depth: (bvd.Estimator(DecisionTreeRegressor(max_depth=depth), jobs=1), data, plan),
    {"depth": experiment.pick([1, 9], [*range(1, 13)], [*range(1, 13)])},
    "trees",
)

figure, axes = panels(2)
for ax, result, title in zip(axes, (polynomials, trees), ("Polynomials", "Regression trees"), strict=True):
    result.plot("squared", ax=ax, legend=False)
    ax.set(title=title, ylim=(0, 1))
legend_below(figure)
experiment.save(stack("model", {"polynomial": polynomials.table("squared"), "tree": trees.table("squared")}), figure)
