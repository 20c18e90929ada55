"""Finding wrong labels on digits: ``Run.by_row`` with 20 members, beside cleanlab on five folds of the same net.

A tenth of the pool's labels are changed to another class. Each seed has its own pool, wrong labels and members.
"""

from functools import partial

import numpy as np
import pandas as pd
import torch
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from common import BIAS, VARIANCE, Experiment, panels
from sklearn.metrics import precision_recall_curve, precision_score, recall_score, roc_auc_score

import bvd_torch as bvd

experiment = Experiment(__doc__)
POOL = 1300
adam = partial(torch.optim.Adam, lr=0.01)
net = bvd.Net(partial(bvd.models.mlp, 64, [64], 10), epochs=experiment.pick(5, 60, 60), batch_size=64, optimizer=adam)
measure = partial(bvd.measure, net, device=experiment.device, progress=False)

figure, (ax,) = panels(1, width=6.5)
results = []
for seed in range(experiment.pick(1, 10, 10)):
    clean = bvd.datasets.digits(pool=POOL, seed=seed)
    draws = np.random.default_rng(seed)
    wrong = draws.permutation(POOL) < POOL // 10
    labels = (clean.y.numpy() + wrong * draws.integers(1, 10, POOL)) % 10

    rows = measure(bvd.Data(clean.x, labels, clean.x_eval, clean.y_eval), seed=seed, predict_pool=True).by_row()

    fold = draws.permutation(POOL) % 5
    folds = bvd.Indices([np.flatnonzero(fold != held_out) for held_out in range(5)])
    outputs = measure(bvd.Data.out_of_bag(clean.x, labels), folds, seed=seed).outputs
    probabilities = outputs[fold, np.arange(POOL)].softmax(1).numpy()

    methods = {
        "by_row, 20 members": (rows.label_probability, rows.suspect, BIAS),
        "cleanlab, 5 folds": (
            get_label_quality_scores(labels, probabilities),
            find_label_issues(labels, probabilities, n_jobs=1),
            VARIANCE,
        ),
    }
    for method, (quality, flags, color) in methods.items():
        precision, recall = precision_score(wrong, flags), recall_score(wrong, flags)
        auroc = roc_auc_score(wrong, -quality)
        results.append({"method": method, "seed": seed, "auroc": auroc, "precision": precision, "recall": recall})
        precisions, recalls, _ = precision_recall_curve(wrong, -quality)
        ax.plot(recalls, precisions, color=color, linewidth=0.8, alpha=0.5, label=f"{method}: ranking" * (seed == 0))
        ax.plot(recall, precision, "o" if color == BIAS else "^", color=color, label=f"{method}: flags" * (seed == 0))

ax.set(xlabel="recall of the wrong labels", ylabel="precision", xlim=(0.5, 1.01), ylim=(0.5, 1.01))
ax.set_title("Digits with 130 wrong labels in 1,300; a line for each seed")
ax.legend(frameon=False, loc="lower left")
experiment.save(pd.DataFrame(results), figure)
