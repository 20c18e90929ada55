"""The parts of an interval for the choice of pool, for long tails and for out-of-bag points."""

import numpy as np
import pytest
import torch

import bvd_torch as bvd
from tests.support import close, values


def shrunk_means(draws, members, parts):
    """Each member is 0.7 times the mean of 10 rows of a new pool. The bias is 0.09 and the variance 0.0882."""
    beta = np.ones(20) / 20**0.5
    points = draws.normal(size=(20, 100))
    pool = beta + 0.3 * draws.normal(size=(10 * parts, 20))
    fits = np.concatenate([draws.permutation(pool).reshape(parts, 10, 20).mean(1) for _ in range(members)])
    return 0.7 * fits[:members] @ points, beta @ points, np.arange(members) // parts


@pytest.mark.slow
@pytest.mark.parametrize(("members", "parts"), [(20, 2), (100, 2), (21, 5), (20, 10)])
def test_intervals_cover_the_terms_over_fresh_pools(members, parts):
    """A quick look, which intervals without the pool's part fail. experiments/interval_coverage.py measures it."""
    draws = np.random.default_rng(0)
    hits = []
    for _ in range(60):
        h, y, groups = shrunk_means(draws, members, parts)
        found = bvd.squared(h, y, groups=groups).interval()
        hits.append([low < truth < high for (low, high), truth in ((found.loss, 0.1782), (found.bias, 0.09))])
    assert np.mean(hits) > 0.87


def test_the_pools_part_is_the_formula_on_the_members_scores():
    h, y, groups = shrunk_means(np.random.default_rng(1), 12, 3)
    h += 0.2 * np.random.default_rng(2).normal(size=h.shape)
    terms = bvd.squared(h, y, groups=groups)
    across_cuts = h.var(0, ddof=1).mean()
    loss = ((h - y) ** 2).mean(1)
    spread = ((h - h.mean(0)) ** 2).mean(1) * 12 / 10  # the jackknife's pseudo-values, up to a constant
    scores = np.stack([loss, loss - spread, spread * float(terms.variance) / across_cuts])
    cuts = scores.reshape(3, 4, 3)
    within = cuts.var(2, ddof=1).mean(1)
    matched = within / 3 - cuts.mean(2).var(1, ddof=1)
    bound = np.maximum(within, scores.var(1, ddof=1)) * (1 / 3 - 1 / 12)
    share = (1 - across_cuts / float(terms.variance)) * (1 - 1 / 12) / (1 / 3 - 1 / 12)
    expected = np.maximum(matched, bound * [share, share, min(2 * share, 1, 2 - 1.5 * share)])
    assert 0 < share < 1
    assert values(terms.standard_errors(over="pool"))[:3] == close(expected**0.5, 1e-9)


def test_a_difference_has_the_pools_part_of_what_differs():
    h, y, groups = shrunk_means(np.random.default_rng(0), 12, 2)
    terms = bvd.squared(h, 0 * y, groups=groups)
    doubled = bvd.compare(terms, bvd.squared(2 * h, 0 * y, groups=groups))
    own = np.array(values(terms.standard_errors(over="pool")))
    assert values(doubled.standard_errors(over="pool")) == close(3 * own, 1e-9)
    fewer = bvd.squared(h[:8], 0 * y, groups=groups[:8])
    unpaired = np.hypot(own, values(fewer.standard_errors(over="pool")))
    assert values(bvd.compare(terms, fewer).standard_errors(over="pool")) == close(unpaired, 1e-9)


@pytest.mark.parametrize("members", [3, 4, 5, 7])
@pytest.mark.parametrize("name", ["zero_one", "squared", "cross_entropy"])
def test_few_and_unfinished_cuts_have_error_bars(members, name):
    options = {"from_logits": True} if name == "squared" else {}
    logits = torch.randn(members, 30, 3)
    terms = getattr(bvd, name)(logits, [0] * 30, groups=torch.arange(members) // 2, **options)
    found = terms.interval()
    assert 0 < found.variance[0] < terms.variance < found.variance[1] < np.inf
    assert terms.stderr.loss >= terms.standard_errors(over="members").loss > 0


def test_a_result_says_what_would_narrow_it():
    draws = np.random.default_rng(0)
    h, y, groups = shrunk_means(draws, 100, 2)
    assert bvd.squared(np.tile(h, 20), np.tile(y, 20), groups=groups).narrowed_by() == "a larger pool"
    assert bvd.squared(h, y + 3 * draws.normal(size=100), groups=groups).narrowed_by() == "more points"
    assert bvd.squared(draws.normal(size=(4, 1)) + np.zeros(100), np.zeros(100)).narrowed_by() == "more members"


def test_a_long_tail_raises_the_upper_limit_alone_and_p_values_agree():
    h = torch.randn(20, 50, dtype=torch.float64)
    y = torch.zeros(50)
    usual = bvd.squared(h, y)
    h = torch.cat([4 * h[:1], h[1:]])
    terms = bvd.squared(h, y)
    for result, skewed in ((usual, False), (terms, True)):
        low, high = result.interval().variance
        assert (low * high > 1.001 * float(result.variance) ** 2) == skewed  # equal on a plain log scale
    assert 1e40 * bvd.squared(1e-20 * h, y).interval().variance[1] == close(terms.interval().variance[1])
    for a, b in ((usual, terms), (terms, usual)):
        difference = bvd.compare(a, b)
        low, high = difference.interval().variance
        assert ((low + high) / 2 - difference.variance) * difference.variance > 0
        assert min(map(abs, difference.interval(1 - difference.p_value.variance).variance)) == close(0, 1e-9)


def test_out_of_bag_points_add_the_covariance_between_rows():
    draws = np.random.default_rng(0)
    y = draws.choice([-1.0, 1.0], 40)
    used = draws.permuted(np.tile(np.arange(40) < 20, (30, 1)), axis=1)
    twin = np.arange(40) ^ 1
    h = np.where(used[:, twin], y[twin], 0)  # a row's loss depends on its twin, and the twin's on it
    terms = bvd.squared(h, y, mask=~used)

    losses = np.where(used, np.nan, (h - y) ** 2)
    count = (~used).sum(0)
    residuals = np.nan_to_num(losses - np.nanmean(losses, 0)) / (count - 1)
    residuals -= residuals.mean(1, keepdims=True)
    effects = ((used - used.mean(0)) / (1 - used.mean(0))) @ residuals.T / 40
    covariance = ((effects * effects.T).sum() - (effects.diagonal() ** 2).sum()) * 29 / 30
    members = float(terms.standard_errors(over="members").loss) ** 2
    points = float(terms.standard_errors(over="points").loss) ** 2
    interaction = (residuals**2).sum() / (40 * 39) * 29 / 30
    assert covariance > 0
    assert float(terms.stderr.loss) ** 2 == close(members + points - interaction + covariance)

    batches = bvd.PointAccumulator("squared")
    for at in np.split(np.arange(40), [15]):
        batches.update(h[:, at], y[at], mask=~used[:, at])
    assert values(batches.compute().stderr) == close(values(terms.stderr), 1e-9)
