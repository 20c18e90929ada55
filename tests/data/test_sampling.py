"""Given rows, strata and clusters."""

import numpy as np
import pytest
import torch

import bvd_torch as bvd
from tests.support import blobs, curves, measure

X = torch.arange(200.0)
RARE = bvd.Data(X, ["yes"] * 15 + ["no"] * 185, X[:2], ["yes", "no"])
# 40 patients with 1 to 9 visits each, in shuffled order.
PATIENTS = np.random.default_rng(0).permutation(np.repeat(np.arange(40), [1, 9, 3, 7, 5] * 8))
VISITS = bvd.Data(X, PATIENTS % 2, X[:2], [0, 1], clusters=[f"p{patient}" for patient in PATIENTS])


def rows_of(plan, data, members=None):
    return plan._draw(data, 0, members or range(plan.members)).rows.numpy()


def cut_clusters(rows):
    counts = np.bincount(PATIENTS[rows], minlength=40)
    return int((counts % np.bincount(PATIENTS) > 0).sum())


def test_given_rows_train_the_members_that_the_plan_behind_them_does():
    plan, learner = bvd.Subsample(4, 27, label_noise=0.2), bvd.LeastSquares(features=bvd.RandomReLU(9))
    drawn = measure(learner, plan=plan)
    given = measure(learner, plan=bvd.Indices(drawn.rows.tolist(), label_noise=0.2))
    assert torch.equal(given.outputs, drawn.outputs)
    assert torch.equal(given.labels, drawn.labels)
    assert 0.1 < (given.labels != blobs().y[given.rows]).double().mean() < 0.3


@pytest.mark.parametrize(
    "plan",
    [
        bvd.Subsample(50, 40, stratify=True),
        bvd.Disjoint(50, 40, stratify=True),
        bvd.Bootstrap(50, 40, stratify=True),
        bvd.Crossed(40, samples=50, seeds=1, stratify=True),
    ],
)
def test_stratified_members_have_the_pools_proportions(plan):
    rows = rows_of(plan, RARE)
    assert rows.shape == (50, 40)
    assert ((rows < 15).sum(1) == 3).all()
    assert set(range(15)) <= set(rows.flatten())
    assert (min(len(set(own)) for own in rows) < 40) == isinstance(plan, bvd.Bootstrap)
    assert np.array_equal(rows_of(plan, RARE, range(7, 9)), rows[7:9])


def test_stratified_halves_share_out_an_odd_class():
    rows = rows_of(bvd.Disjoint(2, 100, stratify=True), RARE)
    assert sorted(rows.flatten()) == list(range(200))
    assert sorted((rows < 15).sum(1)) == [7, 8]


def test_members_without_a_class_are_reported():
    with pytest.warns(bvd.MissingClassWarning, match="stratify=True") as caught:
        run = measure(bvd.KNN(1), RARE, bvd.Subsample(50, 30))
    said = f"{((run.rows < 15).sum(1) == 0).sum()} of 50 members have no training row of the class 'yes'"
    assert said in str(caught[0].message)
    assert said in repr(run)
    assert "no training row" not in repr(measure(bvd.KNN(1), RARE, bvd.Subsample(50, 30, stratify=True)))


def test_members_draw_whole_clusters_but_for_the_last():
    rows = rows_of(bvd.Subsample(400, 100), VISITS)
    assert all(len(set(own)) == 100 and cut_clusters(own) <= 1 for own in rows)
    assert np.abs(np.bincount(rows.flatten()) / 400 - 0.5).max() < 0.1  # small clusters are not favoured
    assert all(set(few) < set(own) for few, own in zip(rows_of(bvd.Subsample(9, 30), VISITS), rows, strict=False))
    assert all(cut_clusters(own) <= 1 for own in rows_of(bvd.Bootstrap(20), VISITS))
    stratified = rows_of(bvd.Subsample(20, 50, stratify=True), VISITS)
    assert all(cut_clusters(own) <= 2 and (PATIENTS[own] % 2).sum() == 25 for own in stratified)


