import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats

import bvd_torch as bvd
from bvd_torch.decompose import prepared
from tests.decompose.test_definitions import OTHERS
from tests.support import TERMS, close, values

DRAWS = np.random.default_rng(0)
SCORES = torch.tensor(DRAWS.normal(size=(9, 12, 3))).softmax(-1)
LABELS, TRUTH = DRAWS.integers(3, size=12), DRAWS.dirichlet(np.ones(3), 12)
REPEATS, PAIRED = DRAWS.integers(3, size=(12, 4)), DRAWS.integers(3, size=(9, 12))

CALLS = {
    "votes": partial(bvd.zero_one, target=LABELS),
    "plug-in votes": partial(bvd.zero_one, target=TRUTH, unbiased=False),
    "soft": partial(bvd.zero_one, target=TRUTH, soft=True),
    "soft james": partial(bvd.zero_one, target=TRUTH, soft=True, definition="james"),
    "squared": partial(bvd.squared, target=TRUTH, noise=np.linspace(0, 1, 12)),
    "plug-in squared": partial(bvd.squared, target=LABELS, unbiased=False),
    "squared repeats": partial(bvd.squared, repeats=REPEATS),
    "cross-entropy": partial(bvd.cross_entropy, target=TRUTH, from_logits=False, unbiased=False),
    "paired votes": partial(bvd.zero_one, member_targets=PAIRED),
    "paired soft": partial(bvd.zero_one, member_targets=PAIRED, soft=True),
    "paired squared": partial(bvd.squared, member_targets=PAIRED),
} | {name: partial(bvd.zero_one, repeats=REPEATS, definition=name) for name in OTHERS}


def per_point(terms):
    return np.array([getattr(terms.per_point, name).numpy() for name in TERMS])


def pool_part(result, groups):
    """What the pool adds to the squared standard errors. test_pool.py checks it."""
    if groups is None or "plug-in" in str(result):
        return 0
    return np.square(values(result.standard_errors(over="pool")))


def mean_squares(call, groups):
    """The two-way table of pseudo-values, made by calling the function again without each unit."""
    units = np.arange(9) if groups is None else np.array(groups)
    whole, count = per_point(call(SCORES, groups=groups)), len(set(units))
    without = []
    for kept in (units != unit for unit in set(units)):
        own = {"member_targets": PAIRED[kept]} if "member_targets" in call.keywords else {}
        without.append(per_point(call(SCORES[kept], groups=None if groups is None else units[kept], **own)))
    pseudo = whole + (count - 1) * (np.mean(without, 0) - without)  # (units, terms, points)
    rows, columns, grand = pseudo.mean(2, keepdims=True), pseudo.mean(0, keepdims=True), whole.mean(1)[:, None]
    interaction = ((pseudo - rows - columns + grand) ** 2).sum((0, 2)) / ((count - 1) * 11)
    return np.array([12 * rows[..., 0].var(0, ddof=1), count * columns[0].var(1, ddof=1), interaction]) / (count * 12)


@pytest.mark.parametrize("groups", [None, [0, 0, 0, 1, 1, 2, 2, 2, 3]])
@pytest.mark.parametrize("name", CALLS)
def test_standard_errors_are_the_jackknifes_two_way_mean_squares(name, groups, monkeypatch):
    members, points, interaction = mean_squares(CALLS[name], groups)
    monkeypatch.setattr(prepared, "_CPU_ELEMENTS", 2000)
    terms = CALLS[name](SCORES, groups=groups)
    assert values(terms.standard_errors(over="members")) == close(members**0.5, 1e-9)
    assert values(terms.standard_errors(over="points")) == close(points**0.5, 1e-9)
    given_pool = np.max([members + points - interaction, members, points], 0)
    assert values(terms.stderr) == close((given_pool + pool_part(terms, groups)) ** 0.5, 1e-9)


def test_intervals_are_students_with_a_log_scale_for_loss_and_variance():
    parts = mean_squares(CALLS["squared"], None)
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
    assert terms.stderr.too_narrow and "too narrow" in str(terms.interval())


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
    gc.collect()
    assert memory() is None and light.standard_errors(over="points").bias > 0
