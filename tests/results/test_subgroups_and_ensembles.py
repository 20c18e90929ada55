"""What a run passes to its losses; terms by subgroup; and ensembles of members that share a training set."""

from dataclasses import replace
from itertools import combinations, permutations

import numpy as np
import pandas as pd
import pytest
import torch

import bvd_torch as bvd
from tests.support import blobs, close, measure, mixed_table, net64, values


def everything(terms):
    return values(terms) + values(terms.stderr)


def cells(row):
    return values(row) + [row[f"{name}_stderr"] for name in ("loss", "bias", "variance", "noise")]


@pytest.fixture(scope="module")
def table_run():
    x, y = mixed_table()
    data = bvd.Data.split(x.rename(columns={"v": "loss"}), y, pool=50, clusters=np.arange(80) // 2)
    return measure(bvd.KNN(3), data, bvd.Subsample(5, 20))


@pytest.fixture(scope="module")
def out_of_bag():
    data = blobs()
    return measure(bvd.KNN(1), bvd.Data.out_of_bag(data.x, data.y), bvd.Subsample(6, 30))


@pytest.fixture(scope="module")
def crossed():
    return measure(net64(epochs=1), plan=bvd.Crossed(27, samples=3, seeds=4))


def test_subgroups_are_the_function_on_their_own_points(table_run):
    run = table_run
    table = run.by("a")
    assert table["a"].tolist()[:3] == ["p", "q", "r"] and pd.isna(table["a"][3]) and table.points.sum() == 30
    for _, row in table[:3].iterrows():
        own = torch.tensor((run.columns["a"] == row["a"]).tolist())
        assert cells(row) == close(
            everything(bvd.zero_one(run.outputs[:, own], run.target[own], clusters=run.clusters[own]))
        )
    shuffled_index = pd.Series(run.columns["a"].to_numpy(), index=np.arange(30)[::-1])
    assert run.by(shuffled_index).bias.tolist() == table.bias.tolist()
    assert run.by(pd.cut(np.arange(30), [-1, 9, 30], labels=["young", "old"])).group.tolist() == ["young", "old"]
    lonely = run.by(torch.arange(30) == 0, "squared")
    assert "at least 2 points" in lonely.caveat[1] and np.isnan(lonely.bias_stderr[1]) and lonely.bias_stderr[0] > 0


def test_worst_points_join_back_to_the_table(table_run):
    x, y = mixed_table()
    worst = table_run.worst_points(count=5)
    assert worst.label.tolist() == y[worst.row].tolist()
    np.testing.assert_array_equal(worst.data_loss, x.v[worst.row])
    assert worst.loss.tolist() == table_run.zero_one().per_point.loss[worst.point.tolist()].tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.by("age"), "no column 'age'; it has 'a', 'b'"),
        (lambda run: run.by(range(80)), r"in shape \(30,\), not \(80,\).*row_numbers"),
        (lambda run: replace(run, _columns=None).by("a"), "keep="),
        (lambda run: run.poisson(), "output='log_rate'"),
    ],
)
def test_bad_questions(table_run, call, message):
    with pytest.raises(ValueError, match=message):
        call(table_run)


def test_out_of_bag_analyses_never_see_a_members_own_rows(out_of_bag):
    run = out_of_bag
    assert everything(run.zero_one()) == close(everything(bvd.zero_one(run.outputs, run.target, mask=run.mask)))
    spoilt = replace(run, outputs=run.outputs.where(run.mask[..., None], run.outputs.roll(1, -1)))
    for ask in (bvd.Run.by_point, bvd.Run.by_class, bvd.Run.ensemble_curve):
        pd.testing.assert_frame_equal(ask(spoilt), ask(run))

    gains = []
    for point in range(60):
        votes = run.outputs[run.mask[:, point], point].argmax(-1)
        if len(votes) >= 3:
            counts = torch.eye(3)[votes[torch.tensor(list(combinations(range(len(votes)), 3)))]].sum(1)
            leading = counts == counts.amax(1, keepdim=True)
            right = (leading[:, run.target[point]] / leading.sum(1)).mean()
            gains.append(right - (votes == run.target[point]).float().mean())
    assert run.ensemble_curve(sizes=[3]).loss[0] == close(float(run.zero_one().loss) - np.mean(gains), 0.002)


def mean_loss(run, name, ensembles):
    chosen = run.outputs[torch.tensor(ensembles)]
    if name == "squared":
        return float((chosen.softmax(-1).mean(1) - torch.eye(3)[run.target]).square().sum(-1).mean())
    if name == "cross_entropy":
        return float(-chosen.mean(1).log_softmax(-1)[:, torch.arange(20), run.target].mean())
    counts = torch.eye(3)[chosen.argmax(-1)].sum(1)
    leading = counts == counts.amax(-1, keepdim=True)
    return float(1 - (leading[:, torch.arange(20), run.target] / leading.sum(-1)).mean())


@pytest.mark.parametrize(("name", "tolerance"), [("squared", 1e-12), ("cross_entropy", 1e-3), ("zero_one", 2e-3)])
def test_deep_ensembles_are_the_mean_over_the_subsets_of_each_sample(crossed, name, tolerance):
    curve = crossed.ensemble_curve(name, sizes=[1, 2, 3, 4])
    deep = [[own for start in (0, 4, 8) for own in combinations(range(start, start + 4), k)] for k in curve.k]
    expected = [mean_loss(crossed, name, ensembles) for ensembles in deep]
    assert curve.deep_loss.tolist() == close(expected, tolerance) and expected[3] != close(expected[0], 0.01)
    if name == "zero_one":
        return
    assert curve.deep_diversity.tolist() == close(expected[0] - np.array(expected), tolerance)
    for k in (2, 3):
        apart = [
            [4 * sample + seed for sample, seed in zip(samples, seeds, strict=True)]
            for samples in combinations(range(3), k)
            for seeds in permutations(range(4), k)
        ]
        assert curve.loss[k - 1] == close(mean_loss(crossed, name, apart), tolerance)
    assert np.isnan(curve.loss[3]) == (name == "cross_entropy")


