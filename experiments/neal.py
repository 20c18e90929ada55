"""Neal et al. (2018): on MNIST, bias and variance over width, and the variance from the sample and from the seed.

Their variance from sampling is the term ``sample``. That from optimisation is ``seed`` and ``sample × seed`` together.
"""

from functools import partial

import torch
from common import Experiment, panels

import bvd_torch as bvd

experiment = Experiment(__doc__)
data = experiment.mnist()
epochs = experiment.pick(30, 30, 100)
widths = experiment.pick([5, 80], [5, 10, 20, 40, 80, 160, 320, 640], [5, 10, 20, 40, 100, 200, 400, 1000, 10_000])
bootstrap = experiment.pick(bvd.Bootstrap(3, 100), bvd.Bootstrap(20, 4000), bvd.Bootstrap(50))
size, levels = experiment.pick((100, 2), (4000, 5), (30_000, 10))
crossed = bvd.Crossed(size, samples=levels, seeds=levels)


def net(width: int) -> bvd.Net:
    model = partial(bvd.models.mlp, 784, [width], 10)
    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    return bvd.Net(model, epochs=epochs, batch_size=100, optimizer=sgd)


terms = experiment.sweep(lambda width: (net(width), data, bootstrap), {"width": widths}, "bootstrap")
sources = experiment.sweep(lambda width: (net(width), data, crossed), {"width": widths}, "crossed")

figure, (left, right) = panels(2, width=5.5)
terms.plot("squared", ax=left)
sources.plot_variance_sources("squared", ax=right)
left.set_title(f"{bootstrap.members} bootstrap samples")
right.set_title(f"{levels} samples × {levels} seeds")
experiment.save(terms.table("squared").join(sources.variance_sources("squared").filter(regex="sample|seed")), figure)
