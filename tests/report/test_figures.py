import io
from dataclasses import replace

import matplotlib.pyplot as plt
import pytest
import torch

import bvd_torch as bvd
from bvd_torch.results.run import Entry
from tests.support import blobs, measure, net64


def sweep(grid, members=4):
    def setup(width, lr=0.05):
        net = net64(lambda: bvd.models.mlp(6, [width], 3), optimizer=lambda weights: torch.optim.SGD(weights, lr))
        return net, blobs(), bvd.Subsample(members, 27)

    return bvd.sweep(setup, grid, progress=False)


def lines(ax):
    return {line.get_label(): line for line in ax.lines}


def test_the_lines_are_the_table():
    result = sweep({"width": [8, 2, 4]})
    table, (ax,) = result.table("zero_one").sort_values("width"), result.plot("zero_one").axes
    for label, column in (("loss",) * 2, ("bias",) * 2, ("variance",) * 2, ("training error", "train_error")):
        assert lines(ax)[label].get_xydata().tolist() == table[["width", column]].values.tolist()
    assert (ax.get_xscale(), ax.get_xlabel(), ax.get_ylabel()) == ("log", "width", "zero-one loss")


@pytest.mark.parametrize(
    ("errors", "expected"), [([0.3, 0.1, 0, 0], 8), ([0, 0, 0.1, 0.3], 4), ([0.3] * 4, None), ([0] * 4, None)]
)
def test_the_threshold_is_where_members_begin_to_fit_their_labels(errors, expected):
    run = measure(net64())
    runs = [replace(run, train_error=torch.tensor([error] * 3 + [0.5])) for error in errors]
    result = bvd.Sweep([Entry({"width": 2 << n}, lambda run=run: run) for n, run in enumerate(runs)])
    mark = lines(result.plot("squared").axes[0]).get("interpolation threshold")
    assert (mark and mark.get_xdata()[0]) == expected
    assert lines(result.plot("squared", threshold=5).axes[0])["interpolation threshold"].get_xdata()[0] == 5


def test_several_axes_give_a_family_of_curves():
    result = sweep({"lr": [0.01, 0.05], "width": [2, 4, 8]}, members=2)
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
    result = sweep({"width": [2, 4]})
    terms = result.run(width=4).squared()
    assert result.table("squared").bias_stderr[1] == float(terms.stderr.bias)
    band = result.plot("squared", level=0.8).axes[0].collections[1].get_paths()[0].vertices
    assert sorted({y for x, y in band.tolist() if x == 4}) == list(terms.interval(0.8).bias)
    assert not result.plot("squared", level=None).axes[0].collections
    few = sweep({"width": [2]}, members=2).table("squared")
    assert few.bias_stderr.isna().all() and "at least 3 members" in few.caveat[0]


@pytest.mark.parametrize("grid", [{"width": [2, 4]}, {"lr": [0.01, 0.05], "width": [2, 4]}])
def test_a_wide_band_does_not_flatten_the_lines_and_a_narrow_one_shows_whole(grid):
    result = sweep(grid)
    for level, whole in ((0.5, True), (1 - 1e-9, False)):
        ax = result.plot("squared", level=level).axes[0]
        top = max(band.get_paths()[0].vertices[:, 1].max() for band in ax.collections)
        assert (top <= ax.dataLim.y1) == whole
        assert ax.get_ylim()[1] < 2 * result.table("squared").loss.max()


def test_sources_of_variance_stack_up_to_the_variance():
    def setup(width):
        return net64(lambda: bvd.models.mlp(6, [width], 3)), blobs(), bvd.Crossed(27, samples=3, seeds=2)

    result = bvd.sweep(setup, {"width": [2, 4]}, progress=False)
    table, (ax,) = result.variance_sources("squared"), result.plot_variance_sources("squared").axes
    assert list(table)[:5] == ["width", "sample", "seed", "sample × seed", "variance"]
    assert table.variance.tolist() == pytest.approx(result.table("squared").variance.tolist())
    top = max(y for x, y in ax.collections[4].get_paths()[0].vertices.tolist() if x == 4)
    assert top == pytest.approx(table.iloc[1, 1:4].clip(lower=0).sum())


def test_text_is_drawn_as_text():
    figure = bvd.sweep(
        lambda **_: (bvd.KNN(1), blobs()), {"$x^$": ["$a^$", "<b>"], "_kind": ["$_$", "q"]}, progress=False
    ).plot("squared")
    svg = io.StringIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    assert all(text in svg.getvalue() for text in (">$x^$<", ">$a^$<", ">&lt;b&gt;<", ">_kind = $_$<"))
