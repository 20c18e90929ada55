import pytest
import torch

import bvd_torch as bvd
from tests.support import assert_same, blobs, measure, net64


@pytest.mark.slow
def test_copies_draw_without_replacement_from_their_members_rows():
    # Each row's value is its own one-hot vector, so the mean over a copy's rows shows which they are.
    data = bvd.Data(torch.zeros(10, 1), torch.eye(10).double(), torch.zeros(1, 1), torch.zeros(1, 10))
    for copies in (1, 400):
        run = measure(bvd.Aggregated(bvd.LeastSquares(intercept=True), copies, 0.5), data, bvd.Subsample(3, 6))
        own = run.outputs[:, 0].gather(1, run.rows)
        torch.testing.assert_close(own.sum(1), torch.ones(3).double())
        expected = torch.tensor([0, 0, 0, 1 / 3, 1 / 3, 1 / 3] if copies == 1 else [1 / 6] * 6).double()
        assert (own.sort().values - expected).abs().max() < (1e-7 if copies == 1 else 0.03)


def test_bagged_copies_draw_with_replacement():
    data = bvd.Data(torch.zeros(50, 1), torch.eye(50).double(), torch.zeros(1, 1), torch.zeros(1, 50))
    run = measure(bvd.Aggregated(bvd.LeastSquares(intercept=True), 1, 1.0, replacement=True), data, bvd.Fixed(60))
    counts = (50 * run.outputs[:, 0]).round()
    assert (counts.sum(1) == 50).all()
    assert (counts > 0).double().mean() == pytest.approx(1 - 0.98**50, abs=0.02)


def test_copies_on_all_rows_vote_as_one():
    alone, voted = measure(bvd.KNN(1)), measure(bvd.Aggregated(bvd.KNN(1), 3, 1.0))
    assert_same(voted, alone)


@pytest.mark.slow
def test_kept_copies_give_each_members_outputs_at_every_checkpoint_across_blocks():
    data = blobs()
    plan = bvd.Subsample(3, 27)

    def aggregated(**settings):  # two members of 22 copies fill a block
        return bvd.Aggregated(net64(batch_size=27, engine="stacked", **settings), 22, 0.7, combine="average")

    run = measure(aggregated(epochs=2, checkpoints=[1]), data, plan, keep_modules=True)
    by_hand = [torch.stack([copy(data.x_eval).softmax(1) for copy in copies]).mean(0) for copies in run.modules]
    torch.testing.assert_close(run.outputs, torch.stack(by_hand))
    torch.testing.assert_close(run.predict(data.x_eval), run.outputs)
    assert_same(run.at(1), measure(aggregated(epochs=1), data, plan))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((bvd.ID3, 5, 0.5), "something like bvd.ID3"), ((bvd.ID3(), 5, 1.5), "must not exceed 1, but is 1.5")],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        bvd.Aggregated(*arguments)
