"""Nets and forests that fit their training rows exactly, and yet have little variance. On digits."""

from functools import partial

import torch
from common import Experiment, legend_below, panels, stack
from sklearn.ensemble import RandomForestClassifier

import bvd_torch as bvd

experiment = Experiment(__doc__)
data = bvd.datasets.digits()
size = 300
plan = bvd.Disjoint(experiment.pick(3, 30, 200), size)
widths, steps = experiment.pick(([2, 8], 5), *[([2, 4, 8, 16, 32, 64, 128, 256, 512], 500)] * 2)
trees = experiment.pick([1, 3], *[[1, 3, 5, 10, 20, 50, 100, 200]] * 2)


def net(width: int) -> tuple[bvd.Net, bvd.Data, bvd.Disjoint]:
    model = partial(bvd.models.mlp, 64, [width], 10)
    adam = partial(torch.optim.Adam, lr=0.01)
    return bvd.Net(model, steps=steps, batch_size=size, optimizer=adam), data, plan


def forest(trees: int) -> tuple[bvd.Estimator, bvd.Data, bvd.Disjoint]:
    """Set up a forest without the bootstrap, so that every tree fits every row."""
    return bvd.Estimator(RandomForestClassifier(trees, bootstrap=False), jobs=1), data, plan


results = {
    "One hidden layer": experiment.sweep(net, {"width": widths}, "nets"),
    "Random forest": experiment.sweep(forest, {"trees": trees}, "forests"),
}
figure, axes = panels(2)
for ax, (title, result) in zip(axes, results.items(), strict=True):
    result.plot("zero_one", ax=ax, legend=False)
    ax.set_title(title)
legend_below(figure)
experiment.save(stack("model", {title: result.table("zero_one") for title, result in results.items()}), figure)
