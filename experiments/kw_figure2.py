"""Kohavi and Wolpert (1996), Figure 2: a vote among the rows at the 1, 3 and 5 smallest distances."""

from common import UCI, Experiment, bars

import bvd_torch as bvd

experiment = Experiment(__doc__)
sets = experiment.uci()
members = experiment.pick(4, 50, 50)


def setup(data: str, neighbours: int) -> tuple[bvd.KNN, bvd.Data, bvd.Subsample]:
    return bvd.KNN(neighbours, ties="distances"), sets[data], bvd.Subsample(members, UCI[data][3])


table = experiment.sweep(setup, {"data": list(sets), "neighbours": [1, 3, 5]}).table("zero_one")
experiment.save(table, bars(table, "neighbours", f"Nearest neighbours, {members} members, given the pool"))
