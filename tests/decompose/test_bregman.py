"""The four losses that share the Bregman formula, against torch's distributions."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from torch import distributions
from torch.nn import functional as F

import bvd_torch as bvd
from bvd_torch.decompose.stats.groups import Crossing
from tests.decompose.support import pool_part, pseudo_values, standard_error, through_a_file, two_way
from tests.support import close, values

DRAWS = torch.Generator().manual_seed(0)
OUTPUTS = torch.randn(12, 7, 4, dtype=torch.float64, generator=DRAWS)
TARGETS = {
    "cross_entropy": torch.randint(4, (7,), generator=DRAWS),
    "binary_cross_entropy": torch.randint(2, (7, 4), generator=DRAWS),
    "poisson": torch.randint(5, (7, 4), generator=DRAWS),
    "gaussian_nll": torch.randn(7, 2, dtype=torch.float64, generator=DRAWS),
}
each_loss = pytest.mark.parametrize("name", TARGETS)


def members_and_center(name, outputs):
    """Each member's distribution, and the one that minimises the mean divergence to them."""
    if name == "gaussian_nll":
        means, variances = outputs[..., :2], outputs[..., 2:].exp()
        central = 1 / (1 / variances).mean(0)
        members = distributions.Normal(means, variances.sqrt())
        return members, distributions.Normal(central * (means / variances).mean(0), central.sqrt())
    make = {
        "cross_entropy": lambda z: distributions.Categorical(logits=z),
        "binary_cross_entropy": lambda z: distributions.Bernoulli(logits=z),
        "poisson": lambda z: distributions.Poisson(z.exp()),
    }[name]
    return make(outputs), make(outputs.mean(0))


def brute_force(name, outputs):
    members, center = members_and_center(name, outputs)
    y = TARGETS[name].double()
    saturated = distributions.Poisson(y).log_prob(y) if name == "poisson" else 0
    loss = (saturated - members.log_prob(y)).mean(0).sum() / 7
    bias = (saturated - center.log_prob(y)).sum() / 7
    variance = distributions.kl_divergence(center.expand(members.batch_shape), members).mean(0).sum() / 7
    return np.array([loss, bias, variance, 0])


def jackknife(name, outputs):
    n = len(outputs)
    without = [brute_force(name, outputs[torch.arange(n) != i]) for i in range(n)]
    return n * brute_force(name, outputs) - (n - 1) * np.mean(without, 0)


@each_loss
def test_terms_are_log_likelihoods_and_divergences(name):
    terms = getattr(bvd, name)(OUTPUTS, TARGETS[name], unbiased=False)
    assert values(terms) == close(brute_force(name, OUTPUTS))
    assert "plug-in estimate; the bias includes the noise" in str(terms)
    assert float(bvd.variance(OUTPUTS, name, unbiased=False)) == close(float(terms.variance))


@each_loss
@pytest.mark.parametrize("members", [2, 3, 12])
def test_the_default_is_the_jackknife(name, members):
    function = getattr(bvd, name)
    terms = function(OUTPUTS[:members], TARGETS[name])
    assert values(terms) == close(jackknife(name, OUTPUTS[:members]))
    assert terms.estimator == "jackknife"
    assert values(function(OUTPUTS[:members].float(), TARGETS[name])) == pytest.approx(values(terms), rel=1e-5)
    assert float(function(OUTPUTS[:1], TARGETS[name]).variance) == close(0)


@pytest.mark.parametrize("scale", [0.01, 1, 30, 1e4])
@pytest.mark.parametrize("outlier", [None, -200, -1e30, -torch.inf])
def test_the_jackknife_of_cross_entropy_keeps_its_digits_in_float32(scale, outlier):
    logits = torch.randn(1, 7, 4) + scale * torch.randn(100, 7, 4)
    if outlier:
        logits[3, :, 0] = outlier
    log_q = logits.double().log_softmax(-1)
    without = torch.stack([log_q[torch.arange(100) != i].mean(0) for i in range(100)])
    expected = 99 * without.logsumexp(-1).mean() - 100 * log_q.mean(0).logsumexp(-1).mean()
    assert float(bvd.cross_entropy(logits, [1] * 7).variance) == pytest.approx(float(expected), rel=2e-5, abs=5e-7)


def test_an_infinite_variance_stays_infinite():
    logits = torch.tensor([[[0, -torch.inf]], [[-torch.inf, 0]], [[0, 0]]])
    assert bvd.cross_entropy(logits, [0]).variance == torch.inf


