"""Differences of two decompositions."""

import math
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats

import bvd_torch as bvd
from bvd_torch.decompose.prepared import _CPU_ELEMENTS
from bvd_torch.decompose.stats.intervals import holm
from tests.decompose.support import (
    CALLS,
    LABELS,
    OTHER,
    SCORES,
    TRUTH,
    everything,
    pool_part,
    pseudo_values,
    standard_error,
    two_way,
)
from tests.support import close, values


@pytest.mark.parametrize("groups", [None, [0, 0, 0, 1, 1, 2, 2, 3, 3]])
@pytest.mark.parametrize("name", ["votes", "soft", "squared", "cross-entropy", "domingos"])
def test_a_difference_is_the_recipe_on_subtracted_pseudo_values(name, groups):
    call = CALLS[name]
    a = call(SCORES, groups=groups)
    b = call(OTHER, groups=groups)
    a.interval()  # asking for error bars first must not cost the pairing
    found = bvd.compare(a, b)
    table = pseudo_values(call, OTHER, groups) - pseudo_values(call, SCORES, groups)
    assert values(found) == close(np.subtract(values(b), values(a)))
    assert values(found.stderr) == close((standard_error(*two_way(table)) ** 2 + pool_part(found, groups)) ** 0.5, 1e-9)
    assert found.paired_members


def test_unequal_members_pair_the_points_alone():
    call = CALLS["squared"]
    found = bvd.compare(call(SCORES), call(OTHER[:6]))
    a = pseudo_values(call, SCORES)
    b = pseudo_values(call, OTHER[:6])
    members, _, interaction = np.add(two_way(a), two_way(b))
    points = (b.mean(0) - a.mean(0)).var(1, ddof=1) / 12
    assert values(found.stderr) == close(standard_error(members, points, interaction), 1e-9)
    assert not found.paired_members
    assert "only the points are paired" in str(found)
    assert not bvd.compare(call(SCORES), call(OTHER, groups=[0, 1, 2] * 3)).paired_members


def test_over_one_source_the_loss_has_the_paired_t_test():
    found = bvd.compare(bvd.squared(SCORES, TRUTH), bvd.squared(OTHER, TRUTH))
    a, b = (((scores.numpy() - TRUTH) ** 2).sum(2) for scores in (SCORES, OTHER))
    for over, axis in (("members", 1), ("points", 0)):
        test = stats.ttest_rel(b.mean(axis), a.mean(axis))
        assert found.p_values(over=over).loss == close(test.pvalue)
        assert found.interval(0.9, over=over).loss == close(tuple(test.confidence_interval(0.9)))
    assert min(map(abs, found.interval(1 - found.p_value.variance).variance)) == close(0, 1e-9)


def test_no_variability_is_not_certainty():
    same = bvd.compare(bvd.zero_one(SCORES, LABELS), bvd.zero_one(SCORES, LABELS))
    assert values(same.p_value) == [1] * 4
    assert same.interval().loss == close((0.05 ** (1 / 12) - 1, 1 - 0.05 ** (1 / 12)))
    right = bvd.zero_one([[1] * 4] * 3, [1] * 4)
    wrong = bvd.zero_one([[0] * 4] * 3, [1] * 4)
    assert bvd.compare(right, wrong).p_value.loss == close(stats.binomtest(4, 4).pvalue)
    assert bvd.compare(right, wrong).interval().loss[1] == 1


def test_accumulated_results_compare_with_error_bars_that_are_no_narrower():
    accumulated = []
    for scores in (SCORES, OTHER):
        accumulator = bvd.PointAccumulator("squared")
        accumulator.update(scores[:, :5], TRUTH[:5])
        accumulator.update(scores[:, 5:], TRUTH[5:])
        accumulated.append(accumulator.compute())
    exact = bvd.compare(bvd.squared(SCORES, TRUTH), bvd.squared(OTHER, TRUTH))
    found = bvd.compare(*accumulated)
    assert values(found.standard_errors(over="members")) == close(values(exact.standard_errors(over="members")))
    assert exact.stderr.bias <= found.stderr.bias <= 2**0.5 * exact.stderr.bias
    assert "too wide" in found.caveats[0]


