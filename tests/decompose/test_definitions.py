"""The other definitions, cross-entropy and the other kinds of target, each against a brute force."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, rel_entr, softmax

import bvd_torch as bvd
from tests.decompose.support import OTHERS, paper
from tests.support import close, values


def by_the_table(definition, p, f):
    """The definitions as they are written down, averaged over every pair of tied classes."""
    loss, rows = 1 - p @ f, []
    for m, s in product(np.flatnonzero(p == p.max()), np.flatnonzero(f == f.max())):
        bayes, rest = 1 - f[s], np.arange(len(p))
        rows.append(
            {
                "domingos": (m != s, 1 - p[m] if m == s else -p[s], p[s] * bayes - (p * f)[rest != s].sum()),
                "james": (f[s] - f[m], f[m] - p @ f, bayes),
                "kong-dietterich": (1 - f[m], loss - (1 - f[m]), 0),
                "breiman": ((loss - bayes) * (m != s), (loss - bayes) * (m == s), bayes),
                "webb": (p[m] * (1 - f[m]), (p * (1 - f))[rest != m].sum(), 0),
            }[definition]
        )
    return [loss, *np.mean(rows, 0)]


@pytest.mark.slow
@pytest.mark.parametrize("definition", OTHERS)
@given(st.integers(1, 6), st.integers(2, 5), st.integers(1, 4), st.integers(0, 99))
def test_against_the_table_with_ties_and_renumbering(definition, members, classes, k, seed):
    draws = np.random.default_rng(seed)
    votes, labels, eye = (
        draws.integers(classes, size=(members, 8)),
        draws.integers(classes, size=(8, k)),
        np.eye(classes),
    )
    f, names = eye[labels].mean(1), draws.permutation(classes)
    expected = np.mean([by_the_table(definition, p, t) for p, t in zip(eye[votes].mean(0), f, strict=True)], 0)
    assert expected[0] == close(expected[1:].sum())
    for terms in (
        bvd.zero_one(votes, f, definition=definition),
        bvd.zero_one(eye[votes], f, definition=definition, soft=True),
        bvd.zero_one(names[votes], f[:, names.argsort()], definition=definition),
        bvd.zero_one(names[votes] * 1000, repeats=names[labels] * 1000, definition=definition),
    ):
        assert values(terms) == close(expected)


def test_domingos_equals_mlxtend():
    from mlxtend.evaluate import bias_variance_decomp

    draws = np.random.default_rng(0)
    votes, labels = draws.integers(3, size=(9, 300)), draws.integers(3, size=300)
    counts = np.sort(np.eye(3)[votes].sum(0))
    votes, labels = votes[:, counts[:, 2] > counts[:, 1]], labels[counts[:, 2] > counts[:, 1]]
    members = iter(votes)

    class Replay:
        def fit(self, x, y):
            return self

        def predict(self, x):
            return next(members)

    theirs = bias_variance_decomp(Replay(), np.zeros((2, 1)), np.zeros(2), labels, labels, num_rounds=9)
    ours = bvd.zero_one(votes, labels, definition="domingos")
    assert [float(ours.loss), float(ours.bias), float(ours.raw_variance)] == close(theirs)
    assert float(ours.variance_on_biased + ours.variance_on_unbiased) == close(theirs[2])
    two = bvd.zero_one(votes % 2, labels % 2, definition="domingos")
    assert float(two.variance) == close(float(two.variance_on_unbiased - two.variance_on_biased))


@pytest.mark.parametrize("scale", [1, 30])
def test_cross_entropy_against_scipy(scale):
    draws = np.random.default_rng(0)
    logits, f = scale * draws.normal(size=(5, 7, 4)), draws.dirichlet(np.ones(4), 7) * [1, 1, 1, 0]
    f /= f.sum(1, keepdims=True)
    log_q = log_softmax(logits, -1)
    centre = softmax(log_q.mean(0), -1)
    expected = [
        -(f * log_q).sum(-1).mean(),
        rel_entr(f, centre).sum(-1).mean(),
        rel_entr(centre, np.exp(log_q)).sum(-1).mean(),
    ]
    terms = values(bvd.cross_entropy(logits, f, unbiased=False))
    assert terms[:3] == close(expected, 1e-10)
    assert terms[0] == close(sum(terms[1:]), 1e-10)
    labels = f.argmax(1)
    assert values(bvd.cross_entropy(logits, labels)) == close(values(bvd.cross_entropy(logits, np.eye(4)[labels])))


def test_cross_entropy_of_extreme_and_masked_logits():
    logits, labels = torch.randn(5, 7, 4).sign() * 1e4, torch.randint(3, (7,))
    assert values(bvd.cross_entropy(logits, labels)) == pytest.approx(
        values(bvd.cross_entropy(logits.double(), labels)), 1e-4
    )
    logits = torch.randn(5, 7, 4, dtype=torch.float64)
    logits[..., 3] = -torch.inf
    masked, plain = bvd.cross_entropy(logits, labels), bvd.cross_entropy(logits[..., :3], labels)
    assert values(masked) == close(values(plain))
    assert values(masked.stderr) == close(values(plain.stderr))


def test_repeats_are_unbiased_over_every_ensemble_and_set_of_labels():
    p, f, eye = np.array([0.5, 0.3, 0.2]), np.array([0.1, 0.6, 0.3]), np.eye(3)
    cases = np.array(list(product(range(3), repeat=5)))
    votes, labels = cases[:, :2].T, cases[:, 2:]
    weights, expected = p[votes].prod(0) * f[labels].prod(1), paper(p, f)
    assert values(bvd.zero_one(votes, repeats=labels, weights=weights)) == close(expected)
    assert values(bvd.zero_one(eye[votes], repeats=labels, weights=weights, soft=True)) == close(expected)
    for repeats in (labels, eye[labels]):
        assert values(bvd.squared(eye[votes], repeats=repeats, weights=weights)) == close(2 * expected)
    h, y = p @ [0, 1, 2], f @ [0, 1, 2]
    scalar = [(h - y) ** 2, p @ [0, 1, 4] - h**2, f @ [0, 1, 4] - y**2]
    assert values(bvd.squared(votes * 1.0, repeats=labels, weights=weights))[1:] == close(scalar)


@pytest.mark.parametrize("groups", [None, [0, 0, 1]])
def test_member_targets_are_unbiased_for_equation_2_over_every_ensemble(groups):
    joint, eye = np.array([[0.3, 0.05, 0.05], [0.1, 0.2, 0.0], [0.05, 0.1, 0.15]]), np.eye(3)
    p, f, pairs = joint.sum(1), joint.sum(0), np.array(list(product(range(9), repeat=3))).T
    votes, labels = pairs // 3, pairs % 3
    expected = np.array([1 - joint.trace(), *paper(p, f)[1:], p @ f - joint.trace()])
    options = {"member_targets": labels, "weights": joint.ravel()[pairs].prod(0), "groups": groups}
    assert list(bvd.zero_one(votes, **options).as_dict().values()) == close(expected)
    assert list(bvd.zero_one(votes, **options, validate=False).as_dict().values()) == close(expected)
    assert list(bvd.zero_one(eye[votes], soft=True, **options).as_dict().values()) == close(expected)
    assert list(bvd.squared(eye[votes], **options).as_dict().values()) == close(2 * expected)


def test_equal_member_targets_have_no_covariance():
    probabilities, labels = torch.rand(4, 9, 3, dtype=torch.float64).softmax(-1), torch.randint(3, (9,))
    terms = bvd.zero_one(probabilities, member_targets=labels.expand(4, 9), soft=True)
    assert [*values(terms), float(terms.covariance)] == close(
        [*values(bvd.zero_one(probabilities, labels, soft=True)), 0]
    )


@pytest.mark.parametrize(
    ("function", "options"), [(bvd.zero_one, {}), (bvd.squared, {"from_logits": True}), (bvd.cross_entropy, {})]
)
def test_variance_needs_no_labels(function, options):
    logits, labels = torch.randn(4, 30, 3, dtype=torch.float64), torch.randint(3, (30,))
    whole, part = function(logits, labels, **options), function(logits[:, :5], labels[:5], **options)
    assert float(bvd.variance(logits, function, **options)) == close(float(whole.variance))
    estimate = bvd.estimate_error(logits[:, :5], labels[:5], logits, function.__name__, **options)
    assert float(estimate) == close(float(part.bias + whole.variance))


def test_variance_tells_votes_from_values():
    assert float(bvd.variance([["a"], ["a"], ["b"]])) == float(bvd.variance([[-1], [-1], [1]])) == close(1 / 3)
    assert float(bvd.variance([[0.0], [0.0], [3.0]])) == close(3)
