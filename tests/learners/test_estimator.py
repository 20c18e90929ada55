from functools import partial

import numpy as np
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import ExtraTreeClassifier

import bvd_torch as bvd
from tests.support import assert_same, blobs, curves, measure, mixed_table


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


@pytest.mark.slow
def test_members_are_seeded_apart_and_alike_in_any_number_of_jobs():
    serial, parallel = (
        measure(bvd.Estimator(ExtraTreeClassifier(random_state=0), jobs=jobs), plan=bvd.Fixed(4)) for jobs in (1, 2)
    )
    assert_same(parallel, serial, tolerance=0)


def test_a_class_that_a_members_rows_lack_keeps_its_column():
    data = bvd.Data([[0.0], [1], [2], [3]], list("aacc"), [[3.0], [1.5]], list("cb"))
    with pytest.warns(bvd.MissingClassWarning):
        run = measure(bvd.Estimator(LogisticRegression(), jobs=1), data, bvd.Subsample(8, 2))
    assert (run.outputs[..., 1] == 0).all()
    assert run.zero_one().per_point.loss[1] == 1


@pytest.mark.slow
def test_a_pipeline_can_have_the_columns_as_they_are():
    x, y = mixed_table()
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["a", "b"]))
    pipeline = make_pipeline(encoder, LogisticRegression())
    run = measure(bvd.Estimator(pipeline, jobs=1, raw=True), bvd.Data(x[:60], y[:60], x[60:], y[60:]), bvd.Fixed(2))
    np.testing.assert_allclose(run.outputs[1], pipeline.fit(x[:60], y[:60]).predict_proba(x[60:]), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bvd.Estimator(Ridge), "scikit-learn predictor"),
        (lambda: bvd.Estimator(StandardScaler()), "scikit-learn predictor"),
        (lambda: measure(bvd.Estimator(Ridge())), "Ridge is a regressor"),
        (lambda: measure(bvd.Estimator(SVC(), raw=True)), "raw=True needs data from a table"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


X = np.random.default_rng(0).normal(size=(90, 2))
NUMBERS = np.arange(90) % 3
X[:, 0] += NUMBERS
PLAN = bvd.Indices([np.arange(40), np.flatnonzero(NUMBERS[:60] != 0), np.flatnonzero(NUMBERS[:60] != 1)])
LABELS = [("low", "middle", "top"), (0, 1, 2), (1, 2, 3), (1.0, 2.0, 3.0)]
lacking_classes = pytest.mark.filterwarnings("ignore::bvd_torch.MissingClassWarning")


class FromZero(LogisticRegression):
    def fit(self, x, y):
        if np.unique(y).tolist() != list(range(len(np.unique(y)))):
            raise ValueError("classes must count from 0")
        return super().fit(x, y)


def outputs(estimator, labels):
    y = np.array(labels)[NUMBERS]
    data = bvd.Data(X[:60], y[:60], X[60:], y[60:], task="classification")
    return measure(bvd.Estimator(estimator, jobs=1), data, PLAN).outputs


def by_hand(fit):
    expected = np.zeros((3, 30, 3))
    for member, rows in enumerate(np.asarray(PLAN.rows)):
        present, y = np.unique(NUMBERS[rows], return_inverse=True)
        expected[member][:, present] = fit(X[rows], y, NUMBERS[rows]).predict_proba(X[60:])
    return expected


@pytest.mark.parametrize(
    ("labels", "options"), [(LABELS[0], {}), (LABELS[1], {"objective": "multi:softprob", "num_class": 3})]
)
@lacking_classes
def test_xgboost_when_members_lack_a_class(labels, options):
    model = partial(pytest.importorskip("xgboost").XGBClassifier, n_estimators=3, n_jobs=1)
    expected = by_hand(lambda x, y, _: model().fit(x, y))
    np.testing.assert_allclose(outputs(model(**options), labels), expected, atol=1e-6)


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("kind", [LogisticRegression, FromZero])
@lacking_classes
@pytest.mark.slow
def test_class_weight_names_the_users_labels(kind, labels):
    found = outputs(make_pipeline(kind(class_weight={labels[1]: 5.0})), labels)
    expected = by_hand(lambda x, y, own: LogisticRegression().fit(x, y, sample_weight=np.where(own == 1, 5.0, 1.0)))
    np.testing.assert_allclose(found, expected, atol=1e-8)


@lacking_classes
def test_weights_of_unknown_classes_stay_an_error():
    with pytest.raises(ValueError, match="class_weight"):
        outputs(LogisticRegression(class_weight={0: 5.0}), LABELS[0])
