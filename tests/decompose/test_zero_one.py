"""Kohavi and Wolpert's decomposition, against the paper and against every possible ensemble."""

from itertools import product
from math import prod

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import one_hot

import bvd_torch as bvd
from bvd_torch.decompose.prepared import _CPU_ELEMENTS
from tests.decompose.support import paper
from tests.support import close, values


def test_exact_answers():
    assert values(bvd.zero_one([[0], [0], [1]], [1])) == close([2 / 3, 1 / 3, 1 / 3, 0])
    assert values(bvd.zero_one([[0], [0], [1]], [1], unbiased=False)) == close([2 / 3, 4 / 9, 2 / 9, 0])
    assert values(bvd.zero_one([[0], [1]], [0])) == close([1 / 2, 0, 1 / 2, 0])
    for unbiased in (True, False):
        terms = bvd.zero_one([[[0.7, 0.3]]] * 5, [0], soft=True, unbiased=unbiased)
        assert values(terms) == close([0.3, 0.09, 0.21, 0])


def test_a_corrected_bias_may_be_negative():
    assert float(bvd.zero_one([[0], [1]], [[0.5, 0.5]]).bias) == close(-0.25)


@pytest.mark.parametrize("groups", [None, [0, 0, 1, 1], ["a", "b", "a", "a"]])
@pytest.mark.parametrize("target", [[0, 1, 0], [0.2, 0.5, 0.3]])
def test_unbiased_over_every_ensemble_of_votes(groups, target):
    p = [0.5, 0.3, 0.2]
    ensembles = list(product(range(3), repeat=4))
    # Each ensemble stands at a point of its own, weighted by its chance.
    chances = [prod(p[vote] for vote in votes) for votes in ensembles]
    terms = bvd.zero_one(np.array(ensembles).T, [target] * len(ensembles), weights=chances, groups=groups)
    assert values(terms) == close(paper(p, target))


def test_unbiased_over_every_ensemble_of_probabilities():
    kinds, chance = np.array([[0.9, 0.1, 0.0], [0.2, 0.5, 0.3], [0.1, 0.1, 0.8]]), np.array([0.5, 0.3, 0.2])
    ensembles = np.array(list(product(range(3), repeat=3)))
    terms = bvd.zero_one(kinds[ensembles.T], [1] * 27, soft=True, weights=chance[ensembles].prod(1))
    assert values(terms) == close(paper(chance @ kinds, [0, 1, 0]))


@given(st.integers(1, 7), st.integers(1, 9), st.sampled_from([2, 5, 400]), st.integers(0, 99))
def test_plug_in_terms_are_the_papers(members, points, classes, seed):
    draws = np.random.default_rng(seed)
    votes = draws.choice(draws.integers(classes, size=3), size=(members, points))
    f, weights = draws.dirichlet(np.ones(classes), points), draws.random(points) + 0.1
    expected = np.array(
        [paper(np.bincount(v, minlength=classes) / members, t) for v, t in zip(votes.T, f, strict=True)]
    )
    terms = bvd.zero_one(votes, f, weights=weights, unbiased=False)
    assert values(terms) == close(weights @ expected / weights.sum())
    assert terms.per_point.bias.tolist() == close(expected[:, 1])


@pytest.mark.parametrize("groups", [None, [0, 1, 0, 1, 2, 0]])
@pytest.mark.parametrize("unbiased", [True, False])
def test_votes_scores_one_hot_and_half_the_squared_loss_agree(groups, unbiased):
    scores, labels = torch.randn(6, 50, 4, dtype=torch.float64), torch.randint(4, (50,))
    votes, options = scores.argmax(-1), {"groups": groups, "unbiased": unbiased}
    expected = close([term / 2 for term in values(bvd.squared(one_hot(votes).double(), labels, **options))])
    assert values(bvd.zero_one(scores, labels, **options)) == expected
    assert values(bvd.zero_one(votes, labels, **options)) == expected
    assert values(bvd.zero_one(votes, labels, validate=False, **options)) == expected
    assert values(bvd.zero_one(one_hot(votes).double(), labels, soft=True, **options)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("groups", [None, [0, 1, 0, 1, 2, 0]])
def test_terms_are_the_same_in_slices_of_points(groups):
    scores, labels = torch.randn(6, 50, 4, dtype=torch.float64), torch.randint(4, (50,))
    index = torch.arange(1 + _CPU_ELEMENTS // 24) % 50
    for predictions, soft in ((scores, False), (scores.argmax(-1), False), (scores.softmax(-1), True)):
        expected = bvd.zero_one(predictions, labels, soft=soft, groups=groups).per_point
        found = bvd.zero_one(predictions[:, index], labels[index], soft=soft, groups=groups).per_point
        torch.testing.assert_close(
            vars(found), {name: None if own is None else own[index] for name, own in vars(expected).items()}
        )


@pytest.mark.parametrize("names", [["cat", "dog"], ["0", "1"], [-1, 1], [3, 10**12], [False, True], [0.0, 1.0]])
def test_any_coding_of_the_classes_gives_the_same_terms(names):
    votes, labels, names = np.array([[0, 1, 1], [1, 1, 0], [0, 1, 0]]), np.array([0, 0, 1]), np.array(names)
    expected = close(values(bvd.zero_one(votes, labels)))
    assert values(bvd.zero_one(names[votes], names[labels])) == expected
    assert values(bvd.zero_one(names[votes].tolist(), names[labels, None])) == expected


def test_a_label_that_nobody_votes_for_is_an_error_of_all():
    assert values(bvd.zero_one([[0], [0]], [7])) == close([1, 1, 0, 0])


def test_a_logit_of_minus_infinity_rules_out_its_class():
    assert float(bvd.zero_one(torch.tensor([[[-torch.inf, 0.0]]] * 2), [1]).loss) == 0


def test_nan_is_no_vote_even_unchecked():
    scores = torch.randn(3, 4, 2)
    scores[1, 2, 0] = torch.nan
    assert bvd.zero_one(scores, [0] * 4, validate=False).per_point.loss.isnan().tolist() == [False, False, True, False]
