"""What a run passes to each loss, its sources of variance, and how a notebook shows it."""

from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import bvd_torch as bvd
from tests.results.support import everything, table_run, with_head
from tests.support import assert_same, blobs, close, curves, measure, net64, values

CROSSED = bvd.Crossed(27, samples=3, seeds=4, noise_draws=3, label_noise=0.3)


@pytest.fixture(scope="module")
def crossed():
    return measure(net64(), plan=CROSSED, device="cpu")


def test_each_factor_of_a_crossed_plan_moves_one_thing():
    sets = CROSSED._draw(blobs(), 0, range(36))
    rows, labels, seeds = sets.rows.view(3, 4, 3, 27), sets.labels.view(3, 4, 3, 27), np.reshape(sets.seeds, (3, 4, 3))
    assert (rows == rows[:, :1, :1]).all()
    assert not torch.equal(rows[0], rows[1])
    assert (labels == labels[:, :1]).all()
    assert not torch.equal(labels[:, :, 0], labels[:, :, 1])
    assert (seeds == seeds[:1, :, :1]).all()
    assert len(set(sets.seeds)) == 4
    assert len(set(sets.private_seeds)) == 36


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
    assert float(terms.variance) == close(sources.variance.sum())
    assert sources.share.sum() == close(1)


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


@pytest.mark.slow
def test_a_crossed_run_has_error_bars_by_factor_and_is_stored(crossed, tmp_path):
    losses = (crossed.outputs.argmax(-1) != crossed.target).double().mean(1).view(3, 4, 3)
    expected = sum(losses.mean(axes).var() / count for axes, count in (((1, 2), 3), ((0, 2), 4), ((0, 1), 3))) ** 0.5
    assert float(crossed.zero_one().standard_errors(over="members").loss) == close(float(expected))
    crossed.save(tmp_path / "run")
    assert bvd.Run.load(tmp_path / "run").variance_sources().equals(crossed.variance_sources())
    assert_same(crossed, measure(net64(), plan=CROSSED, engine="loop"))


def test_a_notebook_shows_each_loss_with_its_caveats_and_text_stays_text(crossed):
    page = replace(crossed, passed_over={"stacked": "<script>"})._repr_html_()
    terms = crossed.cross_entropy()
    assert f"{terms.variance:.4g} ± {terms.stderr.variance:.2g}" in page
    assert "cross_entropy: jackknife estimate" in page
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    alone = measure(bvd.KNN(1), plan=bvd.Subsample(1, 20))._repr_html_()
    assert "Run(1 member, " in alone
    assert "at least 2 members" in alone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("output", "losses", "width", "means"),
    [
        ("binary_logits", ("zero_one", "squared", "binary_cross_entropy"), 2, torch.sigmoid),
        ("log_rate", ("poisson", "squared"), 2, torch.exp),
        ("gaussian", ("gaussian_nll", "squared"), 4, lambda outputs: outputs[..., :2]),
    ],
)
def test_each_head_gives_each_loss_its_own_reading(output, losses, width, means):
    outputs = torch.randn(5, 30, width, dtype=torch.float64)
    target = torch.randint(2, (30, 2)).double()
    run = with_head(table_run(), output, outputs, target)
    (own,) = set(losses) - {"zero_one", "squared"}
    assert run.losses == losses
    assert everything(getattr(run, own)(unbiased=True)) == everything(getattr(bvd, own)(outputs, target, unbiased=True))
    assert values(run.squared()) == close(values(bvd.squared(means(outputs), target)))
    assert np.array(run.by_point().prediction.tolist()) == close(means(outputs).mean(0).numpy())
    whole = run.decompose(own, unbiased=False)
    assert run.ensemble_curve(own, sizes=[5]).loss[0] == close(float(whole.bias), 1e-3)


def test_one_logit_with_a_known_distribution_is_two_classes():
    z = torch.randn(5, 30, 1, dtype=torch.float64)
    known = {"task": "classification", "classes": ("no", "yes"), "expected": torch.randn(30, 2).double().softmax(1)}
    one = with_head(table_run(), "binary_logits", z, torch.randint(2, (30,)), **known)
    two = with_head(table_run(), "logits", torch.cat([0 * z, z], -1), one.target, **known)
    assert values(one.binary_cross_entropy()) == close(values(two.cross_entropy()))
    assert values(one.zero_one(soft=True)) == close(values(two.zero_one(soft=True)))
    assert values(one.squared()) == close(np.divide(values(two.squared()), 2))
    pd.testing.assert_frame_equal(one.by_point(), two.by_point())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: table_run().variance_sources(), "need the plan Crossed.*Subsample"),
        (lambda: table_run().ensemble_curve(sizes=[6]), "at most the run's 5 members"),
        (lambda: table_run().worst_points(by="size"), "'size'"),
        (lambda: measure(net64(loss="squared")).cross_entropy(), "needs logits"),
        (lambda: measure(bvd.KNN(1), curves(3)).by_class(), "need classes"),
        (lambda: table_run().at(7), "has no checkpoints.*checkpoints="),
        (lambda: table_run().poisson(), "output='log_rate'"),
        (lambda: bvd.Crossed(9, samples=1, seeds=1), "at least 2 levels"),
        (lambda: bvd.Crossed(9, samples=2, seeds=1, noise_draws=2), "needs label_noise"),
    ],
)
def test_bad_questions(call, message):
    with pytest.raises(ValueError, match=message):
        call()
