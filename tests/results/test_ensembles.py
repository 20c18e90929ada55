"""Ensemble curves, against the mean over every subset of the members."""

from dataclasses import replace
from itertools import combinations, permutations

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F

import bvd_torch as bvd
from tests.results.support import everything, overconfident, table_run
from tests.support import blobs, close, measure, net64


@pytest.mark.slow
@pytest.mark.parametrize("known", [False, True])
def test_ensemble_curves_are_the_mean_over_every_subset(known):
    run = measure(net64(), plan=bvd.Subsample(6, 12, label_noise=0.4))
    near_the_mean = (4 * run.outputs.softmax(-1).mean(0) + torch.rand(20, 3)).softmax(1)  # so that a vote gains
    run = replace(run, expected=near_the_mean) if known else run
    f = run.expected if known else torch.eye(3, dtype=torch.float64)[run.target]
    votes, averages = [], []
    for k in range(1, 7):
        chosen = run.outputs[torch.tensor(list(combinations(range(6), k)))]
        counts = torch.eye(3)[chosen.argmax(-1)].sum(1)
        leading = counts == counts.amax(-1, keepdim=True)
        votes.append(float(1 - ((leading * f).sum(-1) / leading.sum(-1)).mean()))
        mean = chosen.softmax(-1).mean(1)
        averages.append(float((mean.square().sum(-1) - 2 * (mean * f).sum(-1) + 1).mean()))
    assert run.ensemble_curve().loss.tolist() == close(votes, 0.002)
    assert votes[0] != close(votes[-1], 0.01)
    assert run.ensemble_curve("squared").loss.tolist() == close(averages)
    assert run.ensemble_curve("squared", sizes=[10**12]).loss[0] == close(
        float(run.squared().bias + run.squared().noise)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "combine"), [("zero_one", "probabilities"), ("zero_one", "logits"), ("cross_entropy", "probabilities")]
)
def test_each_way_to_combine_is_the_mean_over_every_subset(loss, combine):
    logits, labels = overconfident(points=50, factor=1)
    run = bvd.Run.from_predictions(logits, labels)
    curve = run.ensemble_curve(loss, combine=combine)
    averaged = logits if combine == "logits" else logits.softmax(2)
    for k, found in zip(curve.k, curve.loss, strict=True):
        means = averaged[torch.tensor(list(combinations(range(5), k)))].mean(1)
        losses = means.argmax(2) != labels if loss == "zero_one" else -means[:, torch.arange(50), labels].log()
        assert found == close(float(losses.double().mean()), 0.002)
    assert set(curve["combine"]) == {combine}
    assert curve.loss_stderr[0] == close(float(run.decompose(loss).stderr.loss), 1e-9)


@pytest.mark.slow
def test_the_plot_is_the_curve_of_each_way_to_combine():
    run = bvd.Run.from_predictions(*overconfident(points=50, factor=1))
    drawn = run.plot_ensemble_curve("cross_entropy", sizes=[2]).axes[0].lines
    for line, combine in zip(drawn, ("logits", "probabilities"), strict=True):
        assert line.get_label() == f"mean of {combine}"
        assert (
            line.get_ydata().tolist() == run.ensemble_curve("cross_entropy", sizes=[2], combine=combine).loss.tolist()
        )
    (line,) = run.plot_ensemble_curve(sizes=[1], combine="votes").axes[0].lines
    assert line.get_label() == "vote"


@pytest.mark.slow
def test_binary_labels_average_their_probabilities():
    z = torch.randn(4, 30, 2, dtype=torch.float64)
    labels = torch.randint(2, (30, 2))
    run = bvd.Run.from_predictions(z, labels, output="binary_logits")
    found = run.ensemble_curve("binary_cross_entropy", combine="probabilities").loss[3]
    assert found == close(float(F.binary_cross_entropy(z.sigmoid().mean(0), labels.double(), reduction="sum")) / 30)


@pytest.fixture(scope="module")
def crossed():
    return measure(net64(epochs=1), plan=bvd.Crossed(27, samples=3, seeds=4))


def mean_loss(run, name, ensembles):
    chosen = run.outputs[torch.tensor(ensembles)]
    if name == "squared":
        return float((chosen.softmax(-1).mean(1) - torch.eye(3)[run.target]).square().sum(-1).mean())
    if name == "cross_entropy":
        return float(-chosen.mean(1).log_softmax(-1)[:, torch.arange(20), run.target].mean())
    counts = torch.eye(3)[chosen.argmax(-1)].sum(1)
    leading = counts == counts.amax(-1, keepdim=True)
    return float(1 - (leading[:, torch.arange(20), run.target] / leading.sum(-1)).mean())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tolerance"), [("squared", 1e-12), ("cross_entropy", 1e-3), ("zero_one", 2e-3)])
def test_deep_ensembles_are_the_mean_over_the_subsets_of_each_sample(crossed, name, tolerance):
    curve = crossed.ensemble_curve(name, sizes=[1, 2, 3, 4])
    deep = [[own for start in (0, 4, 8) for own in combinations(range(start, start + 4), k)] for k in curve.k]
    expected = [mean_loss(crossed, name, ensembles) for ensembles in deep]
    assert curve.deep_loss.tolist() == close(expected, tolerance)
    assert expected[3] != close(expected[0], 0.01)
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


@pytest.mark.slow
def test_small_ensembles_of_many_members_follow_the_binomial():
    votes = (torch.rand(1000, 30) < 0.3).long()
    run = replace(table_run(), outputs=torch.eye(3)[votes], target=torch.zeros(30).long())
    p = votes.double().mean(0).numpy()
    assert run.ensemble_curve(sizes=[1, 3]).loss.tolist() == close(
        [p.mean(), (p**3 + 3 * p**2 * (1 - p)).mean()], 0.002
    )


@pytest.fixture(scope="module")
def out_of_bag():
    data = blobs()
    return measure(bvd.KNN(1), bvd.Data.out_of_bag(data.x, data.y), bvd.Subsample(6, 30))


@pytest.mark.slow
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
