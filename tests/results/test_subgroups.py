"""Terms by subgroup, by class and by point."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import bvd_torch as bvd
from tests.results.support import cells, everything, table_run, with_head
from tests.support import blobs, close, curves, measure, mixed_table, net64, values


def test_subgroups_are_the_function_on_their_own_points():
    run = table_run()
    table = run.by("a")
    assert table["a"].tolist()[:3] == ["p", "q", "r"]
    assert pd.isna(table["a"][3])
    assert table.points.sum() == 30
    for _, row in table[:3].iterrows():
        own = torch.tensor((run.columns["a"] == row["a"]).tolist())
        assert cells(row) == close(
            everything(bvd.zero_one(run.outputs[:, own], run.target[own], clusters=run.clusters[own]))
        )
    shuffled_index = pd.Series(run.columns["a"].to_numpy(), index=np.arange(30)[::-1])
    assert run.by(shuffled_index).bias.tolist() == table.bias.tolist()
    assert run.by(pd.cut(np.arange(30), [-1, 9, 30], labels=["young", "old"])).group.tolist() == ["young", "old"]
    lonely = run.by(torch.arange(30) == 0, "squared")
    assert "at least 2 points" in lonely.caveat[1]
    assert np.isnan(lonely.bias_stderr[1])
    assert lonely.bias_stderr[0] > 0


def test_subgroups_may_be_named_like_a_remark():
    table = table_run().by(pd.Series(np.arange(30) % 2, name="failure"))
    assert table["failure"].tolist() == [0, 1]


def test_terms_by_class_and_the_worst_points():
    data = blobs()
    run = measure(net64(), bvd.Data(data.x, ["abc"[y] for y in data.y], data.x_eval, ["abc"[y] for y in data.y_eval]))
    for name, points, *found in run.by_class("cross_entropy").itertuples(index=False):
        own = run.target == "abc".index(name)
        expected = bvd.cross_entropy(run.outputs[:, own], run.target[own])
        assert points == own.sum()
        assert found[:8] == close(values(expected) + values(expected.stderr))
    worst, variances = run.worst_points("squared", by="variance", count=3), run.squared().per_point.variance
    assert worst.point.tolist() == variances.topk(3).indices.tolist()
    assert worst.label.tolist() == ["abc"[y] for y in run.target[worst.point.tolist()]]
    regression = measure(net64(lambda: nn.Linear(6, 1)), curves())
    assert regression.by_point().prediction.tolist() == close(regression.outputs.mean(0)[:, 0].tolist())


def test_worst_points_join_back_to_the_table():
    x, y = mixed_table()
    worst = table_run().worst_points(count=5)
    assert worst.label.tolist() == y[worst.row].tolist()
    np.testing.assert_array_equal(worst.data_loss, x.v[worst.row])
    assert worst.loss.tolist() == table_run().zero_one().per_point.loss[worst.point.tolist()].tolist()


def test_worst_points_show_how_little_their_order_means():
    data = blobs(points=200)
    run, other = (measure(bvd.KNN(1), data, bvd.Subsample(10, 20), seed=seed) for seed in (0, 1))
    worst = run.worst_points("squared", by="variance")
    point = int(worst.point[3])
    without = [
        float(bvd.squared(run.outputs[torch.arange(10) != member], run.target).per_point.variance[point])
        for member in range(10)
    ]
    assert worst.variance_stderr[3] == close(3 * np.std(without), 1e-6)
    assert worst.stays.mean() < 0.7
    assert worst.point.isin(other.worst_points("squared", by="variance").point).mean() < 0.7
    assert measure(bvd.KNN(1), plan=bvd.Subsample(2, 20)).worst_points().stays.isna().all()


def test_several_binary_labels_are_scored_one_by_one():
    outputs = torch.randn(5, 30, 3, dtype=torch.float64)
    target = torch.randint(-1, 2, (30, 3))
    run = with_head(table_run(), "binary_logits", outputs, target, ignore_index=-1)
    assert float(run.zero_one().loss) == close(float(((outputs > 0) != target)[:, target >= 0].double().mean()))
    own = target[:, 2] >= 0
    for name, predictions in (("zero_one", outputs > 0), ("binary_cross_entropy", outputs)):
        expected = getattr(bvd, name)(predictions[:, own, 2], target[own, 2])
        assert cells(run.by_class(name).iloc[2]) == close(everything(expected))


@pytest.mark.slow
def test_dense_runs_answer_by_class_by_item_and_by_size():
    outputs = torch.randn(5, 30, 4, 3, dtype=torch.float64)
    target = torch.randint(-1, 3, (30, 4))
    run = with_head(
        table_run(), "logits", outputs, target, task="classification", classes=tuple("abc"), ignore_index=-1
    )
    items = torch.arange(30)[:, None].expand(30, 4)
    expected = bvd.zero_one(outputs[:, target == 1], target[target == 1], clusters=items[target == 1])
    assert run.by_class()["class"].tolist() == list("abc")
    assert cells(run.by_class().iloc[1]) == close(everything(expected))
    assert cells(run.by(torch.arange(30) < 10).iloc[1]) == close(
        everything(bvd.zero_one(outputs[:, :10], target[:10], ignore_index=-1))
    )
    assert run.by_point().bias[7] == close(float(bvd.zero_one(outputs[:, 7], target[7], ignore_index=-1).bias))
    plug_in = run.cross_entropy(unbiased=False)
    assert run.ensemble_curve("cross_entropy", sizes=[5]).loss[0] == close(float(plug_in.bias), 1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.by("age"), "no column 'age'; it has 'a', 'b'"),
        (lambda run: run.by(range(80)), r"in shape \(30,\), not \(80,\).*row_numbers"),
        (lambda run: replace(run, _columns=None).by("a"), "keep="),
    ],
)
def test_bad_questions(call, message):
    with pytest.raises(ValueError, match=message):
        call(table_run())
