"""What the tensor functions accept, and how they refuse the rest."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch

import bvd_torch as bvd
from tests.support import close, values

SCORES, LABELS = torch.linspace(0, 1, 24).view(3, 4, 2), torch.tensor([0, 1, 1, 0])


def spoilt(value):
    scores = SCORES.clone()
    scores[2, 1, 0] = value
    return scores


@pytest.mark.parametrize("function", [bvd.zero_one, bvd.squared])
@pytest.mark.parametrize(
    ("predictions", "target", "options", "message"),
    [
        (SCORES[:1], LABELS, {}, "at least 2 members, but there is 1"),
        (SCORES[:, :0], LABELS[:0], {}, "no points"),
        (SCORES[:0], LABELS, {}, "no members"),
        (SCORES[0, 0], LABELS, {}, r"\(members, points\).*shape \(2,\)"),
        (SCORES, LABELS[:3], {}, r"target has 3 points but predictions have 4 \(shape \(3, 4, 2\)\)"),
        (SCORES, [0, 1, 2, 0], {}, "from 0 to 1.*holds 2 at point 2"),
        (SCORES, [0, -1, 1, 0], {}, "holds -1 at point 1"),
        (SCORES, ["a", "b", "a", "b"], {}, "target must hold numbers.*'a'"),
        (spoilt(torch.nan), LABELS, {}, "member 2 hold NaN"),
        (spoilt(torch.inf), LABELS, {}, "member 2 hold NaN or infinity"),
        (SCORES, [[0.5, torch.nan]] * 4, {}, "target must be finite.*nan at point 0"),
        (SCORES, torch.ones(4, 3) / 3, {}, "has 3"),
        ([[0, 1], [0]], [0, 1], {}, "one shape"),
        (SCORES.softmax(-1), LABELS, {"weights": [1, 1]}, "each of 4 points"),
        (SCORES.softmax(-1), LABELS, {"weights": [1, -1, 1, 1]}, "not be negative.*-1 at point 1"),
        (SCORES.softmax(-1), LABELS, {"weights": [0] * 4}, "all be 0"),
        (SCORES, LABELS, {"groups": [0, 0]}, "each of 3 members"),
        (SCORES, LABELS, {"groups": [0, 1, 2]}, "a group of at least 2"),
    ],
)
def test_bad_input_names_the_rule_and_the_value(function, predictions, target, options, message):
    with pytest.raises(ValueError, match=message):
        function(predictions, target, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bvd.zero_one(SCORES, LABELS, soft=True), "must be probabilities.*member 0 at point 0"),
        (lambda: bvd.zero_one(SCORES[..., 0], LABELS), "whole-number votes"),
        (lambda: bvd.zero_one(SCORES[..., :1], LABELS), "at least 2 classes"),
        (lambda: bvd.zero_one(SCORES, [0, 0.5, 1, 1]), "whole-number labels.*0.5"),
        (lambda: bvd.zero_one(SCORES, [[0.9, 0.9]] * 4), "sum 1.8"),
        (lambda: bvd.zero_one([[0], [2]], [[0.5, 0.5]]), "member 1 votes 2"),
        (lambda: bvd.zero_one([[0, 1], [1, 1]], [-1, 1]), "same classes.*-1"),
        (lambda: bvd.zero_one([[0, 1], [1, 1]], [1, -100]), "-100 at point 1"),
        (lambda: bvd.zero_one(SCORES, LABELS, definition="mine"), "'mine'"),
        (lambda: bvd.squared(SCORES, LABELS.float()), "as many or be integer labels"),
        (lambda: bvd.zero_one(SCORES), "one of target, repeats and member_targets, not none"),
        (lambda: bvd.squared(SCORES, LABELS, repeats=SCORES), "not target and repeats"),
        (lambda: bvd.zero_one(SCORES, repeats=LABELS[:, None]), "at least 2 labels a point, but has 1"),
        (lambda: bvd.zero_one(SCORES, repeats=[[0, 2]] * 4), "repeats holds 2 at point 0"),
        (lambda: bvd.zero_one(SCORES, member_targets=[[0] * 3] * 4), r"\(3, 4\), not \(4, 3\)"),
        (lambda: bvd.zero_one(SCORES, member_targets=[[0] * 4] * 3, definition="webb"), "not for 'webb'"),
        (lambda: bvd.cross_entropy(spoilt(torch.nan), LABELS), "member 2 hold NaN"),
        (lambda: bvd.cross_entropy(SCORES, [0, 1, 2, 0]), "holds 2 at point 2"),
        (lambda: bvd.cross_entropy([[0, 1], [1, 1]], [0, 1]), "for votes, use plain zero_one"),
        (lambda: bvd.zero_one(SCORES[0], LABELS), r"predictions must be \(members, points, ...\)"),
        (lambda: bvd.variance(SCORES), "name the decomposition"),
        (lambda: bvd.variance(SCORES, "zero_one", definition="james"), "depends on the labels"),
        (lambda: bvd.estimate_error(SCORES, LABELS, SCORES[:2], "zero_one"), "same members"),
        (lambda: bvd.squared(SCORES, SCORES[0], noise=-1), "not be negative"),
        (lambda: bvd.squared(SCORES[..., 0], LABELS, from_logits=True), "at least 2 classes"),
    ],
)
def test_misread_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("given", "kept"), [(torch.half, torch.float32), (torch.bfloat16, torch.float32), (torch.float64, torch.float64)]
)
def test_types(given, kept):
    h = (torch.randn(300, 40) * 300).to(given)
    terms = bvd.squared(h, torch.zeros(40, dtype=given))
    assert terms.variance.dtype == kept
    assert terms.variance.shape == ()
    assert float(terms.variance) == pytest.approx(float(h.double().var(0).mean()), rel=1e-5)


def test_arrays_frames_and_lists_are_read_by_position():
    h, y = np.random.default_rng(0).normal(size=(3, 4)), np.arange(4.0)
    expected = close(values(bvd.squared(torch.tensor(h), torch.tensor(y))))
    assert values(bvd.squared(pd.DataFrame(h), pd.Series(y, index=[3, 1, 0, 2]))) == expected
    assert values(bvd.squared(h[::-1].astype(">f8"), np.broadcast_to(y, 4))) == expected
    assert values(bvd.squared(list(torch.tensor(h)), y.astype(np.uint16))) == expected


def test_the_result_is_immutable_and_says_what_the_bias_includes():
    h = torch.randn(3, 4, requires_grad=True)
    terms = bvd.squared(h, torch.zeros(4))
    with pytest.raises(dataclasses.FrozenInstanceError):
        terms.bias = 0
    assert "includes the noise" in str(terms)
    assert "includes" not in str(bvd.squared(h, torch.zeros(4), noise=0))
    assert list(terms.as_dict("val/")) == ["val/loss", "val/bias", "val/variance", "val/noise"]
    light = terms.detach()
    assert terms.bias.requires_grad
    assert not light.bias.requires_grad
    assert not light.per_point.bias.requires_grad
    assert light.as_dict() == terms.as_dict()
    assert float(terms.covariance) == 0