@pytest.mark.parametrize(
    ("name", "option", "link"),
    [
        ("cross_entropy", "from_logits", lambda z: z.softmax(-1)),
        ("binary_cross_entropy", "from_logits", torch.sigmoid),
        ("poisson", "log_input", torch.exp),
    ],
)
def test_probabilities_and_rates_are_never_taken_for_their_logarithms(name, option, link):
    def function(outputs, **options):
        return getattr(bvd, name)(outputs, TARGETS[name], **options)

    expected = close(values(function(OUTPUTS)))
    with pytest.raises(ValueError, match=f"{option}=False"):
        function(link(OUTPUTS))
    assert values(function(link(OUTPUTS), **{option: False})) == expected
    assert values(function(link(OUTPUTS), **{option: True})) == values(function(link(OUTPUTS), validate=False))
    members = bvd.MemberAccumulator(name, TARGETS[name], **{option: False})
    for member in link(OUTPUTS):
        members.update(member)
    assert values(members.compute()) == expected
    with pytest.raises(ValueError, match=f"{option}=False"):
        bvd.PointAccumulator(name).update(link(OUTPUTS), TARGETS[name])


def test_a_later_batch_of_small_logits_is_not_refused():
    points = bvd.PointAccumulator("binary_cross_entropy")
    points.update([[2.0], [-1.0]], [1])
    points.update([[0.2], [0.7]], [0])
    assert values(points.compute()) == close(values(bvd.binary_cross_entropy([[2.0, 0.2], [-1.0, 0.7]], [1, 0])))


@each_loss
def test_groups_pool_their_jackknifes_by_degrees_of_freedom(name):
    groups = torch.tensor([0, 1, 0, 1, 1, 2, 3, 3, 3, 3, 0, 1])
    pooled = sum(jackknife(name, OUTPUTS[groups == g])[2] * degrees for g, degrees in ((0, 2), (1, 3), (3, 3))) / 8
    terms = getattr(bvd, name)(OUTPUTS, TARGETS[name], unbiased=True, groups=groups)
    assert float(terms.variance) == close(pooled)
    assert float(terms.loss) == close(float(terms.bias + terms.variance))


def test_error_bars_of_the_grouped_jackknife_leave_out_each_group():
    def call(outputs, groups):
        return bvd.poisson(outputs, TARGETS["poisson"], unbiased=True, groups=groups)

    groups = [0, 1, 2, 3] * 3
    terms = call(OUTPUTS, groups)
    expected = standard_error(*two_way(pseudo_values(call, OUTPUTS, groups))) ** 2 + pool_part(terms, groups)
    assert values(terms.stderr) == close(expected**0.5, 1e-9)


def test_error_bars_of_the_jackknife_are_near_those_of_a_second_jackknife():
    def call(outputs, groups=None):
        return bvd.cross_entropy(outputs, TARGETS["cross_entropy"], unbiased=True)

    members = two_way(pseudo_values(call, OUTPUTS))[0] ** 0.5
    assert values(call(OUTPUTS).standard_errors(over="members")) == pytest.approx(members, rel=0.05)


def test_with_one_variance_the_gaussian_is_half_of_squared_loss_under_every_plan():
    """A is then quadratic, so the jackknife must be exact."""
    means = OUTPUTS[..., :2]
    outputs = torch.cat([means, torch.zeros_like(means)], -1)
    y = TARGETS["gaussian_nll"]
    by_sample = (torch.rand(4, 1, 7) < 0.7).expand(4, 3, 7).reshape(12, 7)
    for groups, mask in product([None, [0, 1, 2] * 4, Crossing((4, 3, 1))], [None, by_sample]):
        ours = bvd.gaussian_nll(outputs, y, unbiased=True, groups=groups, mask=mask)
        theirs = bvd.squared(means, y, groups=groups, mask=mask)
        assert 2 * float(ours.variance) == close(float(theirs.variance))
        if not isinstance(groups, Crossing):
            assert 2 * float(ours.stderr.variance) == close(float(theirs.stderr.variance))
    ours = bvd.gaussian_nll(outputs, y, unbiased=True, groups=Crossing((2, 3, 2)))
    assert 2 * float(ours.variance) == close(float(bvd.squared(means, y, groups=Crossing((2, 3, 2))).variance))


def test_the_jackknife_removes_most_of_the_error_of_five_members():
    center = torch.randn(100, 10)
    exact = bvd.variance(center + 1.5 * torch.randn(500, 100, 10), "cross_entropy")
    few = center.repeat(40, 1) + 1.5 * torch.randn(5, 4000, 10)
    assert bvd.variance(few, "cross_entropy", unbiased=False) / exact == close(0.78, 0.02)
    assert bvd.variance(few, "cross_entropy") / exact == close(1, 0.02)


def test_one_logit_is_two_classes_and_probabilities_reveal_the_noise():
    z = OUTPUTS[..., 0]
    f = torch.linspace(0, 1, 7, dtype=torch.float64)
    terms = bvd.binary_cross_entropy(z, f)
    assert values(terms) == close(values(bvd.cross_entropy(torch.stack([0 * z, z], -1), torch.stack([1 - f, f], -1))))
    assert float(terms.loss) == close(float(F.binary_cross_entropy_with_logits(z, f.expand_as(z))))
    assert terms.noise_known
    assert not bvd.binary_cross_entropy(z, f.round()).noise_known


