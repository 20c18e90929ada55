"""Belkin et al. (2019): one hidden layer on MNIST, trained on the squared loss, each net from a fresh start.

They place the interpolation threshold where the parameters number ten times the rows.
"""

from functools import partial

import torch
from common import Experiment, both_losses

import bvd_torch as bvd

experiment = Experiment(__doc__)
data, (members, size, epochs) = experiment.mnist(), experiment.pick((3, 100, 150), (4, 1000, 3000), (10, 4000, 6000))
widths = experiment.pick(
    [2, 30], [3, 5, 7, 10, 13, 16, 20, 28, 40, 64, 100, 200], [4, 7, 10, 15, 20, 30, 40, 45, 50, 55, 65, 100, 300, 1000]
)


def setup(width: int) -> tuple[bvd.Net, bvd.Data, bvd.Subsample]:
    model, sgd = partial(bvd.models.mlp, 784, [width], 10), partial(torch.optim.SGD, lr=0.002, momentum=0.95)
    net = bvd.Net(model, epochs=epochs, batch_size=200, optimizer=sgd, loss="squared")
    return net, data, bvd.Subsample(members, size)


result = experiment.sweep(setup, {"width": widths})
experiment.save(*both_losses(result, f"One hidden layer on {size:,} rows of MNIST, {members} members"))
