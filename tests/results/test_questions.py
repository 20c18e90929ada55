"""Sources of variance, ensemble curves, and terms by class and point."""

from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest
import torch
from torch import nn

import bvd_torch as bvd
from tests.support import assert_same, blobs, close, curves, measure, net64, values

CROSSED = bvd.Crossed(27, samples=3, seeds=4, noise_draws=3, label_noise=0.3)


@pytest.fixture(scope="module")
def crossed():
    return measure(net64(), plan=CROSSED, device="cpu")


def test_each_factor_of_a_crossed_plan_moves_one_thing():
    sets = CROSSED._draw(blobs(), 0, range(36))
    rows, labels, seeds = sets.rows.view(3, 4, 3, 27), sets.labels.view(3, 4, 3, 27), np.reshape(sets.seeds, (3, 4, 3))
    assert (rows == rows[:, :1, :1]).all() and not torch.equal(rows[0], rows[1])
    assert (labels == labels[:, :1]).all() and not torch.equal(labels[:, :, 0], labels[:, :, 1])
    assert (seeds == seeds[:1, :, :1]).all() and len(set(sets.seeds)) == 4 and len(set(sets.private_seeds)) == 36


def analysis_of_variance(h):
    """Random effects from the mean squares, for h of shape (*levels, points, outputs)."""
    factors, levels = range(h.ndim - 2), h.shape[:-2]
    subsets = [s for size in factors for s in combinations(factors, size + 1)]
    squares = {}
    for subset in subsets:
        effect = h.mean(tuple(f for f in factors if f not in subset), keepdims=True)
        for factor in subset:
            effect = effect - effect.mean(factor, keepdims=True)
        squares[subset] = (np.broadcast_to(effect, h.shape) ** 2).sum() / np.prod([levels[f] - 1 for f in subset])
    replicates = {s: np.prod([levels[f] for f in factors if f not in s]) for s in subsets}
    expectations = [[replicates[t] * (set(s) <= set(t)) for t in subsets] for s in subsets]
    return np.linalg.solve(expectations, list(squares.values())) / h.shape[-2]


@pytest.mark.parametrize("name", ["squared", "zero_one"])
def test_sources_are_the_analysis_of_variance_and_sum_to_the_variance(crossed, name):
    h = crossed.outputs.softmax(-1).numpy() if name == "squared" else np.eye(3)[crossed.outputs.argmax(-1)] / 2**0.5
    sources, terms = crossed.variance_sources(name), getattr(crossed, name)()
    assert sources.variance.tolist() == close(analysis_of_variance(h.reshape(3, 4, 3, 20, 3)))
    assert sources.source[[0, 2, 3]].tolist() == ["sample", "label noise", "sample × seed"]
    assert float(terms.variance) == close(sources.variance.sum()) and sources.share.sum() == close(1)


def test_sources_are_unbiased_over_every_crossing():
    """h = 2a + b + 3ab for fair signs a and b has sources 4, 1 and 9."""
    signs = np.array(list(product((-1.0, 1.0), repeat=4))).T
    a, b = signs[:2, None], signs[None, 2:]
    run = measure(net64(lambda: nn.Linear(6, 1)), curves(), bvd.Crossed(9, samples=2, seeds=2))
    run = replace(run, outputs=torch.tensor(2 * a + b + 3 * a * b).view(4, 16, 1), target=torch.ones(16))
    assert run.variance_sources().variance.tolist() == close([4, 1, 9])
    assert values(run.squared()) == close([15, 1, 14, 0])
    with pytest.raises(ValueError, match="at least 3 levels"):
        run.squared().interval()


def test_a_crossed_run_has_error_bars_by_factor_and_is_stored(crossed, tmp_path):
    losses = (crossed.outputs.argmax(-1) != crossed.target).double().mean(1).view(3, 4, 3)
    expected = sum(losses.mean(axes).var() / count for axes, count in (((1, 2), 3), ((0, 2), 4), ((0, 1), 3))) ** 0.5
    assert float(crossed.zero_one().standard_errors(over="members").loss) == close(float(expected))
    crossed.save(tmp_path / "run")
    assert bvd.Run.load(tmp_path / "run").variance_sources().equals(crossed.variance_sources())
    assert_same(crossed, measure(net64(), plan=CROSSED, engine="loop"))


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
    assert run.ensemble_curve().loss.tolist() == close(votes, 0.002) and votes[0] != close(votes[-1], 0.01)
    assert run.ensemble_curve("squared").loss.tolist() == close(averages)
    assert run.ensemble_curve("squared", sizes=[10**12]).loss[0] == close(
        float(run.squared().bias + run.squared().noise)
    )


def test_terms_by_class_and_the_worst_points():
    data = blobs()
    run = measure(net64(), bvd.Data(data.x, ["abc"[y] for y in data.y], data.x_eval, ["abc"[y] for y in data.y_eval]))
    for name, points, *cells in run.by_class("cross_entropy").itertuples(index=False):
        own = run.target == "abc".index(name)
        expected = bvd.cross_entropy(run.outputs[:, own], run.target[own])
        assert points == own.sum() and cells[:8] == close(values(expected) + values(expected.stderr))
    worst, variances = run.worst_points("squared", by="variance", count=3), run.squared().per_point.variance
    assert worst.point.tolist() == variances.topk(3).indices.tolist()
    assert worst.label.tolist() == ["abc"[y] for y in run.target[worst.point.tolist()]]
    regression = measure(net64(lambda: nn.Linear(6, 1)), curves())
    assert regression.by_point().prediction.tolist() == close(regression.outputs.mean(0)[:, 0].tolist())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: measure(net64()).variance_sources(), "need the plan Crossed.*Subsample"),
        (lambda: measure(net64()).ensemble_curve(sizes=[5]), "at most the run's 4 members"),
        (lambda: measure(net64()).worst_points(by="size"), "'size'"),
        (lambda: measure(net64(loss="squared")).cross_entropy(), "needs logits"),
        (lambda: measure(net64(), curves(3)).by_class(), "need classes"),
        (lambda: bvd.Crossed(9, samples=1, seeds=1), "at least 2 levels"),
        (lambda: bvd.Crossed(9, samples=2, seeds=1, noise_draws=2), "needs label_noise"),
    ],
)
def test_bad_questions(call, message):
    with pytest.raises(ValueError, match=message):
        call()