def unchecked(name, unbiased, outputs):
    found = getattr(bvd, name)(outputs, TARGETS[name][:2].to(outputs.device), unbiased=unbiased, validate=False)
    return found.loss, found.bias, found.variance


@pytest.mark.slow
@each_loss
def test_unchecked_calls_compile_whole_and_read_no_value(name):
    small = OUTPUTS[:3, :2].clone().requires_grad_()
    for unbiased in (False, True):
        assert unchecked(name, unbiased, small.to("meta"))[0].is_meta
    terms = partial(unchecked, name, True)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(terms, fullgraph=True, backend="eager")(small), terms(small))


@each_loss
@pytest.mark.parametrize("unbiased", [False, True])
def test_gradients_and_streaming(name, unbiased):
    y = TARGETS[name]
    expected = getattr(bvd, name)(OUTPUTS, y, unbiased=unbiased)
    small = OUTPUTS[:3, :2].clone().requires_grad_()
    assert torch.autograd.gradcheck(partial(unchecked, name, unbiased), small, fast_mode=True)

    points = bvd.PointAccumulator(name, unbiased=unbiased)
    for batch in torch.arange(7).split(4):
        points.update(OUTPUTS[:, batch], y[batch])
    first, members = (bvd.MemberAccumulator(name, y, unbiased=unbiased) for _ in range(2))
    for number, member in enumerate(OUTPUTS):
        (first if number < 5 else members).update(member)
    assert values(points.compute().stderr) == close(values(expected.stderr))
    assert values(points.compute()) == close(values(expected))
    assert values(members.merge(through_a_file(first)).compute()) == close(values(expected))


@pytest.mark.parametrize(
    ("name", "outputs", "target"),
    [
        ("binary_cross_entropy", 20 + OUTPUTS, torch.ones(7, 4)),
        ("poisson", 14 + 1e-3 * OUTPUTS, torch.full((7, 4), 1.2e6)),
        ("gaussian_nll", OUTPUTS + torch.tensor([1e5, 1e5, 0, 0]), torch.full((7, 2), 1e5 + 1e3)),
    ],
)
def test_float32_keeps_the_digits_of_a_small_variance(name, outputs, target):
    terms = getattr(bvd, name)(outputs.float(), target)
    exact = getattr(bvd, name)(outputs.float().double(), target)
    assert terms.variance.dtype == torch.float32
    assert values(terms) == pytest.approx(values(exact), rel=1e-4, abs=0)


def test_a_class_that_every_member_rules_out_changes_nothing():
    padded = F.pad(OUTPUTS, (0, 1), value=-torch.inf)
    for groups in (None, [0, 1, 2] * 4):
        ours, theirs = (
            bvd.cross_entropy(z, TARGETS["cross_entropy"], unbiased=True, groups=groups) for z in (padded, OUTPUTS)
        )
        assert values(ours) + values(ours.stderr) == close(values(theirs) + values(theirs.stderr))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bvd.binary_cross_entropy(OUTPUTS[..., 0], [-1] * 7), "0, 1 or a probability, but holds -1"),
        (lambda: bvd.binary_cross_entropy(OUTPUTS, [1] * 7), "one output for each of the 1 target.*have 4"),
        (lambda: bvd.poisson(OUTPUTS[..., 0], [1] * 6 + [-2]), "counts must not be negative.*-2 at point 6"),
        (lambda: bvd.poisson(OUTPUTS[..., 0] / 0, [1] * 7), "must be finite"),
        (lambda: bvd.gaussian_nll(OUTPUTS[..., 0], [1.0] * 7), "a mean and a log variance"),
        (lambda: bvd.gaussian_nll(OUTPUTS[..., :2], [torch.nan] * 7), "target must be finite"),
        (lambda: bvd.cross_entropy(torch.cat([OUTPUTS, OUTPUTS[:1].softmax(-1)]), [0] * 7), "member 12 are probab"),
        (lambda: bvd.cross_entropy(OUTPUTS, [0] * 7, from_logits=False), "must be probabilities"),
        (lambda: bvd.binary_cross_entropy([[0.5], [1.0]], [0], from_logits=False), "strictly between.*member 1"),
        (lambda: bvd.poisson([[0.5], [0.0]], [0], log_input=False), "positive, but member 1"),
        (lambda: bvd.cross_entropy(OUTPUTS, TARGETS["poisson"]), "counts annotators' votes"),
        (lambda: bvd.zero_one(OUTPUTS, TARGETS["poisson"]), "counts annotators' votes"),
        (lambda: bvd.squared(OUTPUTS.softmax(-1), TARGETS["poisson"]), "counts annotators' votes"),
        (lambda: bvd.squared(OUTPUTS, TARGETS["poisson"].float(), from_logits=True), "counts annotators' votes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
