"""Runs and comparisons that several tests of results use."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch

import bvd_torch as bvd
from tests.support import measure, mixed_table, values


@cache
def table_run():
    x, y = mixed_table()
    data = bvd.Data.split(x.rename(columns={"v": "loss"}), y, pool=50, clusters=np.arange(80) // 2)
    return measure(bvd.KNN(3), data, bvd.Subsample(5, 20))


def everything(terms):
    return values(terms) + values(terms.stderr)


def cells(row):
    return values(row) + [row[f"{name}_stderr"] for name in ("loss", "bias", "variance", "noise")]


def with_head(run, output, outputs, target, **fields):
    fields = {"task": "regression", "classes": None, "clusters": None} | fields
    return replace(run, output=output, outputs=outputs, target=target, **fields)


def overconfident(members=5, points=400, factor=3.0):
    """Labels that follow the softmax of some logits, and members that exaggerate noisy copies of those."""
    truth = 2 * torch.randn(points, 4, dtype=torch.float64)
    labels = torch.multinomial(truth.softmax(1), 1)[:, 0]
    return factor * (truth + torch.randn(members, points, 4)), labels
