"""Gradients, compilation, memory and accumulators."""

import io
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import bvd_torch as bvd
from bvd_torch.training.engines.cuda_graphs import sync_debug_mode
from tests.decompose.test_error_bars import CALLS, LABELS, PAIRED, REPEATS, SCORES, TRUTH
from tests.support import PEAK, close, needs_proc, values

SMOOTH = {
    "squared": lambda z, y, **options: bvd.squared(z, y, from_logits=True, **options),
    "cross_entropy": bvd.cross_entropy,
    "soft": lambda z, y, **options: bvd.zero_one(z.softmax(-1), y, soft=True, **options),
}
WEIGHTS, GROUPS = np.r_[np.zeros(3), np.linspace(1, 2, 9)], [0, 1, 2, 0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.parametrize("groups", [None, [0, 1, 0, 1]])
def test_gradients(name, groups):
    def terms(logits):
        found = SMOOTH[name](logits, torch.tensor([0, 2]), weights=[1.0, 3.0], groups=groups)
        return found.loss, found.bias, found.variance

    logits = torch.randn(4, 2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(terms, logits) and torch.autograd.gradgradcheck(terms, logits)


@pytest.mark.parametrize("function", [*SMOOTH.values(), bvd.zero_one])
def test_unchecked_calls_compile_whole_and_read_no_value(function):
    torch.compiler.reset()
    call = partial(function, groups=GROUPS, validate=False)
    logits, labels, weights = SCORES.log().requires_grad_(), torch.tensor(LABELS), torch.tensor(WEIGHTS)
    compiled = torch.compile(lambda z, y, w: call(z, y, weights=w), fullgraph=True, backend="aot_eager")
    ours, theirs = compiled(logits, labels, weights), call(logits, labels, weights=weights)
    assert ours.as_dict() == close(theirs.as_dict())
    if theirs.variance.requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(terms.variance, logits) for terms in (ours, theirs)))
    # A meta tensor has no values, so anything that would wait for one raises.
    assert call(logits.to("meta"), labels.to("meta"), weights=weights.to("meta")).bias.is_meta


@pytest.mark.cuda
@pytest.mark.parametrize("function", [*SMOOTH.values(), bvd.zero_one])
def test_unchecked_calls_never_wait_for_a_gpu(function):
    logits, labels = SCORES.log().cuda(), torch.tensor(LABELS).cuda()
    with sync_debug_mode("error"):
        terms = function(logits, labels, validate=False)
    expected = function(logits.cpu(), LABELS)
    assert terms.bias.is_cuda and values(terms) + values(terms.stderr) == close(
        values(expected) + values(expected.stderr)
    )


@needs_proc
@pytest.mark.parametrize("classes", [10, 1000])
def test_scores_need_less_than_half_their_size_again(classes, python):
    code = f"""
import torch, bvd_torch as bvd
scores = torch.full((50, 2_000_000 // {classes}, {classes}), 1 / {classes})
labels, before = torch.zeros(scores.shape[1], dtype=torch.long), peak()
bvd.zero_one(scores, labels), bvd.zero_one(scores, labels, soft=True)
bvd.cross_entropy(scores, labels, from_logits=True)
bvd.squared(scores, labels), bvd.squared(scores, labels, from_logits=True)
print((peak() - before) / scores.nbytes)
"""
    assert float(python(PEAK + code)) < 0.5


