"""A sweep's figures show the values of its tables."""

import io
from dataclasses import replace

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
from torch import nn

import bvd_torch as bvd
from bvd_torch.results.run import Entry
from tests.report.support import family, lines, ridge_sweep
from tests.support import blobs, curves, net64


def test_the_lines_are_the_table():
    result = ridge_sweep({"width": [8, 2, 4]})
    table, (ax,) = result.table("zero_one").sort_values("width"), result.plot("zero_one").axes
    for label, column in (("loss",) * 2, ("bias",) * 2, ("variance",) * 2, ("training error", "train_error")):
        assert lines(ax)[label].get_xydata().tolist() == table[["width", column]].values.tolist()
    assert (ax.get_xscale(), ax.get_xlabel(), ax.get_ylabel()) == ("log", "width", "zero-one loss")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("errors", "expected"), [([0.3, 0.1, 0, 0], 8), ([0, 0, 0.1, 0.3], 4), ([0.3] * 4, None), ([0] * 4, None)]
)
def test_the_threshold_is_where_members_begin_to_fit_their_labels(errors, expected):
    run = family().run(method="none", width=2)
    runs = [replace(run, train_error=torch.tensor([error] * 3 + [0.5])) for error in errors]
    result = bvd.Sweep([Entry({"width": 2 << n}, lambda run=run: run) for n, run in enumerate(runs)])
    mark = lines(result.plot("squared").axes[0]).get("interpolation threshold")
    assert (mark and mark.get_xdata()[0]) == expected
    assert lines(result.plot("squared", threshold=5).axes[0])["interpolation threshold"].get_xdata()[0] == 5


def test_several_axes_give_a_family_of_curves():
    result = ridge_sweep({"lr": [0.01, 0.05], "width": [2, 4, 8]})
    table, figure = result.table("squared"), result.plot("squared")
    assert [ax.get_title() for ax in figure.axes] == ["loss", "bias", "variance", "training error"]
    assert lines(figure.axes[1])["bias, lr = 0.05"].get_ydata().tolist() == table.bias[3:].tolist()
    figure, ax = plt.subplots()
    assert result.plot("squared", hue="width", ax=ax) is figure
    assert lines(ax)["loss, width = 4"].get_ydata().tolist() == table.loss[1::3].tolist()
    for roles, message in (({"x": "depth"}, "'depth'"), ({"x": "lr", "hue": "lr"}, "different axes")):
        with pytest.raises(ValueError, match=message):
            result.plot("squared", **roles)


def test_bands_are_the_intervals_and_tables_have_the_standard_errors():
    result = ridge_sweep({"width": [2, 4]})
    terms = result.run(width=4).squared()
    assert result.table("squared").bias_stderr[1] == float(terms.stderr.bias)
    band = result.plot("squared", level=0.8).axes[0].collections[1].get_paths()[0].vertices
    assert sorted({y for x, y in band.tolist() if x == 4}) == list(terms.interval(0.8).bias)
    assert not result.plot("squared", level=None).axes[0].collections
    few = ridge_sweep({"width": [2]}, members=2).table("squared")
    assert few.bias_stderr.isna().all()
    assert "at least 3 members" in few.caveat[0]


@pytest.mark.slow
@pytest.mark.parametrize("grid", [{"width": [2, 4]}, {"lr": [0.01, 0.05], "width": [2, 4]}])
def test_a_wide_band_does_not_flatten_the_lines_and_a_narrow_one_shows_whole(grid):
    result = ridge_sweep(grid)
    for level, whole in ((0.5, True), (1 - 1e-9, False)):
        ax = result.plot("squared", level=level, terms="loss" if len(grid) > 1 else None).axes[0]
        top = max(band.get_paths()[0].vertices[:, 1].max() for band in ax.collections)
        assert (top <= ax.dataLim.y1) == whole
        assert ax.get_ylim()[1] < 2 * result.table("squared").loss.max()


