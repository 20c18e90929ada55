"""Kohavi and Wolpert (1996), Section 3.1: a majority classifier, where 51% of the labels are heads and 49% tails.

At a point whose label is tails it errs a little over half the time, yet the vote of all members always does. A
definition that takes that vote's error for the bias is left with a negative variance.
"""

import warnings

import numpy as np
import pandas as pd
from common import BIAS, VARIANCE, Experiment, panels

import bvd_torch as bvd

experiment = Experiment(__doc__)
members = experiment.pick(5000, 100_000, 100_000)

# With an input that tells nothing, a tree is one leaf: the majority of its 11 rows.
data = bvd.Data(np.zeros((100, 1)), ["heads"] * 51 + ["tails"] * 49, np.zeros((1, 1)), ["tails"])
warnings.simplefilter("ignore", bvd.MissingClassWarning)  # a few samples of 11 rows are all heads or all tails
run = bvd.measure(bvd.ID3(), data, bvd.Bootstrap(members, 11))
definitions = ["kohavi-wolpert", "domingos", "james", "kong-dietterich", "breiman", "webb"]
table = pd.DataFrame({"definition": name, **run.zero_one(definition=name).as_dict()} for name in definitions)

figure, (ax,) = panels(1, width=8)
for shift, term, color in ((-0.27, "loss", "black"), (0, "bias", BIAS), (0.27, "variance", VARIANCE)):
    ax.bar(table.index + shift, table[term], 0.25, color=color, label=term)
ax.axhline(0, color="black", linewidth=0.8)
ax.set_xticks(table.index, definitions)
ax.set(xlabel="definition", ylabel="zero-one loss at a point labelled tails")
ax.legend(frameon=False)
experiment.save(table, figure)
