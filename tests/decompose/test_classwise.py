"""Each layout for the axis of classes gives what torch's own operation does."""

import pytest
import torch

import bvd_torch as bvd
from bvd_torch.decompose import classwise

CLASSES = [1, 2, 10, 15, 16, 63, 64, 100]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("classes", CLASSES)
def test_the_first_of_tied_classes_wins_and_the_scores_are_untouched(classes, dtype):
    torch.manual_seed(classes)
    scores = torch.randint(-2, 2, (3, classes, 40)).to(dtype).mT  # already laid out with the points innermost
    scores[0, 0], scores[1, 1, -1] = -torch.inf, torch.inf
    for layout in (scores, scores.contiguous()):
        rows = layout.tolist()
        top, indices = classwise.first_max(layout)
        assert top.tolist() == [[max(row) for row in member] for member in rows]
        assert indices.tolist() == [[row.index(max(row)) for row in member] for member in rows]
        assert layout.tolist() == rows


@pytest.mark.parametrize("classes", CLASSES[1:])
def test_a_nan_never_passes_as_a_vote(classes):
    scores = torch.rand(3, 5, classes)
    scores[1, 2, classes // 2] = torch.nan
    top, indices = classwise.first_max(scores)
    assert top.isnan().nonzero().tolist() == [[1, 2]]
    assert 0 <= indices[1, 2] < classes
    assert bvd.zero_one(scores, torch.zeros(5, dtype=torch.long), validate=False).loss.isnan()


@pytest.mark.parametrize("classes", CLASSES)
def test_the_softmax_is_torchs(classes):
    torch.manual_seed(classes)
    logits = 100 * torch.randn(3, 40, classes, dtype=torch.float64)
    torch.testing.assert_close(classwise.softmax(logits), logits.softmax(-1))
    torch.testing.assert_close(classwise.log_softmax(logits), logits.log_softmax(-1))
