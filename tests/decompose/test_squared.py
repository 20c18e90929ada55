"""Squared loss, against NumPy, closed forms and every possible ensemble."""

from itertools import permutations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bvd_torch as bvd
from tests.support import close, values


def test_a_constant_offset_is_all_bias():
    target = torch.randn(9, dtype=torch.float64)
    assert values(bvd.squared((target + 2).expand(4, 9), target)) == close([4, 4, 0, 0])


@given(st.integers(2, 6), st.integers(1, 8), st.integers(1, 3), st.integers(0, 99))
def test_against_numpy(members, points, outputs, seed):
    draws = np.random.default_rng(seed)
    h, y = draws.normal(size=(members, points, outputs)), draws.normal(size=(points, outputs))
    noise, weights = draws.random(points), draws.random(points) + 0.1
    variance = h.var(0, ddof=1).sum(1)
    bias = ((h.mean(0) - y) ** 2).sum(1) - variance / members
    expected = np.array([((h - y) ** 2).sum(2).mean(0) + noise, bias, variance, noise])
    terms = bvd.squared(h, y, noise=noise, weights=weights)
    assert values(terms) == close(expected @ weights / weights.sum())
    assert terms.per_point.variance.tolist() == close(variance)
    assert float(bvd.squared(h, y, unbiased=False).variance) == close(h.var(0).sum(1).mean())


def test_unbiased_over_every_ensemble():
    outcomes, chance = np.array([-1.0, 0.5, 4.0]), np.array([0.2, 0.5, 0.3])
    ensembles = np.array(list(product(range(3), repeat=3)))
    terms = bvd.squared(outcomes[ensembles.T], np.ones(27), weights=chance[ensembles].prod(1))
    mean = chance @ outcomes
    assert values(terms)[1:3] == close([(mean - 1) ** 2, chance @ (outcomes - mean) ** 2])


def test_groups_are_unbiased_for_fresh_data_over_every_pool_and_cut():
    """Members are the means of two of a pool's four fair coin flips, and two cuts make two groups."""
    pools, cuts = np.array(list(product((0.0, 1.0), repeat=4))), list(permutations(range(4)))
    h = np.array([np.r_[pool, pool[list(cut)]].reshape(4, 2).mean(1) for pool in pools for cut in cuts]).T
    target = np.zeros(h.shape[1])
    assert values(bvd.squared(h, target, groups=[0, 0, 1, 1]))[1:3] == close([1 / 4, 1 / 8])
    assert float(bvd.squared(h, target).variance) < 1 / 8 - 0.01


@pytest.mark.slow
@pytest.mark.parametrize("d", [8, 60])
def test_minimum_norm_least_squares_has_its_closed_form(d):
    n, members, sigma, draws = 20, 3000, 0.5, np.random.default_rng(0)
    beta, x = np.ones(d) / np.sqrt(d), draws.normal(size=(members, n, d))
    fits = (np.linalg.pinv(x) @ (x @ beta + sigma * draws.normal(size=(members, n)))[..., None])[..., 0]
    points = np.sqrt(d) * np.eye(d)  # their second moment is the standard normal's, exactly
    terms = bvd.squared(fits @ points, points @ beta, noise=sigma**2)
    if d < n:
        bias, variance = 0, sigma**2 * d / (n - d - 1)
    else:
        bias, variance = (1 - n / d) ** 2, n / d * (1 - n / d) + sigma**2 * n / (d - n - 1)
    assert values(terms)[1:] == close([bias, variance, sigma**2], 0.012)


def test_a_column_of_targets_is_not_broadcast():
    h, y = torch.randn(3, 5), torch.randn(5)
    expected = values(bvd.squared(h, y))
    assert values(bvd.squared(h, y[:, None])) == values(bvd.squared(h[..., None], y)) == expected


def test_integers_beside_one_output_are_values():
    assert values(bvd.squared([[0.5], [0.5]], [3])) == close([6.25, 6.25, 0, 0])


def test_labels_beside_logits_are_refused_unless_the_caller_says_which():
    logits, labels = torch.randn(3, 5, 4, dtype=torch.float64), torch.randint(4, (5,))
    with pytest.raises(ValueError, match="from_logits=True"):
        bvd.squared(logits, labels)
    as_they_are = bvd.squared(logits, labels, from_logits=False)
    assert values(as_they_are) == close(values(bvd.squared(logits, torch.eye(4)[labels])))
    soft = values(bvd.squared(logits.softmax(-1), labels))
    assert values(bvd.squared(logits, labels, from_logits=True)) == close(soft)
    assert soft == close(values(bvd.squared(logits.softmax(-1), torch.eye(4)[labels])))


def test_a_large_offset_costs_float32_no_digits():
    h = (1e6 + torch.randn(20, 200, dtype=torch.float64)).float()
    variance = float(bvd.squared(h, torch.zeros(200)).variance)
    assert variance == pytest.approx(float(h.double().var(0).mean()), rel=1e-5)
