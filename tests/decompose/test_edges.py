"""Intervals at the ends of a term's range, points of weight 0, overflow, and labels in pieces."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bvd_torch as bvd
from tests.decompose.support import LABELS, OTHERS, SCORES, TRUTH
from tests.support import close, values


@pytest.mark.slow
@given(
    st.integers(0, 2**20),
    st.sampled_from([0, 0.02, 0.5, 0.98, 1]),
    st.sampled_from(["kohavi-wolpert", *OTHERS]),
    st.sampled_from(["both", "members", "points"]),
)
def test_zero_one_intervals_are_in_range_and_have_a_width(seed, error_rate, definition, over):
    draws = torch.Generator().manual_seed(seed)
    votes = (torch.rand(3, 15, generator=draws) < error_rate).long()
    found = bvd.zero_one(votes, [0] * 15, definition=definition).interval(over=over)
    signed = definition in ("domingos", "james", "kong-dietterich")
    assert 0 <= found.loss[0] < found.loss[1] <= 1
    assert 0 <= found.bias[0] < found.bias[1] <= 1
    assert -signed <= found.variance[0] < found.variance[1] <= (0.5 if definition == "kohavi-wolpert" else 1)


def test_no_errors_give_the_exact_binomial_limit_and_one_error_no_less():
    votes = torch.zeros(10, 20)
    limit = stats.binomtest(0, 20, alternative="less").proportion_ci().high
    assert bvd.zero_one(votes, [0] * 20).interval().loss == close((0, limit), 1e-9)
    assert bvd.zero_one(votes, [1] * 20).interval().loss == close((1 - limit, 1), 1e-9)
    pixels = bvd.zero_one(torch.zeros(10, 20, 50), torch.zeros(20, 50), class_dim=None)
    assert pixels.interval().loss == close((0, limit), 1e-9)
    votes[0, 0] = 1
    assert bvd.zero_one(votes, [0] * 20).interval().loss[1] >= limit - 1e-9


def test_unbounded_terms_have_intervals_of_some_width_from_zero_up():
    y = torch.randn(30)
    off = bvd.squared((y + 2).expand(5, 30), y, noise=0.5).interval()
    assert off.bias[0] < 3.9
    assert off.bias[1] > 4.1
    assert off.variance[0] == 0 < off.variance[1] < 1
    assert off.noise == close((0.5, 0.5))
    assert bvd.squared(y.expand(5, 30), y).interval().loss == (0, math.inf)
    equal = bvd.cross_entropy(SCORES[:1].log().float().expand(5, 12, 3), LABELS).interval()
    assert equal.variance[0] == 0
    assert equal.variance[1] > 0.1
    negative = bvd.squared(torch.tensor([[-1.0], [0.0], [1.0]]) * y, 0 * y)
    assert negative.bias < 0 == negative.interval().bias[0] < negative.interval().bias[1]
    assert bvd.gaussian_nll(torch.randn(5, 30, 2) / 100 - torch.tensor([0, 6]), 0 * y).interval().loss[1] < 0


def spoilt(tensor, value, axis):
    return torch.as_tensor(tensor).index_fill(axis, torch.tensor([0]), value)


@pytest.mark.parametrize(
    ("name", "options", "predictions", "target"),
    [
        (
            "cross_entropy",
            {},
            SCORES.log().index_put(
                (torch.tensor(0),) * 2 + (torch.tensor(LABELS[0]),), -torch.tensor(math.inf).double()
            ),
            LABELS,
        ),
        ("cross_entropy", {}, SCORES.log(), spoilt(LABELS, -100, 0)),
        ("squared", {}, spoilt(SCORES, math.nan, 1), TRUTH),
        ("squared", {}, spoilt(SCORES, 1e200, 1), TRUTH),
        ("squared", {}, SCORES, spoilt(TRUTH, math.nan, 0)),
        ("zero_one", {"soft": True}, spoilt(SCORES, 0, 1), LABELS),
        ("zero_one", {}, SCORES.argmax(-1), spoilt(LABELS, -100, 0)),
        ("poisson", {}, SCORES.log(), spoilt(TRUTH, -1, 0)),
    ],
)
def test_a_point_of_weight_zero_counts_for_nothing(name, options, predictions, target):
    call = partial(getattr(bvd, name), **options)
    weights = (torch.arange(12) > 0).double()
    expected = call(predictions[:, 1:], target[1:])
    points = bvd.PointAccumulator(name, **options)
    for at in (slice(0, 1), slice(1, 12)):
        points.update(predictions[:, at], target[at], weights=weights[at])
    members = bvd.MemberAccumulator(name, target, weights=weights, **options)
    for member in predictions:
        members.update(member)
    assert values(members.compute()) == close(values(expected))
    for terms in (call(predictions, target, weights=weights), points.compute()):
        assert values(terms) + values(terms.stderr) == close(values(expected) + values(expected.stderr))


def test_a_missing_target_of_weight_zero_leaves_the_gradient_finite_unchecked():
    h = SCORES.clone().requires_grad_()
    ours = bvd.squared(h, spoilt(TRUTH, math.nan, 0), weights=torch.arange(12) > 0, validate=False)
    theirs = bvd.squared(h[:, 1:], TRUTH[1:])
    torch.testing.assert_close(torch.autograd.grad(ours.bias, h), torch.autograd.grad(theirs.bias, h))


@pytest.mark.parametrize(
    ("name", "predictions", "target"),
    [
        ("squared", torch.linspace(0, 1e20, 40).view(8, 5), torch.zeros(5)),
        ("squared", torch.full((3, 50), 1e19), torch.zeros(50)),  # only the sum over points overflows
        ("squared", 1e200 * SCORES, TRUTH),
        ("poisson", torch.full((3, 5), 100.0), torch.zeros(5)),
        ("gaussian_nll", torch.full((3, 5, 2), -200.0), torch.zeros(5)),
        ("cross_entropy", torch.tensor([3e38, -3e38]).expand(3, 5, 2), torch.ones(5)),
    ],
)
def test_overflow_is_named(name, predictions, target):
    with pytest.raises(ValueError, match="overflow float"):
        getattr(bvd, name)(predictions, target)
    members = bvd.MemberAccumulator(name, target)
    for member in predictions:
        members.update(member)
    with pytest.raises(ValueError, match="overflow float"):
        members.compute()


def test_error_bars_follow_the_scale_of_the_data_or_say_why_not():
    expected = bvd.squared(SCORES, TRUTH).interval().variance
    for scale in (1e-60, 1e60):
        found = bvd.squared(scale * SCORES, scale * TRUTH).interval().variance
        assert [bound / scale**2 for bound in found] == close(expected)
    with pytest.raises(ValueError, match="overflows"):
        bvd.squared(1e100 * SCORES, TRUTH).interval()
    certain_and_wrong = bvd.cross_entropy(torch.tensor([0, -math.inf]).expand(3, 4, 2), [0, 0, 0, 1])
    assert certain_and_wrong.loss == math.inf
    with pytest.raises(ValueError, match="a term is infinite"):
        certain_and_wrong.interval()


def test_accumulators_judge_labels_against_all_the_votes():
    votes = torch.tensor([[-1, 0, 1, 1], [0, 0, 1, 1], [-1, 1, 1, 0]])
    target = torch.tensor([-1, 0, 1, -1])

    def accumulated(votes):
        members = bvd.MemberAccumulator("zero_one", target)
        points = bvd.PointAccumulator("zero_one")
        for member in votes:
            members.update(member)
        for point in range(4):
            points.update(votes[:, [point]], target[[point]])
        return members, points

    for accumulator in accumulated(votes):
        assert values(accumulator.compute()) == close(values(bvd.zero_one(votes, target)))
    for accumulator in accumulated(votes.abs()):
        with pytest.raises(ValueError, match="same classes"):
            accumulator.compute()


def test_a_notebook_shows_error_bars_or_the_reason_for_none():
    terms = bvd.squared(SCORES, TRUTH)
    page = terms._repr_html_()
    assert f"<td>{terms.stderr.bias:.2g}</td>" in page
    assert "includes the noise" in page
    assert "at least 3 members" in bvd.squared(SCORES[:2], TRUTH)._repr_html_()
    comparison = bvd.compare(terms, bvd.squared(SCORES / 2, TRUTH))
    assert f"<td>{comparison.p_value.variance:.2g}</td>" in comparison._repr_html_()


def test_printing_computes_no_error_bars():
    scores = SCORES.clone()
    terms = bvd.squared(scores, TRUTH)
    assert repr(terms).startswith("squared loss")
    scores.zero_()
    with pytest.raises(ValueError, match="overwritten"):  # error bars that were made would have been kept
        terms.interval()
