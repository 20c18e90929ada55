"""Yang et al. (2020): on MNIST the bias falls with width, and the variance has one peak.

Members train on five disjoint parts of the pool. As in the authors' code, pixels are standardised and the loss is
the squared error of the softmax, averaged over the ten classes.
"""

from functools import partial

import torch
from common import Experiment, both_losses

import bvd_torch as bvd

experiment = Experiment(__doc__)
data = experiment.mnist((0.1307, 0.3081))
members, epochs = experiment.pick((5, 30), (5, 200), (15, 200))
widths = experiment.pick(
    [1, 4, 32], [1, 2, 3, 4, 6, 10, 16, 32, 64, 128], [1, 2, 3, 4, 5, 6, 8, 10, 16, 32, 64, 256, 1000]
)


def loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    one_hot = labels[:, None] == torch.arange(10, device=labels.device)
    return (logits.softmax(-1) - one_hot.float()).square().mean()


def setup(width: int) -> tuple[bvd.Net, bvd.Data, bvd.Disjoint]:
    net = bvd.Net(
        partial(bvd.models.mlp, 784, [width], 10, bias=False),
        epochs=epochs,
        batch_size=128,
        loss=loss,
        optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=5e-4),
        scheduler=partial(torch.optim.lr_scheduler.StepLR, step_size=100, gamma=0.1),
        scheduler_step="epoch",
    )
    return net, data, bvd.Disjoint(members, len(data.y) // 5)


result = experiment.sweep(setup, {"width": widths})
experiment.save(*both_losses(result, f"One hidden layer on disjoint fifths of MNIST, {members} members"))
