"""Standard errors and intervals, against a jackknife that calls the function again."""

import weakref
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats

import bvd_torch as bvd
from bvd_torch.decompose.prepared import _CPU_ELEMENTS
from tests.decompose.support import (
    CALLS,
    GROUPS,
    LABELS,
    PAIRED,
    SCORES,
    TRUTH,
    everything,
    pool_part,
    pseudo_values,
    split,
    two_way,
)
from tests.support import close, values


@pytest.mark.parametrize("groups", [None, [0, 0, 0, 1, 1, 2, 2, 2, 3]])
@pytest.mark.parametrize("name", CALLS)
def test_standard_errors_are_the_jackknifes_two_way_mean_squares(name, groups):
    members, points, interaction = two_way(pseudo_values(CALLS[name], SCORES, groups))
    terms = CALLS[name](SCORES, groups=groups)
    assert values(terms.standard_errors(over="members")) == close(members**0.5, 1e-9)
    assert values(terms.standard_errors(over="points")) == close(points**0.5, 1e-9)
    given_pool = np.max([members + points - interaction, members, points], 0)
    assert values(terms.stderr) == close((given_pool + pool_part(terms, groups)) ** 0.5, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_error_bars_are_the_same_in_slices_of_points(name):
    """Copies of the points, too many for one slice, change nothing over members, and nothing at all as clusters."""
    index = np.tile(np.arange(12), 1 + _CPU_ELEMENTS // (8 * 12 * 27))
    truth, options = split(CALLS[name])
    truth = {key: value[:, index] if value is PAIRED else value[index] for key, value in truth.items()}
    copies = partial(CALLS[name].func, SCORES[:, index], **truth, **options)
    expected = CALLS[name](SCORES).standard_errors(over="members")
    assert values(copies().standard_errors(over="members")) == close(values(expected), 1e-9)
    assert everything(copies(groups=GROUPS, clusters=index)) == close(
        everything(CALLS[name](SCORES, groups=GROUPS)), 1e-9
    )


def test_intervals_are_students_with_a_log_scale_for_loss_and_variance():
    parts = np.array(two_way(pseudo_values(CALLS["squared"], SCORES)))
    terms = CALLS["squared"](SCORES)
    errors = np.array(values(terms.stderr))
    reach = errors * stats.t.ppf(0.95, np.maximum(errors**4 / (parts**2 / [[8], [11], [88]]).sum(0), 8))
    found, (loss, bias, variance, _) = terms.interval(0.9), values(terms)
    assert found.bias == close((bias - reach[1], bias + reach[1]))
    assert found.loss == close(loss * np.exp(np.array([-1, 1]) * reach[0] / loss))
    assert found.variance == close(variance * np.exp(np.array([-1, 1]) * reach[2] / variance))
    losses = ((SCORES.numpy() - TRUTH) ** 2).sum(2).mean(1)
    assert float(terms.standard_errors(over="members").loss) == close(stats.sem(losses))


def test_weights_act_on_the_error_bars():
    weights = np.r_[np.full(7, 3.0), np.zeros(5)]
    weighted, cut = bvd.squared(SCORES, LABELS, weights=weights), bvd.squared(SCORES[:, :7], LABELS[:7])
    assert values(weighted.stderr) == close(values(cut.stderr))


@pytest.mark.slow
def test_coverage():
    """A quick look; experiments/interval_coverage.py is the measurement."""
    draws, hits = np.random.default_rng(1), np.zeros(2)
    for _ in range(300):
        h = draws.normal(size=100) + 0.5 * draws.normal(size=(20, 1)) + draws.normal(size=(20, 100))
        found = bvd.squared(h, np.zeros(100)).interval()
        hits += [found.bias[0] < 1 < found.bias[1], found.variance[0] < 1.25 < found.variance[1]]
    assert (hits / 300).tolist() == close([0.95, 0.95], 0.04)


def test_a_dominant_member_is_flagged():
    h = torch.randn(20, 50)
    assert not bvd.squared(h, torch.zeros(50)).interval().too_narrow
    h[3] *= 10
    terms = bvd.squared(h, torch.zeros(50))
    assert terms.stderr.too_narrow
    assert "too narrow" in str(terms.interval())


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: bvd.squared(SCORES[:2], LABELS).stderr, "at least 3 members, but there are 2"),
        (lambda: bvd.squared(SCORES, LABELS).standard_errors(over="pool"), "several groups"),
        (lambda: bvd.squared(SCORES[:, :1], LABELS[:1]).stderr, "at least 2 points"),
        (lambda: bvd.squared(SCORES, LABELS).detach().stderr, "detach"),
        (lambda: bvd.squared(SCORES, LABELS).interval(95), "between 0 and 1, not 95"),
        (lambda: bvd.squared(SCORES, LABELS).interval(over="pools"), "'pools'"),
    ],
)
def test_what_cannot_be_had_is_refused(ask, message):
    with pytest.raises(ValueError, match=message):
        ask()


@pytest.mark.parametrize("spoil", [lambda h, y: h.fill(0), lambda h, y: y.fill(9), lambda h, y: h.sort(0)])
def test_overwritten_input_is_refused_unless_the_error_bars_were_made(spoil):
    h, y = np.random.default_rng(0).normal(size=(5, 8)), np.zeros(8)
    early, late = bvd.squared(h, y), bvd.squared(h, y)
    expected = values(early.stderr)
    spoil(h, y)
    assert values(early.stderr) == values(early.detach().stderr) == expected
    with pytest.raises(ValueError, match="overwritten"):
        late.interval()


def test_detach_keeps_no_input_alive():
    h = torch.randn(4, 6, requires_grad=True)
    memory, light = weakref.ref(h.untyped_storage()), bvd.squared(h, torch.zeros(6)).detach()
    del h
    assert memory() is None
    assert light.standard_errors(over="points").bias > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("groups", [None, [0, 0, 1, 1, 2, 2, 3]])
def test_a_given_noise_has_a_standard_error_only_if_it_varies(dtype, groups):
    predictions, target = torch.randn(7, 37, dtype=dtype), torch.randn(37, dtype=dtype)
    constant = bvd.squared(predictions, target, noise=0.3, groups=groups, weights=torch.rand(37))
    assert constant.stderr.noise == 0
    assert constant.stderr.bias > 0.01
    noise = torch.rand(37, dtype=dtype)
    varying = bvd.squared(predictions, target, noise=noise, groups=groups)
    assert float(varying.stderr.noise) == pytest.approx(float(noise.std()) / 37**0.5, rel=1e-5)
