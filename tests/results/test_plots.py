"""A run's learning curves."""

from dataclasses import replace

import matplotlib.pyplot as plt
import pytest
import torch

import bvd_torch as bvd
from tests.report.support import lines
from tests.support import blobs, measure, net64


def test_learning_curves_end_where_members_stop():
    nan = float("nan")
    history = torch.tensor([[4, 2, 1, 0.1], [6, 4, nan, nan], [5, 3, 2, nan]])
    run = replace(measure(net64(), plan=bvd.Subsample(3, 27)), history=history, stopped_at=torch.tensor([4.0, 2, 3]))
    (ax,) = run.plot_history().axes
    assert ax.lines[0].get_xydata()[:3].tolist() == [[1, 4], [2, 2], [3, 1]]
    assert lines(ax)["mean"].get_ydata().tolist() == pytest.approx([5, 3, nan, nan], nan_ok=True)
    assert lines(ax)["stopped"].get_xydata().tolist() == [[2, 4], [3, 2]]
    assert ax.get_yscale() == "log"


def test_learning_curves_of_a_short_last_epoch_and_of_a_run_without_them():
    run = measure(net64(epochs=None, steps=4))
    figure, ax = plt.subplots()
    assert run.plot_history(ax=ax) is figure
    assert "stopped" not in lines(ax)
    assert lines(ax)["mean"].get_xdata().tolist() == pytest.approx([1, 4 / 3])
    with pytest.raises(ValueError, match="no training history"):
        measure(bvd.KNN(1), blobs()).plot_history()