def through_a_file(accumulator):
    file = io.BytesIO()
    torch.save(accumulator.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def split(call):
    truth = {key: value for key, value in call.keywords.items() if isinstance(value, np.ndarray)}
    return truth, {key: value for key, value in call.keywords.items() if key not in truth}


@pytest.mark.parametrize("groups", [None, GROUPS])
@pytest.mark.parametrize("name", CALLS)
def test_batches_of_points_give_the_functions_terms_and_error_bars(name, groups):
    (truth, options), expected = split(CALLS[name]), CALLS[name](SCORES, weights=WEIGHTS, groups=groups)
    first, second, restored = (bvd.PointAccumulator(CALLS[name].func, groups=groups, **options) for _ in range(3))
    for accumulator, at in ((first, slice(0, 2)), (first, slice(2, 7)), (second, slice(7, 12))):
        own = {key: value[:, at] if value is PAIRED else value[at] for key, value in truth.items()}
        accumulator.update(SCORES[:, at], weights=WEIGHTS[at], **own)
    restored.load_state_dict(through_a_file(first))
    found = restored.merge(second).compute()
    assert found.as_dict() == close(expected.as_dict()) and str(found) == str(expected)
    assert values(found.stderr) == close(values(expected.stderr), 1e-9)
    torch.testing.assert_close(found.per_point.bias, expected.per_point.bias)


@pytest.mark.parametrize("groups", [None, GROUPS])
@pytest.mark.parametrize("name", [name for name in CALLS if "paired" not in name])
def test_members_one_at_a_time_give_the_functions_terms(name, groups):
    call = CALLS[name]
    expected, buffer = call(SCORES, weights=WEIGHTS, groups=groups), torch.empty_like(SCORES[0])
    first, second, restored = (bvd.MemberAccumulator(call.func, weights=WEIGHTS, **call.keywords) for _ in range(3))
    for member, scores in enumerate(SCORES):
        (first if member < 4 else second).update(buffer.copy_(scores), group=groups and groups[member])
    restored.load_state_dict(through_a_file(first))
    found = restored.merge(second).compute()
    assert found.as_dict() == close(expected.as_dict()) and found.noise_known == expected.noise_known
    assert values(found.standard_errors(over="points")) == close(values(expected.standard_errors(over="points")))
    if call.func is bvd.zero_one and "soft" not in name:
        assert values(found.stderr) == close(values(expected.stderr))
    else:
        with pytest.raises(ValueError, match="only over='points'"):
            found.interval()


def test_text_votes_accumulate():
    accumulator = bvd.MemberAccumulator("zero_one", ["dog"])
    for vote in ("cat", "cat", "dog"):
        accumulator.update([vote])
    assert values(accumulator.compute()) == close([2 / 3, 1 / 3, 1 / 3, 0])


def test_a_large_offset_costs_float32_no_digits_when_streamed():
    h, target = (1e6 + torch.randn(20, 200, dtype=torch.float64)).float(), torch.full((200,), 1e6)
    members, points = bvd.MemberAccumulator("squared", target), bvd.PointAccumulator("squared")
    for member in h:
        members.update(member)
    for batch in h.split(64, 1):
        points.update(batch, target[: batch.shape[1]])
    for accumulator in (members, points):
        assert values(accumulator.compute()) == close(values(bvd.squared(h.double(), target)), 1e-5)


def test_a_refused_update_loses_nothing_and_reset_forgets():
    members, points = bvd.MemberAccumulator("squared", TRUTH), bvd.PointAccumulator("zero_one")
    for scores in SCORES:
        members.update(scores)
    points.update(SCORES, LABELS)
    for call, message in (
        (lambda: members.update(SCORES[0] * torch.nan), "member 9 hold NaN"),
        (lambda: members.update(SCORES[0, :5]), r"shape \(12, 3\), not \(5, 3\)"),
        (lambda: members.merge(bvd.MemberAccumulator("squared", TRUTH + 1)), "target differs"),
        (lambda: members.load_state_dict(points.state_dict()), "same settings"),
        (lambda: points.update(SCORES[:4], LABELS), "same members, but one has 4 after 9"),
        (lambda: points.update(SCORES, repeats=REPEATS), "same kind of target"),
        (lambda: points.merge(bvd.PointAccumulator("zero_one", soft=True)), "soft is False here and True there"),
        (lambda: bvd.PointAccumulator("squared", soft=True), "not 'soft'"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert values(members.compute()) == close(values(bvd.squared(SCORES, TRUTH)))
    assert values(points.compute()) == close(values(bvd.zero_one(SCORES, LABELS)))
    for accumulator in (members, points):
        accumulator.reset()
        with pytest.raises(ValueError, match="call update first"):
            accumulator.merge(accumulator.state_dict()).compute()


RANK = """
import sys, torch, torch.distributed as dist, bvd_torch as bvd
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
torch.manual_seed(0)
logits, labels = torch.randn(6, 20, 3, dtype=torch.float64), torch.randint(3, (20,))
points, members = bvd.PointAccumulator(bvd.cross_entropy), bvd.MemberAccumulator(bvd.cross_entropy, labels)
points.update(logits[:, rank::2], labels[rank::2])
for member in logits[rank::2]:
    members.update(member)
for accumulator in (points, members):
    states = [None, None]
    dist.all_gather_object(states, accumulator.state_dict())
    print(float(accumulator.merge(states[1 - rank]).compute().bias - bvd.cross_entropy(logits, labels).bias))
metric = bvd.metrics.BiasVariance("cross_entropy").set_dtype(torch.float64)
mine = slice(0, 7) if rank else slice(7, 20)
metric.update(logits[:, mine], labels[mine])
print(float(metric.compute()["bias"] - bvd.cross_entropy(logits, labels).bias))
dist.destroy_process_group()
"""


@needs_proc
def test_two_ranks_combine_by_merge_and_as_a_metric(tmp_path):
    pytest.importorskip("torchmetrics")
    command, environment = [sys.executable, "-c", RANK], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    options = {"env": environment, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    ranks = [subprocess.Popen([*command, str(rank), tmp_path / "meeting"], **options) for rank in range(2)]
    try:
        printed = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [float(line) for text in printed for line in text.splitlines()[-3:]] == close([0] * 6)