@pytest.mark.parametrize("stratify", [False, True])
@pytest.mark.parametrize("size", [10, 37, 80, None])
def test_disjoint_members_of_a_group_share_no_cluster(size, stratify):
    sets = bvd.Disjoint(60, size, stratify=stratify)._draw(VISITS, 0, range(60))
    for group in sets.groups.unique():
        clusters = [set(PATIENTS[own]) for own in sets.rows[sets.groups == group]]
        assert sum(map(len, clusters)) == len(set.union(*clusters))


def test_equal_clusters_are_never_cut_and_fill_the_pool():
    data = bvd.Data(X, X, X[:1], X[:1], clusters=np.arange(200) // 5)
    rows = rows_of(bvd.Disjoint(4, 50), data)
    assert sorted(rows.flatten()) == list(range(200))
    assert all(len(set(own // 5)) == 10 for own in rows)


def test_a_split_keeps_each_cluster_on_one_side():
    for seed in range(5):
        data = bvd.Data.split(X, X, pool=120, seed=seed, clusters=PATIENTS)
        pool, points = PATIENTS[data.y.long()], PATIENTS[data.y_eval.long()]
        assert set(pool).isdisjoint(points)
        assert abs(len(pool) - 120) <= 4
        assert len(pool) + len(points) == 200
    run = measure(bvd.KNN(1), data)
    assert np.array_equal(run.clusters[:, None] == run.clusters, points[:, None] == points)
    assert torch.equal(X[run.row_numbers], run.target)


def test_clusters_on_both_sides_are_refused():
    with pytest.raises(ValueError, match="both in the pool and among the points"):
        bvd.Data(X[:150], X[:150], X[150:], X[150:], clusters=PATIENTS[:150], eval_clusters=PATIENTS[150:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rows_of(bvd.Indices([[0, 1], [2, 200]]), RARE), "0 to 199, but member 1 has the row 200"),
        (lambda: rows_of(bvd.Indices([[0, -1]]), RARE), "member 0 has the row -1"),
        (lambda: bvd.Indices([[0, 1], [2]]), "equally many rows, but they have 1 to 2"),
        (lambda: bvd.Indices([0, 1]), r"\(members, size\)"),
        (lambda: bvd.Indices([[True, False]]), "row numbers as integers"),
        (lambda: bvd.Subsample(2, 5, stratify=RARE.y), "True or False"),
        (lambda: rows_of(bvd.Subsample(2, 5, stratify=True), RARE), "'yes' is too small.*15 of.*at least 14"),
        (lambda: rows_of(bvd.Disjoint(2, 10, stratify=True), RARE), "'yes' is too small"),
        (lambda: rows_of(bvd.Subsample(2, 5, stratify=True), curves()), "task is regression"),
        (lambda: rows_of(bvd.Disjoint(2, 100), VISITS), "share no cluster.*at most 96"),
        (lambda: rows_of(bvd.Subsample(2, 9), bvd.Data(X, X, X, X, clusters=X // 10)), "smallest one's 10 rows"),
        (
            lambda: rows_of(bvd.Subsample(2, 9, stratify=True), bvd.Data(X, RARE.y, X, RARE.y, clusters=PATIENTS)),
            "has several",
        ),
        (lambda: bvd.Data(X, X, X, X, clusters=[1, 2]), "each of the 200 rows"),
        (lambda: bvd.Data.split(X, X, pool=9, clusters="patient"), "not its name"),
        (lambda: bvd.Data(X, X, X, X, eval_clusters=[7] * 200), "at least 2 clusters.*7"),
        (lambda: bvd.Data(X, X, X, X, clusters=["a", None] * 100), "none at row 1"),
        (lambda: bvd.Data.split(X, X, pool=100, clusters=X // 100), "at least 4 clusters"),
        (lambda: bvd.Data.split(X, X, pool=190, clusters=X // 20), "points fewer than 2.*smaller pool"),
    ],
)
def test_bad_sampling_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
