"""``Aggregated`` and ``Estimator``, and what holds for every learner."""

import numpy as np
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import ExtraTreeClassifier

import bvd_torch as bvd
from tests.support import assert_same, blobs, curves, measure, mixed_table, net64

LEARNERS = {
    "least squares": lambda n: bvd.LeastSquares(features=bvd.RandomReLU(10 * n)),
    "knn": lambda n: bvd.KNN(2 * n),
    "aggregated id3": lambda n: bvd.Aggregated(bvd.ID3(), 4 * n, 0.7),
    "aggregated net": lambda n: bvd.Aggregated(net64(checkpoints=[1], epochs=1 + n), 2, 0.7, combine="average"),
    "estimator": lambda n: bvd.Estimator(make_pipeline(StandardScaler(), ExtraTreeClassifier(max_depth=3 * n)), jobs=1),
}


@pytest.mark.parametrize("make", LEARNERS.values(), ids=LEARNERS)
def test_a_stored_sweep_is_extended_and_knows_its_learner(make, tmp_path):
    def sweep(n, members):
        grid = {"size": [27]}
        return bvd.sweep(
            lambda size: (make(n), blobs(), bvd.Subsample(members, size)), grid, out=tmp_path, progress=False
        )

    sweep(1, 2)
    assert_same(sweep(1, 4).run(size=27), measure(make(1)))
    with pytest.raises(ValueError, match=r"other settings: .*learner"):
        sweep(2, 4)


def test_copies_draw_without_replacement_from_their_members_rows():
    # Each row's value is its own one-hot vector, so the mean over a copy's rows shows which they are.
    data = bvd.Data(torch.zeros(10, 1), torch.eye(10).double(), torch.zeros(1, 1), torch.zeros(1, 10))
    for copies in (1, 400):
        run = measure(bvd.Aggregated(bvd.LeastSquares(intercept=True), copies, 0.5), data, bvd.Subsample(3, 6))
        own = run.outputs[:, 0].gather(1, run.rows)
        torch.testing.assert_close(own.sum(1), torch.ones(3).double())
        expected = torch.tensor([0, 0, 0, 1 / 3, 1 / 3, 1 / 3] if copies == 1 else [1 / 6] * 6).double()
        assert (own.sort().values - expected).abs().max() < (1e-7 if copies == 1 else 0.03)


def test_bagged_copies_draw_with_replacement():
    data = bvd.Data(torch.zeros(50, 1), torch.eye(50).double(), torch.zeros(1, 1), torch.zeros(1, 50))
    run = measure(bvd.Aggregated(bvd.LeastSquares(intercept=True), 1, 1.0, replacement=True), data, bvd.Fixed(60))
    counts = (50 * run.outputs[:, 0]).round()
    assert (counts.sum(1) == 50).all() and (counts > 0).double().mean() == pytest.approx(1 - 0.98**50, abs=0.02)


def test_copies_on_all_rows_vote_as_one():
    alone, voted = measure(bvd.KNN(1)), measure(bvd.Aggregated(bvd.KNN(1), 3, 1.0))
    assert_same(voted, alone)


@pytest.mark.parametrize(
    ("estimator", "data", "method"),
    [
        (make_pipeline(StandardScaler(), LogisticRegression()), blobs(), "predict_proba"),
        (Ridge(), curves(2), "predict"),
        (SVC(), blobs(), "one-hot"),
    ],
)
def test_an_estimator_is_fitted_on_each_members_rows(estimator, data, method):
    run = measure(bvd.Estimator(estimator, jobs=1), data)
    assert not hasattr(estimator, "n_features_in_")
    for rows, outputs in zip(run.rows, run.outputs, strict=True):
        estimator.fit(data.x[rows].numpy(), data.y[rows].numpy())
        found = getattr(estimator, method, estimator.predict)(data.x_eval.numpy())
        np.testing.assert_allclose(outputs, np.eye(3)[found] if method == "one-hot" else found, atol=1e-10)


def test_members_are_seeded_apart_and_alike_in_any_number_of_jobs():
    serial, parallel = (
        measure(bvd.Estimator(ExtraTreeClassifier(random_state=0), jobs=jobs), plan=bvd.Fixed(4)) for jobs in (1, 2)
    )
    assert_same(parallel, serial, tolerance=0)


def test_a_class_that_a_members_rows_lack_keeps_its_column():
    data = bvd.Data([[0.0], [1], [2], [3]], list("aacc"), [[3.0], [1.5]], list("cb"))
    with pytest.warns(bvd.MissingClassWarning):
        run = measure(bvd.Estimator(LogisticRegression(), jobs=1), data, bvd.Subsample(8, 2))
    assert (run.outputs[..., 1] == 0).all() and run.zero_one().per_point.loss[1] == 1


def test_a_pipeline_can_have_the_columns_as_they_are():
    x, y = mixed_table()
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["a", "b"]))
    pipeline = make_pipeline(encoder, LogisticRegression())
    run = measure(bvd.Estimator(pipeline, jobs=1, raw=True), bvd.Data(x[:60], y[:60], x[60:], y[60:]), bvd.Fixed(2))
    np.testing.assert_allclose(run.outputs[1], pipeline.fit(x[:60], y[:60]).predict_proba(x[60:]), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bvd.Aggregated(bvd.ID3, 5, 0.5), "something like bvd.ID3"),
        (lambda: bvd.Aggregated(bvd.ID3(), 5, 1.5), "must not exceed 1, but is 1.5"),
        (lambda: bvd.Estimator(Ridge), "scikit-learn predictor"),
        (lambda: bvd.Estimator(StandardScaler()), "scikit-learn predictor"),
        (lambda: measure(bvd.Estimator(Ridge())), "Ridge is a regressor"),
        (lambda: measure(bvd.Estimator(SVC(), raw=True)), "raw=True needs data from a table"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "learner",
    [
        bvd.Net(
            lambda: torch.nn.Linear(6, 3, device="cpu"),
            epochs=2,
            mix=bvd.Mixup(),
            stop=bvd.EarlyStopping(0.2),
            engine="loop",
        ),
        bvd.Aggregated(bvd.KNN(3), 2, 0.8),
        bvd.LeastSquares(features=bvd.Polynomial(2)),
        bvd.ID3(),
    ],
    ids=["net", "aggregated knn", "least squares", "id3"],
)
def test_another_default_device_changes_nothing(learner):
    """The meta device stands in for ``torch.set_default_device("cuda")``."""
    data = blobs()
    x, y = data.x.numpy(), data.y.tolist()
    expected = measure(learner, bvd.Data.split(x, y, pool=40), device="cpu").outputs
    with torch.device("meta"):
        found = measure(learner, bvd.Data.split(x, y, pool=40), device="cpu").outputs
    assert torch.equal(found, expected)
