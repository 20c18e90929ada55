"""Kohavi and Wolpert (1996), Figure 1: the bias of ID3 as estimated from N members, corrected and not.

One large ensemble is cut into many of N members. Its own corrected bias stands for the truth, against which each
estimate's squared error tests the paper's footnote, that the corrected one errs less.
"""

import pandas as pd
import torch
from common import BIAS, UCI, VARIANCE, Experiment, legend_below, panels

import bvd_torch as bvd

experiment = Experiment(__doc__)
members, counts = experiment.pick((40, [2, 5]), (2000, [2, 3, 5, 10, 20, 50]), (5000, [2, 3, 5, 10, 20, 50, 100]))

rows = []
for name, data in experiment.uci().items():
    run = bvd.measure(bvd.ID3(), data, bvd.Subsample(members, UCI[name][3]))
    votes = run.outputs.argmax(-1)
    truth = float(run.zero_one().bias)
    for count in counts:
        ensembles = votes.split(count)[: members // count]
        row = {"data": name, "members": count, "truth": truth}
        for estimator, unbiased in (("uncorrected", False), ("corrected", True)):
            found = torch.stack([bvd.zero_one(part, run.target, unbiased=unbiased).bias for part in ensembles])
            row |= {estimator: float(found.mean()), f"{estimator}_mse": float((found - truth).square().mean())}
        rows.append(row)
table = pd.DataFrame(rows)

figure, axes = panels(3, 3, width=3.2, height=2.4)
for ax, (title, part) in zip(axes, table.groupby("data", sort=False), strict=False):
    for estimator, color, marker in (("uncorrected", VARIANCE, "^"), ("corrected", BIAS, "s")):
        ax.plot(part.members, part[estimator], color=color, marker=marker, markersize=4, label=estimator)
    ax.axhline(part.truth.iloc[0], color="grey", linestyle=":", label=f"from all {members:,} members")
    ax.set(title=title, xscale="log", xlabel="members", ylabel="bias given the pool")
    ax.set_xticks(counts, map(str, counts))
    ax.minorticks_off()
legend_below(figure)
experiment.save(table, figure)