def test_sources_of_variance_stack_up_to_the_variance():
    def setup(width):
        return bvd.LeastSquares(1.0, features=bvd.RandomReLU(width)), blobs(), bvd.Crossed(27, samples=3, seeds=2)

    result = bvd.sweep(setup, {"width": [2, 4]}, progress=False)
    table, (ax,) = result.variance_sources("squared"), result.plot_variance_sources("squared").axes
    assert list(table)[:5] == ["width", "sample", "seed", "sample × seed", "variance"]
    assert table.variance.tolist() == pytest.approx(result.table("squared").variance.tolist())
    top = max(y for x, y in ax.collections[4].get_paths()[0].vertices.tolist() if x == 4)
    assert top == pytest.approx(table.iloc[1, 1:4].clip(lower=0).sum())


def test_text_is_drawn_as_text():
    figure = ridge_sweep({"$x^$": ["$a^$", "<b>"], "_kind": ["$_$", "q"]}).plot("squared", terms=["bias"])
    svg = io.StringIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    assert all(text in svg.getvalue() for text in (">$x^$<", ">$a^$<", ">&lt;b&gt;<", ">_kind = $_$<"))


@pytest.mark.slow
def test_the_training_error_is_never_on_an_axis_of_other_units():
    one = {"where": {"method": "none"}}
    assert "training error" in lines(family().plot("zero_one", **one).axes[0])
    assert "training error" in lines(ridge_sweep({"n": [1, 2]}, curves()).plot("squared").axes[0])
    assert "training error" not in lines(family().plot("squared", **one).axes[0])
    left, right = family().plot("squared", terms=["bias", "train_error"], **one).axes
    assert "training error" in lines(right)
    assert "training error" not in lines(left)
    assert (left.get_ylabel(), right.get_ylabel()) == ("squared loss", "zero-one loss in training")
    assert family().plot("squared").axes[-1].get_ylabel() == "zero-one loss in training"


def test_sources_over_names_are_stacked_bars():
    plan = bvd.Crossed(27, samples=3, seeds=2)
    learners = {name: bvd.LeastSquares(1.0, features=bvd.RandomReLU(n)) for name, n in (("few", 3), ("many", 9))}
    result = bvd.sweep(lambda kind: (learners[kind], blobs(), plan), {"kind": list(learners)}, progress=False)
    (ax,) = result.plot_variance_sources("squared").axes
    total = sum(bar.get_height() for bar in ax.patches if bar.get_center()[0] > 0.5)
    assert total == pytest.approx(result.table("squared").variance[1])
    assert not ax.collections


@pytest.mark.parametrize("positions", [(), (3, 4)])
def test_ignored_labels_and_positions_do_not_move_the_interpolation_threshold(positions):
    signs = torch.tensor([-1.0, 1.0, -100.0, -100.0]).repeat(5)  # a variance of 1 where they count
    target = signs.view(20, *[1] * len(positions)).expand(20, *positions)
    run = replace(bvd.Run.from_predictions(torch.randn(3, 20, *positions), target), ignore_index=-100)
    runs = [replace(run, train_error=torch.full((3,), error)) for error in (0.5, 0.0011, 0.0009, 0.0)]
    result = bvd.Sweep([Entry({"n": n}, lambda run=run: run) for n, run in enumerate(runs)])
    assert lines(result.plot("squared").axes[0])["interpolation threshold"].get_xdata()[0] == 2


X = torch.randn(80, 6, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("output", "y", "width", "label", "error_label"),
    [
        ("binary_logits", (X[:, 0] > 0).double(), 1, "zero-one loss", ""),
        ("binary_logits", (X[:, :3] > 0).long(), 3, "zero-one loss", ""),
        ("log_rate", X[:, 0].exp().round(), 1, "half Poisson deviance (nats)", "squared loss in training"),
        ("gaussian", X[:, :2].sin(), 4, "Gaussian negative log-likelihood (nats)", "squared loss in training"),
        ("logits", (X > 0.5).long().add(X > -0.5).where(X < 1, -100), 18, "zero-one loss", ""),
    ],
    ids=["one logit", "several labels", "counts", "a Gaussian", "dense"],
)
def test_a_head_goes_through_a_sweep_from_epoch_0(output, y, width, label, error_label, tmp_path):
    dense = output == "logits"

    def model():
        return nn.Sequential(nn.Linear(6, width), nn.Unflatten(1, (3, 6)) if dense else nn.Identity())

    net = net64(model, output=output, class_dim=1 if dense else None, checkpoints=[0, 1], engine="loop")
    data = bvd.Data(X[:60], y[:60], X[60:], y[60:], ignore_index=-100 if dense else None)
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
