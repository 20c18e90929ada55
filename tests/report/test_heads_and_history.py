"""Runs with other output heads in tables, figures and reports; and learning curves."""

from dataclasses import replace

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch

import bvd_torch as bvd
from bvd_torch.results.run import Entry
from tests.report.test_figures import lines
from tests.support import blobs, measure, net64
from tests.training.test_heads import HEADS, PLAN, TAGS, X, data_of, linear, segmenter


@pytest.mark.parametrize(
    ("name", "label", "error_label"),
    [
        ("one logit, floats", "zero-one loss", ""),
        ("several labels", "zero-one loss", ""),
        ("counts", "half Poisson deviance (nats)", "squared loss in training"),
        ("a Gaussian", "Gaussian negative log-likelihood (nats)", "squared loss in training"),
        ("dense", "zero-one loss", ""),
    ],
)
def test_a_head_goes_through_a_sweep_from_epoch_0(name, label, error_label, tmp_path):
    if name == "dense":
        net, data = net64(segmenter, class_dim=1), data_of(TAGS.where(X < 1, -100), ignore_index=-100)
    else:
        output, y, width, _, _ = HEADS[name]
        net, data = net64(linear(width), output=output), data_of(y)
    net = replace(net, checkpoints=[0, 1])
    result = bvd.sweep(lambda n: (net, data, bvd.Subsample(3, n)), {"n": [20, 27]}, out=tmp_path, progress=False)
    run = result.run(n=27)
    losses = [float(run.at(epoch).decompose().loss) for epoch in (0, 1, 3)]

    stored = pd.read_csv(tmp_path / "results.csv")
    assert tuple(stored.decomposition.unique()) == run.losses
    assert stored[stored.decomposition == run.losses[0]].loss.tolist()[3:] == pytest.approx(losses)
    left, right = result.plot(run.losses[0], x="epoch", terms=["loss", "train_error"]).axes
    assert lines(left)["loss, n = 27"].get_xydata().tolist() == [*map(list, zip((0, 1, 3), losses, strict=True))]
    assert (left.get_ylabel(), right.get_ylabel()) == (label, error_label)
    differences = result.compare(run.losses[0], {"epoch": 0}, terms="loss").difference
    assert differences.tolist()[2:] == pytest.approx([losses[1] - losses[0], losses[2] - losses[0]], abs=1e-6)
    assert label in result._repr_html_()


@pytest.mark.parametrize("positions", [(), (3, 4)])
def test_ignored_labels_and_positions_do_not_move_the_interpolation_threshold(positions):
    signs = torch.tensor([-1.0, 1.0, -100.0, -100.0]).repeat(5)  # a variance of 1 where they count
    target = signs.view(20, *[1] * len(positions)).expand(20, *positions)
    run = replace(bvd.Run.from_predictions(torch.randn(3, 20, *positions), target), ignore_index=-100)
    runs = [replace(run, train_error=torch.full((3,), error)) for error in (0.5, 0.0011, 0.0009, 0.0)]
    result = bvd.Sweep([Entry({"n": n}, lambda run=run: run) for n, run in enumerate(runs)])
    assert lines(result.plot("squared").axes[0])["interpolation threshold"].get_xdata()[0] == 2


def test_learning_curves_end_where_members_stop():
    nan = float("nan")
    history = torch.tensor([[4, 2, 1, 0.1], [6, 4, nan, nan], [5, 3, 2, nan]])
    run = replace(measure(net64(), plan=PLAN), history=history, stopped_at=torch.tensor([4.0, 2, 3]))
    (ax,) = run.plot_history().axes
    assert ax.lines[0].get_xydata()[:3].tolist() == [[1, 4], [2, 2], [3, 1]]
    assert lines(ax)["mean"].get_ydata().tolist() == pytest.approx([5, 3, nan, nan], nan_ok=True)
    assert lines(ax)["stopped"].get_xydata().tolist() == [[2, 4], [3, 2]] and ax.get_yscale() == "log"


def test_learning_curves_of_a_short_last_epoch_and_of_a_run_without_them():
    run = measure(net64(epochs=None, steps=4))
    figure, ax = plt.subplots()
    assert run.plot_history(ax=ax) is figure and "stopped" not in lines(ax)
    assert lines(ax)["mean"].get_xdata().tolist() == pytest.approx([1, 4 / 3])
    with pytest.raises(ValueError, match="no training history"):
        measure(bvd.KNN(1), blobs()).plot_history()
