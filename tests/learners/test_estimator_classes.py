"""Estimators that want classes from 0, and weights by the user's labels."""

from functools import partial

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import bvd_torch as bvd
from tests.support import measure

X = np.random.default_rng(0).normal(size=(90, 2))
NUMBERS = np.arange(90) % 3
X[:, 0] += NUMBERS
PLAN = bvd.Indices([np.arange(40), np.flatnonzero(NUMBERS[:60] != 0), np.flatnonzero(NUMBERS[:60] != 1)])
LABELS = [("low", "middle", "top"), (0, 1, 2), (1, 2, 3), (1.0, 2.0, 3.0)]
pytestmark = pytest.mark.filterwarnings("ignore:.* no training row")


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
def test_xgboost_when_members_lack_a_class(labels, options):
    model = partial(pytest.importorskip("xgboost").XGBClassifier, n_estimators=3, n_jobs=1)
    expected = by_hand(lambda x, y, _: model().fit(x, y))
    np.testing.assert_allclose(outputs(model(**options), labels), expected, atol=1e-6)


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("kind", [LogisticRegression, FromZero])
def test_class_weight_names_the_users_labels(kind, labels):
    found = outputs(make_pipeline(kind(class_weight={labels[1]: 5.0})), labels)
    expected = by_hand(lambda x, y, own: LogisticRegression().fit(x, y, sample_weight=np.where(own == 1, 5.0, 1.0)))
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_weights_of_unknown_classes_stay_an_error():
    with pytest.raises(ValueError, match="class_weight"):
        outputs(LogisticRegression(class_weight={0: 5.0}), LABELS[0])
