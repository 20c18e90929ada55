"""Dense outputs, clusters, ignored points and masks, against flattening and selecting by hand."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import functional as F

import bvd_torch as bvd
from bvd_torch.decompose.stats.groups import Crossing
from tests.decompose.support import (
    CALLS,
    LABELS,
    OTHER,
    PAIRED,
    SCORES,
    TRUTH,
    everything,
    pseudo_values,
    split,
    standard_error,
    through_a_file,
    two_way,
)
from tests.support import close, values

DRAWS = torch.Generator().manual_seed(0)
LOGITS = torch.randn(5, 6, 3, 2, 4, dtype=torch.float64, generator=DRAWS)  # members, items, classes, height, width
PIXELS = torch.randint(3, (6, 2, 4), generator=DRAWS)
PIXELS[torch.rand(6, 2, 4, generator=DRAWS) < 0.3] = -100
PIXELS[:2] = -100  # a whole batch, below
ITEMS = torch.arange(6).view(6, 1, 1).expand(6, 2, 4)
MASK = torch.rand(9, 12, generator=DRAWS).argsort(0) < 4 + torch.arange(12) % 6  # 4 to 9 members at a point
LOSSES = {
    "zero_one": {},
    "squared": {"from_logits": True},
    "cross_entropy": {"unbiased": True},
}


def selected(name, clusters=ITEMS):
    kept = PIXELS >= 0
    return getattr(bvd, name)(LOGITS.movedim(2, -1)[:, kept], PIXELS[kept], clusters=clusters[kept], **LOSSES[name])


@pytest.mark.parametrize("name", LOSSES)
def test_dense_outputs_are_their_labelled_pixels_clustered_by_item(name):
    call = partial(getattr(bvd, name), ignore_index=-100, **LOSSES[name])
    terms = call(LOGITS, PIXELS, class_dim=2)
    assert everything(terms) == close(everything(selected(name)))
    assert everything(call(LOGITS.movedim(2, -1), PIXELS)) == close(everything(terms))
    assert torch.equal(terms.per_point.bias.isnan(), PIXELS < 0)
    patients = call(LOGITS, PIXELS, class_dim=-3, clusters=list("abcdcb"))
    assert everything(patients) == close(everything(selected(name, torch.tensor([0, 1, 2, 3, 2, 1])[ITEMS])))


@pytest.mark.parametrize("name", LOSSES)
def test_accumulators_take_dense_outputs(name):
    options = {"class_dim": 2, "ignore_index": -100, **LOSSES[name]}
    first, points = (bvd.PointAccumulator(name, **options) for _ in range(2))
    first.update(LOGITS[:, :2], PIXELS[:2])
    first.update(LOGITS[:, 2:3], PIXELS[2:3])
    points.load_state_dict(through_a_file(first))
    points.update(LOGITS[:, 3:], PIXELS[3:])
    assert everything(points.compute()) == close(everything(selected(name)))
    members = bvd.MemberAccumulator(name, PIXELS, **options)
    for member in LOGITS:
        members.update(member)
    found = members.compute()
    assert values(found) == close(values(selected(name)))
    assert found.per_point.bias.shape == PIXELS.shape
    assert values(found.standard_errors(over="points")) == close(values(selected(name).standard_errors(over="points")))


@pytest.mark.slow
def test_dense_cross_entropy_has_torchs_loss_and_gradient_and_reads_no_value():
    logits = LOGITS.clone().requires_grad_()
    call = partial(bvd.cross_entropy, class_dim=2, ignore_index=-100, validate=False)
    ours = call(logits.where(PIXELS[:, None] >= 0, torch.nan), PIXELS).loss
    theirs = F.cross_entropy(logits.flatten(0, 1), PIXELS.repeat(5, 1, 1))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, logits), torch.autograd.grad(theirs, logits))
    mask = torch.rand(5, 6) < 0.8
    assert call(LOGITS.to("meta"), PIXELS.to("meta"), mask=mask.to("meta"), clusters=ITEMS.to("meta")).bias.is_meta
    torch.compiler.reset()
    compiled = torch.compile(partial(call, mask=mask), fullgraph=True, backend="eager")
    assert values(compiled(LOGITS, PIXELS)) == close(values(call(LOGITS, PIXELS, mask=mask)))


@pytest.mark.parametrize("name", ["squared", "binary_cross_entropy", "poisson", "gaussian_nll"])
def test_an_ignored_target_adds_nothing_to_its_points_sum(name):
    function = partial(getattr(bvd, name), unbiased=True)
    target = torch.tensor(TRUTH).where(MASK[:3].T, -100)
    outputs = torch.stack([SCORES.log(), OTHER][: 1 + (name == "gaussian_nll")], 2).where(
        target[:, None] >= 0, torch.nan
    )
    one_by_one = function(outputs.movedim(2, -1)[:, target >= 0], target[target >= 0])
    expected = close(np.array(values(one_by_one)) * int((target >= 0).sum()) / int((target >= 0).any(1).sum()))
    assert values(function(outputs.flatten(2), target, ignore_index=-100)) == expected
    members = bvd.MemberAccumulator(name, target, ignore_index=-100, unbiased=True)
    for member in outputs:
        members.update(member.flatten(1))
    assert values(members.compute()) == expected


def test_every_kind_of_target_can_be_dense():
    votes = LOGITS.argmax(2)
    labels = PIXELS.clamp(min=0)
    flat = partial(bvd.zero_one, votes.flatten(1), clusters=ITEMS.flatten())
    dense = partial(bvd.zero_one, votes, class_dim=None)
    assert everything(dense(labels)) == close(everything(flat(labels.flatten())))
    assert everything(dense(member_targets=votes.flip(0))) == close(
        everything(flat(member_targets=votes.flip(0).flatten(1)))
    )
    assert everything(dense(repeats=votes.transpose(0, 1))) == close(everything(flat(repeats=votes.flatten(1).T)))
    weights = torch.arange(6.0)
    means = bvd.squared(LOGITS, LOGITS[0] * 0, class_dim=2, weights=weights, noise=weights)
    assert float(means.loss) == close(np.average(LOGITS.square().sum(2).mean((0, 2, 3)) + weights, weights=weights))
    for name in ("squared", "cross_entropy", "poisson"):
        expected = bvd.variance(LOGITS.movedim(2, -1).flatten(1, 3), name)
        torch.testing.assert_close(bvd.variance(LOGITS, name, class_dim=2), expected)


@pytest.mark.parametrize("name", ["votes", "squared", "cross-entropy"])
def test_clusters_take_the_place_of_points_in_the_recipe(name):
    clusters = np.arange(12) % 4
    call = partial(CALLS[name], clusters=clusters)
    table = pseudo_values(call, SCORES).reshape(9, 4, 3, 4).mean(2)
    assert values(call(SCORES).stderr) == close(standard_error(*two_way(table)), 1e-9)
    other = pseudo_values(call, OTHER).reshape(9, 4, 3, 4).mean(2)
    assert values(bvd.compare(call(SCORES), call(OTHER)).stderr) == close(standard_error(*two_way(other - table)), 1e-9)

    truth, options = split(CALLS[name])
    first, second = (bvd.PointAccumulator(CALLS[name].func, **options) for _ in range(2))
    for accumulator, at in ((first, slice(0, 3)), (second, slice(3, 12))):
        accumulator.update(SCORES[:, at], clusters=clusters[at], **{key: value[at] for key, value in truth.items()})
    assert everything(first.merge(through_a_file(second)).compute()) == close(everything(call(SCORES)), 1e-9)


def test_copies_of_a_point_in_its_cluster_add_no_evidence():
    index = np.repeat(np.arange(12), np.arange(1, 13))
    copies = bvd.squared(SCORES[:, index], TRUTH[index], clusters=index)
    assert everything(copies) == close(everything(bvd.squared(SCORES, TRUTH, weights=np.arange(1, 13))))


def test_the_bias_interval_of_clusters_leans_towards_the_long_tail():
    """An Edgeworth expansion shifts Student's interval by γ (2t² + 1) / (6 √n) standard errors; this is the t² part."""
    errors = torch.empty(400, 1, dtype=torch.float64).exponential_(generator=torch.Generator().manual_seed(0))
    terms = bvd.squared(errors.sqrt().expand(3, 400, 2), torch.zeros(400, 2), class_dim=None)
    shift = (np.mean(terms.interval().bias) - float(terms.bias)) / float(terms.stderr.bias)
    assert shift == pytest.approx(stats.skew(errors[:, 0].numpy()) * 2 * stats.t.ppf(0.975, 399) ** 2 / 120, rel=0.02)


