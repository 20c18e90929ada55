"""Batches of points, and members one at a time, against one call on the whole."""

import importlib.util
import io

import pytest
import torch

import bvd_torch as bvd
from tests.decompose.support import (
    CALLS,
    GROUPS,
    LABELS,
    PAIRED,
    REPEATS,
    SCORES,
    TRUTH,
    WEIGHTS,
    split,
    through_a_file,
)
from tests.support import close, needs_proc, values


def test_a_state_does_not_grow_with_the_number_of_batches():
    def saved_bytes(batch_size):
        accumulator, file = bvd.PointAccumulator("zero_one"), io.BytesIO()
        for votes in torch.randint(3, (6, 600), generator=torch.Generator().manual_seed(0)).split(batch_size, 1):
            accumulator.update(votes[1:], votes[0])
        torch.save(accumulator.state_dict(), file)
        return file.tell()

    assert saved_bytes(10) < 1.1 * saved_bytes(600)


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
    assert found.as_dict() == close(expected.as_dict())
    assert str(found) == str(expected)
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
    assert found.as_dict() == close(expected.as_dict())
    assert found.noise_known == expected.noise_known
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
    with pytest.raises(ValueError, match="all text or all numbers"):
        accumulator.update([1])
    assert values(accumulator.compute()) == close([2 / 3, 1 / 3, 1 / 3, 0])


def test_text_labels_do_not_let_weights_be_text():
    with pytest.raises(ValueError, match="weights must hold numbers"):
        bvd.MemberAccumulator("zero_one", ["cat", "dog"], weights=["1", "2"])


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
        (lambda: points.update(SCORES, LABELS, noise=0.5), "takes no argument 'noise'"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert values(members.compute()) == close(values(bvd.squared(SCORES, TRUTH)))
    assert values(points.compute()) == close(values(bvd.zero_one(SCORES, LABELS)))
    for accumulator in (members, points):
        accumulator.reset()
        with pytest.raises(ValueError, match="call update first"):
            accumulator.merge(accumulator.state_dict()).compute()


def test_overflow_of_a_running_mean_is_named():
    members = bvd.MemberAccumulator("poisson", [0], unbiased=False)
    for log_rate in (1.0, 1000.0):
        members.update([log_rate])
    with pytest.raises(ValueError, match="overflow float64"):
        members.compute()


def test_a_later_member_of_probabilities_is_refused_with_the_rest():
    members = bvd.MemberAccumulator("cross_entropy", LABELS)
    for member in (SCORES[0].log(), SCORES[1]):
        members.update(member)
    with pytest.raises(ValueError, match="member 1 are probabilities"):
        members.compute()


# The ranks are forked, so that torch and torchmetrics are imported once.
RANKS = """
import torch, torch.distributed as dist, bvd_torch as bvd
from bvd_torch.metrics import BiasVariance

def work(rank):
    dist.init_process_group("gloo", init_method="file://" + MEETING, rank=rank, world_size=2)
    torch.manual_seed(0)
    logits, labels = torch.randn(6, 20, 3, dtype=torch.float64), torch.randint(3, (20,))
    points, members = bvd.PointAccumulator(bvd.cross_entropy), bvd.MemberAccumulator(bvd.cross_entropy, labels)
    points.update(logits[:, rank::2], labels[rank::2])
    for member in logits[rank::2]:
        members.update(member)
    found = []
    for accumulator in (points, members):
        states = [None, None]
        dist.all_gather_object(states, accumulator.state_dict())
        found.append(accumulator.merge(states[1 - rank]).compute().bias)
    metric = BiasVariance("cross_entropy").set_dtype(torch.float64)
    mine = slice(0, 7) if rank else slice(7, 20)
    metric.update(logits[:, mine], labels[mine])
    found.append(metric.compute()["bias"])
    torch.save(torch.stack(found) - bvd.cross_entropy(logits, labels).bias, MEETING + str(rank))
    dist.destroy_process_group()

torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


@pytest.mark.slow
@needs_proc
def test_two_ranks_combine_by_merge_and_as_a_metric(tmp_path, python, monkeypatch):
    if importlib.util.find_spec("torchmetrics") is None:
        pytest.skip("needs torchmetrics")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    python(f"MEETING = {str(tmp_path / 'meeting')!r}" + RANKS)
    for rank in range(2):
        assert torch.load(tmp_path / f"meeting{rank}").tolist() == close([0] * 3)
