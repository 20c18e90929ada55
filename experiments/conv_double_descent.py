"""Double descent of a convolutional net over width and over epochs, as Nakkiran et al. (2019) report it for CIFAR-10.

The net is their five-layer CNN. Digits of 8×8 pixels are small enough for the wider ones to interpolate on a CPU.
"""

from functools import partial

import torch
from common import Experiment, legend_below, panels
from torch import nn

import bvd_torch as bvd

WIDTHS = [1, 2, 3, 4, 6, 8, 12, 16]
EPOCHS = [2, 3, 4, 5, 7, 10, 14, 20, 25, 30, 40, 50, 70, 100]

experiment = Experiment(__doc__, takes_widths=True)
widths = experiment.widths or experiment.pick([1, 6], WIDTHS, WIDTHS)
epochs = experiment.pick([2, 30, 40], EPOCHS, EPOCHS)
members, size = experiment.pick((3, 100), (20, 700), (50, 700))
data = bvd.datasets.digits(pool=1400)


def conv_net(width: int) -> nn.Module:
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), bvd.models.cnn(width, channels=1))


def setup(width: int) -> tuple[bvd.Net, bvd.Data, bvd.Disjoint]:
    adam = partial(torch.optim.Adam, lr=0.003)
    net = bvd.Net(partial(conv_net, width), epochs=epochs[-1], batch_size=100, optimizer=adam, checkpoints=epochs[:-1])
    return net, data, bvd.Disjoint(members, size, label_noise=0.2)


result = experiment.sweep(setup, {"width": widths})
figure, axes = panels(3, width=4.0, height=4.1)
for ax, epoch in zip(axes, (30, epochs[-1]), strict=False):
    result.plot("zero_one", x="width", where={"epoch": epoch}, ax=ax, legend=False)
    ax.set_title(f"after {epoch} epochs")
result.plot("zero_one", x="epoch", where={"width": widths[-1]}, ax=axes[2], legend=False)
axes[2].set_title(f"width {widths[-1]}")
legend_below(figure)
figure.suptitle(f"A five-layer CNN on disjoint sets of {size} digits with 20% wrong labels, {members} members")
experiment.save(result.table("zero_one"), figure)