def point_by_point(call, mask, groups=None):
    """The mean over points of the function's terms for the members that count there."""
    truth, options = split(call)
    found = []
    for point, visible in enumerate(mask.T.numpy()):
        own = {key: value[visible][:, [point]] if value is PAIRED else value[[point]] for key, value in truth.items()}
        own["groups"] = None if groups is None else np.array(groups)[visible]
        found.append(values(call.func(SCORES[visible][:, [point]], **own, **options)))
    return np.mean(found, 0)


@pytest.mark.parametrize("groups", [None, [0, 0, 0, 1, 1, 1, 2, 2, 2]])
@pytest.mark.parametrize("name", [*CALLS, "jackknife"])
def test_a_mask_gives_each_point_its_own_members(name, groups):
    call = CALLS.get(name) or partial(bvd.cross_entropy, target=LABELS, from_logits=False)
    hidden = SCORES.where(MASK[..., None], torch.nan)
    terms = call(hidden, mask=MASK, groups=groups)
    assert values(terms) == close(point_by_point(call, MASK, groups))
    assert terms.left_out == 0
    if "paired" not in name:
        members = bvd.MemberAccumulator(call.func, **call.keywords)
        for number, (member, visible) in enumerate(zip(hidden, MASK, strict=True)):
            members.update(member, mask=visible, group=groups and groups[number])
        assert values(members.compute()) == close(values(terms))


