"""Belkin et al. (2019): minimum-norm least squares on random Fourier features of MNIST, with one-hot labels."""

from common import Experiment, both_losses

import bvd_torch as bvd

experiment = Experiment(__doc__)
data = experiment.mnist()
members, size = experiment.pick((3, 40), (5, 2000), (10, 10_000))
ratios = experiment.pick([0.25, 1, 4], *[[0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9, 1, 1.1, 1.4, 2, 3, 6]] * 2)


def setup(features: int) -> tuple[bvd.LeastSquares, bvd.Data, bvd.Disjoint]:
    return bvd.LeastSquares(features=bvd.RandomFourier(features, scale=0.2)), data, bvd.Disjoint(members, size)


result = experiment.sweep(setup, {"features": [round(ratio * size) for ratio in ratios]})
title = f"Random Fourier features on {size:,} rows of MNIST, {members} members"
table, figure = both_losses(result, title, threshold=size)
figure.axes[0].set(yscale="log", ylim=(0.03, 200_000))
experiment.save(table, figure)
