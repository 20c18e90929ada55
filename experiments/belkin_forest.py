"""Belkin et al. (2019): on MNIST, one tree gains leaves until it fits its rows, and then trees are added."""

from common import Experiment, both_losses
from sklearn.ensemble import RandomForestClassifier

import bvd_torch as bvd

experiment = Experiment(__doc__)
data = experiment.mnist()
members, size = experiment.pick((3, 100), (10, 10_000), (50, 10_000))
leaves, trees = experiment.pick(([4, 100], [3]), *[([10, 30, 100, 300, 1000, 3000], [2, 5, 10, 20])] * 2)
shapes = {f"{count}/1": (count, 1) for count in leaves} | {f"{leaves[-1]}/{n}": (leaves[-1], n) for n in trees}


def setup(forest: str) -> tuple[bvd.Estimator, bvd.Data, bvd.Disjoint]:
    estimator = RandomForestClassifier(shapes[forest][1], max_leaf_nodes=shapes[forest][0], bootstrap=False)
    return bvd.Estimator(estimator, jobs=experiment.pick(1, None, None)), data, bvd.Disjoint(members, size)


result = experiment.sweep(setup, {"forest": list(shapes)})
title = f"Forests without the bootstrap on {size:,} rows of MNIST, {members} members"
experiment.save(*both_losses(result, title, lines=True, xlabel="most leaves / trees"))
