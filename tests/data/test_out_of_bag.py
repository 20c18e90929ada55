"""Evaluating each row by the members that did not train on it."""

import numpy as np
import pytest
import torch

import bvd_torch as bvd
from bvd_torch.results import storage
from tests.support import curves, measure

X, Y = curves().x, curves().y
DATA = bvd.Data.out_of_bag(X, Y)


@pytest.mark.parametrize("plan", [bvd.Bootstrap(6), bvd.Subsample(6, 40), bvd.Disjoint(6, 20)])
@pytest.mark.parametrize("cluster", [1, 4])
def test_the_mask_hides_a_members_own_rows_and_their_clusters(plan, cluster):
    ids = np.arange(60) // cluster
    run = measure(bvd.KNN(1), bvd.Data.out_of_bag(X, Y, clusters=ids if cluster > 1 else None), plan)
    assert run.mask.tolist() == [[own not in ids[rows] for own in ids] for rows in run.rows]
    assert torch.equal(run.target, Y)
    assert torch.equal((run.outputs[..., 0] - Y).abs() > 1e-12, run.mask)


def test_a_stored_sweep_keeps_the_mask_in_a_format_that_older_readers_refuse(tmp_path):
    def sweep(members, data=DATA):
        return bvd.sweep(lambda k: (bvd.KNN(k), data, bvd.Bootstrap(members)), {"k": [1]}, out=tmp_path, progress=False)

    sweep(9)
    assert torch.equal(sweep(12).run(k=1).mask, measure(bvd.KNN(1), DATA, bvd.Bootstrap(12)).mask)
    assert [storage.read_metadata(path)["format"] for path in tmp_path.glob("runs/*")] == [3, 3]
    with pytest.raises(ValueError, match="other settings"):
        sweep(12, bvd.Data(X, Y, X, Y, expected=Y, noise=0.0))


def test_further_sets_are_not_masked():
    run = measure(bvd.KNN(1), DATA.with_eval_sets({"new": (X + 1, Y)}))
    assert run.on("new").mask is None
    assert torch.equal(run.on("main").mask, run.mask)


@pytest.mark.parametrize("plan", [bvd.Fixed(3), bvd.Subsample(3, 60)])
def test_a_plan_that_leaves_no_row_out_is_refused(plan):
    with pytest.raises(ValueError, match="leaves no row out"):
        measure(bvd.KNN(1), DATA, plan)


@pytest.mark.parametrize(
    ("pool", "points"), [(range(60), range(59, -1, -1)), (range(60), range(20)), (range(40), range(60))]
)
def test_points_that_repeat_the_pool_are_refused(pool, points):
    with pytest.raises(
        ValueError, match=rf"{len(set(pool) & set(points))} of the {len(points)} points repeat the pool.*out_of_bag"
    ):
        measure(bvd.KNN(1), bvd.Data(X[pool], Y[pool], X[points], Y[points]))


def test_rows_that_recur_by_chance_or_by_design_are_sound():
    labels = torch.arange(60) % 2
    measure(bvd.KNN(1), bvd.Data(X, labels, X, labels.where(torch.arange(60) > 5, 1 - labels)))
    for bits in (2, 6, 8):
        x = torch.randint(2, (400, bits))
        measure(bvd.KNN(1), bvd.Data.split(x.float(), x[:, 0], pool=100))
    measure(bvd.KNN(1), bvd.Data(X, Y, X + 1, Y))
    measure(bvd.KNN(1), bvd.Data(X, Y, X, Y, expected=Y, noise=0.0))