def test_too_few_members_give_the_difference_and_a_reason():
    found = bvd.compare(bvd.squared(SCORES[:2], TRUTH), bvd.squared(OTHER[:2], TRUTH))
    assert "at least 3 members" in str(found)
    assert found.p_values(over="points").loss < 1
    with pytest.raises(ValueError, match="at least 3 members"):
        found.interval()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: bvd.squared(OTHER, LABELS), "same loss.*b is squared"),
        (lambda: bvd.zero_one(OTHER, LABELS, soft=True), "b is soft zero-one"),
        (lambda: bvd.zero_one(OTHER, LABELS, definition="james"), "james"),
        (lambda: bvd.zero_one(OTHER, LABELS, unbiased=False), "plug-in"),
        (lambda: bvd.zero_one(OTHER[:, 1:], LABELS[1:]), "a has 12 points and b has 11"),
        (lambda: bvd.zero_one(OTHER, LABELS[::-1]).detach(), "targets differ at point"),
        (lambda: bvd.zero_one(OTHER, TRUTH), "targets differ"),
        (lambda: bvd.zero_one(OTHER, LABELS, weights=np.arange(12)), "weigh or ignore"),
        (lambda: bvd.zero_one(OTHER, LABELS, ignore_index=1), "weigh or ignore"),
        (lambda: bvd.zero_one(OTHER, LABELS, clusters=np.arange(12) // 2), "clusters differ"),
        (lambda: OTHER, "must be a Decomposition"),
    ],
)
def test_other_points_and_losses_are_refused(other, message):
    with pytest.raises(ValueError, match=message):
        bvd.compare(bvd.zero_one(SCORES, LABELS), other())


def test_masks_that_share_only_points_of_weight_zero_are_refused():
    a, b = (np.tile(np.isin(np.arange(12), seen), (9, 1)) for seen in ([0, 1, 2], [2, 3, 4]))
    call = partial(bvd.squared, SCORES, TRUTH, weights=np.arange(12) != 2)
    with pytest.raises(ValueError, match="no point in common"):
        bvd.compare(call(mask=a), call(mask=b))


def test_a_difference_is_the_same_in_slices_of_points():
    index = np.tile(np.arange(12), 1 + _CPU_ELEMENTS // (8 * 12 * 27))
    copies = bvd.compare(*(bvd.squared(h[:, index], TRUTH[index], clusters=index) for h in (SCORES, OTHER)))
    expected = bvd.compare(bvd.squared(SCORES, TRUTH), bvd.squared(OTHER, TRUTH))
    assert everything(copies) == close(everything(expected), 1e-9)


def test_several_targets_are_compared_by_value():
    counts = torch.eye(3)[LABELS].long()
    a = bvd.poisson(SCORES.log(), counts)
    assert bvd.compare(a, bvd.poisson(SCORES.log(), counts.double())).loss == 0
    with pytest.raises(ValueError, match="targets differ"):
        bvd.compare(a, bvd.poisson(SCORES.log(), counts.roll(1, 1)))


@pytest.mark.parametrize("name", ["votes", "soft", "squared", "cross-entropy"])
def test_results_can_be_pickled(name):
    a = pickle.loads(pickle.dumps(CALLS[name](SCORES)))
    found = bvd.compare(a, CALLS[name](OTHER))
    assert values(pickle.loads(pickle.dumps(found)).p_value) == values(found.p_value)


def test_holm_rejects_what_the_step_down_procedure_does():
    p = np.random.default_rng(0).random(8) ** 3
    for level in (0.01, 0.05, 0.3):
        passed = np.logical_and.accumulate(np.sort(p) <= level / np.arange(8, 0, -1))
        assert (np.array(holm(p))[p.argsort()] <= level).tolist() == passed.tolist()
    assert holm([0.02, math.nan, 0.7]) == pytest.approx([0.04, math.nan, 0.7], nan_ok=True)