@pytest.mark.parametrize("name", ["votes", "soft", "squared", "cross-entropy", "webb"])
def test_error_bars_under_a_mask_leave_out_each_member(name):
    without = np.array([values(CALLS[name](SCORES[kept], mask=MASK[kept])) for kept in ~np.eye(9, dtype=bool)])
    found = CALLS[name](SCORES, mask=MASK).standard_errors(over="members")
    assert values(found) == close((8 * without.var(0)) ** 0.5, 1e-9)


def test_points_with_fewer_than_two_members_are_left_out_and_counted():
    mask = MASK.clone()
    mask[:, 0] = False
    mask[:, 1] = torch.arange(9) < 1
    mask[:, 2] = torch.arange(9) < 2
    terms = bvd.zero_one(SCORES, LABELS, mask=mask)
    assert everything(terms) == close(everything(bvd.zero_one(SCORES[:, 2:], LABELS[2:], mask=mask[:, 2:])))
    assert terms.left_out == 2
    assert "2 points with too few members left out" in str(terms)
    other = bvd.zero_one(OTHER, LABELS, mask=MASK)
    assert values(bvd.compare(terms, other)) == close(np.subtract(values(other), values(terms)))


@pytest.mark.parametrize("name", ["votes", "plug-in votes", "squared", "james"])
def test_a_crossing_leaves_out_each_level_of_each_factor(name):
    grid = torch.arange(9).view(3, 3, 1)
    variance = 0
    for factor, fewer in ((0, (2, 3, 1)), (1, (3, 2, 1))):
        rests = [grid.index_select(factor, torch.tensor(kept)).flatten() for kept in ([0, 1], [0, 2], [1, 2])]
        variance += 2 * np.var([values(CALLS[name](SCORES[rest], groups=Crossing(fewer))) for rest in rests], 0)
    found = CALLS[name](SCORES, groups=Crossing((3, 3, 1))).standard_errors(over="members")
    assert values(found) == close(variance**0.5, 1e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bvd.zero_one(LOGITS, PIXELS), r"have points \(6, 3, 2\), but target has shape \(6, 2, 4\); class_dim"),
        (lambda: bvd.zero_one(LOGITS, PIXELS, class_dim=1), "after the members.*not 1"),
        (lambda: bvd.zero_one(LOGITS, PIXELS, class_dim=2), "holds -100"),
        (lambda: bvd.zero_one(LOGITS.argmax(2), PIXELS), "class_dim=None"),
        (lambda: bvd.zero_one(LOGITS[:, :2], PIXELS[:2], class_dim=2, ignore_index=-100), "neither ignored"),
        (lambda: bvd.zero_one(SCORES, LABELS, mask=MASK.T), r"mask must have shape \(9, 12\), not \(12, 9\)"),
        (lambda: bvd.zero_one(SCORES, LABELS, mask=MASK.float()), "must be boolean"),
        (lambda: bvd.zero_one(SCORES, LABELS, clusters=[0, 1]), "clusters must have one value for each of 12"),
        (lambda: bvd.zero_one(SCORES, LABELS, clusters=[np.nan] * 12), "clusters must be finite"),
        (lambda: bvd.zero_one(SCORES, LABELS, clusters=[7] * 12).stderr, "at least 2 points or clusters"),
        (lambda: bvd.cross_entropy(SCORES, [[0, 1, -1]] * 12, ignore_index=-1), "only some of the 3 targets"),
        (lambda: bvd.squared(SCORES, [[0, 1, -1]] * 12, ignore_index=-1, from_logits=np.True_), "only some of the 3"),
        (lambda: bvd.squared(SCORES, LABELS, ignore_index=0.5), "whole number"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
