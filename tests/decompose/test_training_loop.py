"""Gradients, compilation and memory."""

from functools import partial

import pytest
import torch

import bvd_torch as bvd
from bvd_torch.training.engines.cuda_graphs import sync_debug_mode
from tests.decompose.support import GROUPS, LABELS, SCORES, WEIGHTS
from tests.support import PEAK, close, needs_proc, values

SMOOTH = {
    "squared": lambda z, y, **options: bvd.squared(z, y, from_logits=True, **options),
    "cross_entropy": bvd.cross_entropy,
    "soft": lambda z, y, **options: bvd.zero_one(z.softmax(-1), y, soft=True, **options),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.parametrize("groups", [None, [0, 1, 0, 1]])
def test_gradients(name, groups):
    def terms(logits):
        found = SMOOTH[name](logits, torch.tensor([0, 2]), weights=[1.0, 3.0], groups=groups)
        return found.loss, found.bias, found.variance

    logits = torch.randn(4, 2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(terms, logits)
    assert torch.autograd.gradgradcheck(terms, logits)


@pytest.mark.slow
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
    assert terms.bias.is_cuda
    assert values(terms) + values(terms.stderr) == close(values(expected) + values(expected.stderr))


# Each case runs in a fork, which starts a new peak and need not import torch again.
MEMORY = """
import multiprocessing, torch, bvd_torch as bvd
bvd.zero_one

def of_scores(classes):
    scores = torch.full((50, 2_000_000 // classes, classes), 1 / classes)
    labels, before = torch.zeros(scores.shape[1], dtype=torch.long), peak()
    bvd.zero_one(scores, labels), bvd.zero_one(scores, labels, soft=True)
    bvd.cross_entropy(scores, labels, from_logits=True)
    bvd.squared(scores, labels), bvd.squared(scores, labels, from_logits=True)
    return (peak() - before) / scores.nbytes

def of_votes(classes):
    votes, labels = torch.randint(classes, (50, 200_000)), torch.randint(classes, (200_000,))
    before = peak()
    assert abs(bvd.zero_one(votes, labels).variance - (1 - 1 / classes) / 2) < 1e-4
    return (peak() - before) / votes.nbytes

with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    print(max(pool.map(of_scores, [10, 1000], 1)), max(pool.map(of_votes, [1000, 50_000], 1)))
"""


@pytest.mark.slow
@needs_proc
def test_scores_and_votes_for_many_classes_need_little_more_memory(python):
    of_scores, of_votes = map(float, python(PEAK + MEMORY).split())
    assert of_scores < 0.5
    assert of_votes < 1
