import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import bvd_torch as bvd
from tests.support import curves, measure, mixed_table


def branch(value, threshold):
    return None if pd.isna(value) else value if threshold is None else value > threshold


def textbook(rows, labels):
    """ID3 by recursion, as a function from a row to the class shares where it stops."""

    def cost(split):
        parts = {}
        for row, label in zip(rows, labels, strict=True):
            parts.setdefault(branch(row[split[0]], split[1]), []).append(label)
        entropy = -sum(n * math.log(n / len(part)) for part in parts.values() for n in Counter(part).values())
        return round(entropy, 8) if len(parts) > 1 else math.inf

    splits = []
    for name in rows[0]:
        known = sorted({row[name] for row in rows if not pd.isna(row[name])})
        words = known and isinstance(known[0], str)
        splits += [(name, t) for t in ([None] if words else [*((a + b) / 2 for a, b in pairwise(known)), math.inf])]
    name, threshold = best = min(splits, key=cost)
    children = {}
    if len(set(labels)) > 1 and cost(best) < math.inf:
        ways = [branch(row[name], threshold) for row in rows]
        for way in set(ways):
            kept = [at for at in range(len(rows)) if ways[at] == way]
            children[way] = textbook([rows[at] for at in kept], [labels[at] for at in kept])
    shares = np.bincount(labels, minlength=3) / len(labels)
    return lambda row: children.get(branch(row[name], threshold), lambda _: shares)(row)


@pytest.mark.parametrize("columns", [["a", "b", "u", "v"], ["a", "b"], ["u", "v"]])
@pytest.mark.parametrize("plan", [bvd.Subsample(6, 40), bvd.Bootstrap(6, 60)])
def test_against_a_recursive_tree(columns, plan):
    x, y = mixed_table()
    x, cells = x[columns], x[columns].to_dict("records")
    run = measure(bvd.ID3(), bvd.Data(x[:60], y[:60], x[60:], y[60:]), plan)
    for rows, outputs in zip(run.rows.tolist(), run.outputs, strict=True):
        tree = textbook([cells[row] for row in rows], y[rows].tolist())
        np.testing.assert_allclose(outputs, [tree(row) for row in cells[60:]], atol=2e-6)


def test_it_splits_without_gain_to_learn_exclusive_or():
    x, y = [[0.0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    data = bvd.Data(x, y, x, y, expected=[[1.0, 0], [0, 1], [0, 1], [1, 0]])
    assert measure(bvd.ID3(), data, bvd.Fixed(2)).zero_one().loss == 0


def test_regression_is_refused():
    with pytest.raises(ValueError, match="ID3 needs classes"):
        measure(bvd.ID3(), curves())
