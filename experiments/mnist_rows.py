"""MNIST's own most suspect training labels, and the training images that most influence a test image."""

from functools import partial

import pandas as pd
import torch
from common import Experiment
from matplotlib.figure import Figure

import bvd_torch as bvd

experiment = Experiment(__doc__)
data = experiment.mnist(normalize=(0.1307, 0.3081))
plan = bvd.Disjoint(experiment.pick(80, 300, 2000))
epochs = experiment.pick(5, 8, 20)
net = bvd.Net(
    partial(bvd.models.mlp, 784, [experiment.pick(16, 128, 256)], 10),
    epochs=epochs,
    optimizer=partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    scheduler=partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=epochs),
)
result = bvd.sweep(
    lambda model: (net, data, plan),
    {"model": ["mlp"]},
    out=experiment.folder(),
    device=experiment.device,
    predict_pool=True,
)
run = result.run(model="mlp")

SHOWN = 10
rows = run.by_row()
suspects = rows[rows.suspect].nsmallest(2 * SHOWN, "label_probability")
found = run.influence(1000)
pairs = found.drop_duplicates("row").head(SHOWN)
print(f"A member's test error is {run.zero_one().loss:.2%}. {rows.suspect.sum()} labels are suspect, ", end="")
print(f"and {found.attrs['found']} pairs have an influence.")

figure = Figure(figsize=(8, 5.2), layout="constrained")
top, bottom = figure.subfigures(2, squeeze=False).flat
top.suptitle("The training labels that the models doubt most: row, label → their suggestion", fontsize="medium")
bottom.suptitle(
    "The most influential training images, each above the test image whose logit margin it moves most",
    fontsize="medium",
)
upper, lower = top.subplots(2, SHOWN), bottom.subplots(2, SHOWN)
for ax, suspect in zip(upper.flat, suspects.itertuples(), strict=False):
    ax.imshow(data.x[suspect.row, 0], cmap="gray_r")
    ax.set_title(f"{suspect.row}\n{suspect.label} → {suspect.suggested}", fontsize="small")
for (above, below), pair in zip(lower.T, pairs.itertuples(), strict=False):
    above.imshow(data.x[pair.row, 0], cmap="gray_r")
    above.set_title(f"{pair.row}\nlabel {data.y[pair.row]}", fontsize="small")
    below.imshow(data.x_eval[pair.point, 0], cmap="gray_r")
    below.set_title(f"label {data.y_eval[pair.point]}\n{pair.influence:+.1f} ± {pair.stderr:.1f}", fontsize="small")
for ax in figure.axes:
    ax.set_axis_off()
experiment.save(pd.concat([suspects, pairs], ignore_index=True).convert_dtypes(), figure)
