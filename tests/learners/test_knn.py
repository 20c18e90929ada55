import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import bvd_torch as bvd
from tests.support import blobs, curves, measure, mixed_table


@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize("data", [blobs(), curves(2)], ids=["classes", "values"])
def test_it_is_scikit_learns_without_ties(data, k, device):
    run = measure(bvd.KNN(k), data, device=device)
    for rows, outputs in zip(run.rows, run.outputs, strict=True):
        theirs = (KNeighborsClassifier if data.classes else KNeighborsRegressor)(k)
        theirs.fit(data.x[rows].numpy(), data.y[rows].numpy())
        predict = theirs.predict_proba if data.classes else theirs.predict
        np.testing.assert_allclose(outputs, predict(data.x_eval.numpy()), atol=2e-6)
    assert (run.train_error == 0).all() == (k == 1)


@pytest.mark.parametrize("ties", ["rows", "distances"])
@pytest.mark.parametrize("k", [1, 3])
def test_nominal_and_missing_values_against_a_brute_force(k, ties, device):
    x, y = mixed_table()
    ranges = x[:60].select_dtypes("number").agg(lambda column: column.max() - column.min())

    def apart(name, a, b):
        if pd.isna(a) or pd.isna(b):
            return pd.isna(a) != pd.isna(b)
        return ((a - b) / ranges[name]) ** 2 if name in ranges else a != b

    cells = x.to_dict("records")
    distances = np.array([[sum(apart(n, a[n], b[n]) for n in a) for b in cells[:60]] for a in cells[60:]]).round(9)
    run = measure(bvd.KNN(k, ties=ties), bvd.Data(x[:60], y[:60], x[60:], y[60:]), device=device)
    for rows, outputs in zip(run.rows.numpy(), run.outputs, strict=True):
        for own, found in zip(distances[:, rows], outputs, strict=True):
            last = (np.sort(own) if ties == "rows" else np.unique(own))[k - 1]
            votes = (own < last) + (own == last) * ((k - sum(own < last)) / sum(own == last) if ties == "rows" else 1)
            np.testing.assert_allclose(found, np.bincount(y[rows], votes, 3) / votes.sum(), atol=2e-6)


def test_a_tied_vote_is_broken_at_random():
    data = bvd.Data([[-1.0], [1.0]], [0, 1], torch.zeros(500, 1), [0] * 500)
    terms = measure(bvd.KNN(1), data, bvd.Fixed(10)).zero_one()
    assert terms.loss == pytest.approx(0.5, abs=0.03)
    assert terms.variance == pytest.approx(0.25, abs=0.02)


@pytest.mark.slow
def test_kohavi_and_wolperts_satimage(shared_data):
    data = bvd.datasets.table(shared_data / "uci/satimage.tsv.gz", "target", pool=500)
    terms = measure(bvd.KNN(1, ties="distances"), data, bvd.Subsample(20, 250)).zero_one()
    assert (float(terms.bias), float(terms.variance)) == pytest.approx((0.103, 0.055), abs=0.01)


def test_more_neighbours_than_rows_are_refused():
    with pytest.raises(ValueError, match="27 rows, but is 28"):
        measure(bvd.KNN(28))