def test_small_ensembles_of_many_members_follow_the_binomial(table_run):
    votes = (torch.rand(1000, 30) < 0.3).long()
    run = replace(table_run, outputs=torch.eye(3)[votes], target=torch.zeros(30).long())
    p = votes.double().mean(0).numpy()
    assert run.ensemble_curve(sizes=[1, 3]).loss.tolist() == close(
        [p.mean(), (p**3 + 3 * p**2 * (1 - p)).mean()], 0.002
    )


def test_a_notebook_shows_each_loss_with_its_caveats_and_text_stays_text(crossed):
    page = replace(crossed, passed_over={"stacked": "<script>"})._repr_html_()
    terms = crossed.cross_entropy()
    assert f"{terms.variance:.4g} ± {terms.stderr.variance:.2g}" in page and "cross_entropy: jackknife estimate" in page
    assert "&lt;script&gt;" in page and "<script>" not in page
    assert "at least 2 members" in measure(bvd.KNN(1), plan=bvd.Subsample(1, 20))._repr_html_()


def with_head(run, output, outputs, target, **fields):
    fields = {"task": "regression", "classes": None, "clusters": None} | fields
    return replace(run, output=output, outputs=outputs, target=target, **fields)


@pytest.mark.parametrize(
    ("output", "losses", "width", "means"),
    [
        ("binary_logits", ("zero_one", "squared", "binary_cross_entropy"), 2, torch.sigmoid),
        ("log_rate", ("poisson", "squared"), 2, torch.exp),
        ("gaussian", ("gaussian_nll", "squared"), 4, lambda outputs: outputs[..., :2]),
    ],
)
def test_each_head_gives_each_loss_its_own_reading(table_run, output, losses, width, means):
    outputs = torch.randn(5, 30, width, dtype=torch.float64)
    target = torch.randint(2, (30, 2)).double()
    run = with_head(table_run, output, outputs, target)
    (own,) = set(losses) - {"zero_one", "squared"}
    assert run.losses == losses
    assert everything(getattr(run, own)(unbiased=True)) == everything(getattr(bvd, own)(outputs, target, unbiased=True))
    assert values(run.squared()) == close(values(bvd.squared(means(outputs), target)))
    assert np.array(run.by_point().prediction.tolist()) == close(means(outputs).mean(0).numpy())
    whole = run.decompose(own, unbiased=False)
    assert run.ensemble_curve(own, sizes=[5]).loss[0] == close(float(whole.bias), 1e-3)


def test_several_binary_labels_are_scored_one_by_one(table_run):
    outputs = torch.randn(5, 30, 3, dtype=torch.float64)
    target = torch.randint(-1, 2, (30, 3))
    run = with_head(table_run, "binary_logits", outputs, target, ignore_index=-1)
    assert float(run.zero_one().loss) == close(float(((outputs > 0) != target)[:, target >= 0].double().mean()))
    own = target[:, 2] >= 0
    for name, predictions in (("zero_one", outputs > 0), ("binary_cross_entropy", outputs)):
        expected = getattr(bvd, name)(predictions[:, own, 2], target[own, 2])
        assert cells(run.by_class(name).iloc[2]) == close(everything(expected))


def test_one_logit_with_a_known_distribution_is_two_classes(table_run):
    z = torch.randn(5, 30, 1, dtype=torch.float64)
    known = {"task": "classification", "classes": ("no", "yes"), "expected": torch.randn(30, 2).double().softmax(1)}
    one = with_head(table_run, "binary_logits", z, torch.randint(2, (30,)), **known)
    two = with_head(table_run, "logits", torch.cat([0 * z, z], -1), one.target, **known)
    assert values(one.binary_cross_entropy()) == close(values(two.cross_entropy()))
    assert values(one.zero_one(soft=True)) == close(values(two.zero_one(soft=True)))
    assert values(one.squared()) == close(np.divide(values(two.squared()), 2))
    pd.testing.assert_frame_equal(one.by_point(), two.by_point())


def test_dense_runs_answer_by_class_by_item_and_by_size(table_run):
    outputs = torch.randn(5, 30, 4, 3, dtype=torch.float64)
    target = torch.randint(-1, 3, (30, 4))
    run = with_head(table_run, "logits", outputs, target, task="classification", classes=tuple("abc"), ignore_index=-1)
    items = torch.arange(30)[:, None].expand(30, 4)
    expected = bvd.zero_one(outputs[:, target == 1], target[target == 1], clusters=items[target == 1])
    assert run.by_class()["class"].tolist() == list("abc") and cells(run.by_class().iloc[1]) == close(
        everything(expected)
    )
    assert cells(run.by(torch.arange(30) < 10).iloc[1]) == close(
        everything(bvd.zero_one(outputs[:, :10], target[:10], ignore_index=-1))
    )
    assert run.by_point().bias[7] == close(float(bvd.zero_one(outputs[:, 7], target[7], ignore_index=-1).bias))
    plug_in = run.cross_entropy(unbiased=False)
    assert run.ensemble_curve("cross_entropy", sizes=[5]).loss[0] == close(float(plug_in.bias), 1e-3)
