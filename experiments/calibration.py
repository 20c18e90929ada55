"""What label smoothing does to cross-entropy before and after a temperature, and what an ensemble is worth."""

from functools import partial

import pandas as pd
import torch
from common import Experiment, panels

import bvd_torch as bvd

experiment = Experiment(__doc__)
data = bvd.datasets.digits(pool=400)
plan = bvd.Disjoint(experiment.pick(6, 40, 200))


def setup(smoothing: float) -> tuple[bvd.Net, bvd.Data, bvd.Disjoint]:
    model = partial(bvd.models.mlp, 64, [64], 10)
    adam = partial(torch.optim.Adam, lr=0.01)
    loss = torch.nn.CrossEntropyLoss(label_smoothing=smoothing)
    return bvd.Net(model, epochs=experiment.pick(20, 60, 60), batch_size=64, optimizer=adam, loss=loss), data, plan


result = experiment.sweep(setup, {"smoothing": [0.0, 0.1]})
smoothed = result.run(smoothing=0.1)

figure, axes = panels(3, width=3.7, height=3.6)
smoothed.plot_reliability(ax=axes[0])
smoothed.calibrated().plot_reliability(ax=axes[1])
result.run(smoothing=0.0).plot_ensemble_curve(sizes=range(1, min(plan.members, 10) + 1), ax=axes[2])
for ax, title in zip(axes, ["Label smoothing of 0.1", "The same after a temperature", "Ensembles"], strict=True):
    ax.set_title(title)
differences = [result.compare("cross_entropy", calibrated=calibrated) for calibrated in (False, True)]
experiment.save(pd.concat(differences, ignore_index=True), figure)
