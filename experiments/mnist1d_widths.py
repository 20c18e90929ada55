"""Greydanus and Kobak (2024): double descent of 40-w-w-10 on 4,000 rows of MNIST-1D with 13.5% wrong labels."""

from functools import partial

import torch
from common import Experiment, both_losses

import bvd_torch as bvd

WIDTHS = [2, 3, 4, 5, 7, 9, 12, 16, 21, 27, 36, 47, 61, 80, 104, 135, 177, 230, 300]
ROWS_AND_EPOCHS = (4000, 500)  # as in the paper, which trains one model at each width

experiment = Experiment(__doc__)
members, size, epochs = experiment.pick((3, 100, 2), (10, *ROWS_AND_EPOCHS), (50, *ROWS_AND_EPOCHS))
data = bvd.datasets.mnist1d(pool=5 * size, points=3 * size)


def setup(width: int) -> tuple[bvd.Net, bvd.Data, bvd.Disjoint]:
    model = partial(bvd.models.mlp, 40, [width, width], 10)
    sgd = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    net = bvd.Net(model, epochs=epochs, batch_size=100, optimizer=sgd)
    return net, data, bvd.Disjoint(members, size, label_noise=0.135)


result = experiment.sweep(setup, {"width": experiment.pick([2, 16], WIDTHS, WIDTHS)})
experiment.save(*both_losses(result, f"MNIST-1D, two hidden layers, {members} members"))
