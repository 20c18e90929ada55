"""What holds for every learner."""

import pytest
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import ExtraTreeClassifier

import bvd_torch as bvd
from tests.support import assert_same, blobs, measure, net64

LEARNERS = {
    "least squares": lambda n: bvd.LeastSquares(features=bvd.RandomReLU(10 * n)),
    "knn": lambda n: bvd.KNN(2 * n),
    "aggregated id3": lambda n: bvd.Aggregated(bvd.ID3(), 4 * n, 0.7),
    "aggregated net": lambda n: bvd.Aggregated(net64(checkpoints=[1], epochs=1 + n), 2, 0.7, combine="average"),
    "estimator": lambda n: bvd.Estimator(make_pipeline(StandardScaler(), ExtraTreeClassifier(max_depth=3 * n)), jobs=1),
}


@pytest.mark.parametrize("make", LEARNERS.values(), ids=LEARNERS)
@pytest.mark.slow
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
