"""Nakkiran et al. (2019): ResNet-18 on CIFAR-10 with 15% wrong labels, crops and flips, over width and epochs.

The full size needs a GPU and days. The default has a fiftieth of the rows, and a larger learning rate to make up
for far fewer steps.
"""

from functools import partial

import torch
from common import Experiment

import bvd_torch as bvd

experiment = Experiment(__doc__, takes_widths=True)
data = experiment.cifar10()
rate = experiment.pick(2e-2, 3e-3, 1e-4)
widths = experiment.widths or experiment.pick([1, 2], [1, 2, 4], [*range(1, 13), 14, 16, 20, 24, 32, 48, 64])
epochs = experiment.pick([1, 12], [1, 2, 5, 10, 20, 40, 70, 100], [1, 3, 10, 30, 100, 200, 400, 1000, 2000, 4000])
members, size = experiment.pick((2, 16), (3, 1000), (5, 50_000))
plan = bvd.Subsample(members, size, label_noise=0.15)


def setup(width: int) -> tuple[bvd.Net, bvd.Data, bvd.Subsample]:
    model = partial(bvd.models.resnet18, width)
    adam = partial(torch.optim.Adam, lr=rate)
    return (
        bvd.Net(model, epochs=epochs[-1], optimizer=adam, augment=bvd.CropFlip(), checkpoints=epochs[:-1]),
        data,
        plan,
    )


result = experiment.sweep(setup, {"width": widths})
figure = result.plot("zero_one", x="epoch", hue="width") if len(widths) < 8 else result.plot_heat_map("zero_one")
figure.suptitle(f"ResNet-18 on {size:,} rows of CIFAR-10 with 15% wrong labels, {members} members")
experiment.save(result.table("zero_one"), figure)
