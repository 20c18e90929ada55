"""What a reviewer would see: scales, intervals, legends and fonts."""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from tests.report.support import family, lines, ridge_sweep


def pixels(ax, places):
    return ax.transData.transform([(place, 0) for place in places])[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([0, 1e-5, 1e-4, 1e-3, 1e-2], "symlog"),
        ([0, 1, 2, 4, 8, 16], "symlog"),
        ([1e-3, 1e-2, 1e-1], "log"),
        ([0, 0.1, 0.2, 0.3], "linear"),
        ([0, 5e-4], "linear"),
        ([-1, 0, 1], "linear"),
        (list(range(12)), "linear"),
    ],
)
def test_a_regular_grid_is_drawn_evenly(values, scale):
    (ax,) = ridge_sweep({"decay": values}).plot("zero_one", level=None).axes
    gaps = np.diff(pixels(ax, values))
    assert ax.get_xscale() == scale
    assert gaps == pytest.approx(gaps[0])
    assert lines(ax)["loss"].get_xdata().tolist() == values
    assert ax.get_xticks()[0] == values[0]
    assert [text.get_text() for text in ax.texts] == (["//"] if scale == "symlog" else [])


def test_the_scale_can_be_chosen():
    result = ridge_sweep({"decay": [0, 1, 2]})
    assert result.plot("squared", xscale="log").axes[0].get_xscale() == "symlog"
    assert family().plot("squared", xscale="linear", terms="loss").axes[0].get_xscale() == "linear"
    with pytest.raises(ValueError, match="needs numbers of at least 0"):
        family().plot("squared", x="method", xscale="log")


def test_names_get_points_with_intervals_and_no_lines():
    (ax,) = family().plot("squared", x="method", where={"width": 4}).axes
    assert {line.get_linestyle() for line in ax.lines} == {"None"}
    bounds = family().run(method="dropout", width=4).squared().interval()
    bars = [bars.get_segments()[1].tolist() for bars in ax.collections]
    assert bars == [[[1, low], [1, high]] for low, high in (bounds.loss, bounds.bias, bounds.variance)]
    (ax,) = family().plot("squared", x="method", where={"width": 4}, lines=True).axes
    assert lines(ax)["loss"].get_linestyle() == "-"


def test_the_intervals_of_several_curves_stand_side_by_side():
    (ax,) = family().plot("squared", terms=["variance"]).axes
    centres = [bars.get_transform().transform(bars.get_segments()[0])[0, 0] for bars in ax.collections]
    assert len(centres) == 3
    assert np.diff(centres).min() > 2
    assert np.mean(centres) == pytest.approx(pixels(ax, [2])[0])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ours", None, "constrained"])
def test_the_legend_is_inside_the_figure_and_outside_the_panel(layout):
    ax = None if layout == "ours" else plt.figure(layout=layout).subplots()
    figure = family().plot("squared", ax=ax, terms=["bias"])
    figure.draw_without_rendering()
    box = figure.axes[-1].get_legend().get_window_extent()
    assert figure.axes[-1].bbox.x1 <= box.x0
    assert box.x1 <= figure.bbox.x1


def test_the_callers_own_lines_stay_in_the_legend():
    ax = plt.subplots()[1]
    ax.plot([2, 4], [0, 1], label="theory")
    family().plot("squared", ax=ax, terms=["bias"], where={"method": "none"}, threshold=None)
    assert [text.get_text() for text in ax.get_legend().texts] == ["theory", "bias"]


def test_terms_and_labels_can_be_chosen():
    choice = {"terms": ["variance", "bias"], "xlabel": r"$\lambda$", "ylabel": "Brier score"}
    for figure in (family().plot("squared", **choice), family().plot_heat_map("squared", **choice)):
        assert [ax.get_title() for ax in figure.axes if ax.get_title()] == ["variance", "bias"]
        assert (figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()) == (r"$\lambda$", "Brier score")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"terms": ["varience"]}, "'varience'"),
        ({"terms": []}, "at least one"),
        ({"where": {"depth": 1}}, "'depth'"),
        ({"where": {"width": 3}}, r"its values are \[2, 4\]"),
        ({"where": "width"}, "must map axes"),
        ({"xscale": "logit"}, "'logit'"),
    ],
)
def test_a_bad_choice_is_named_and_leaves_no_figure(options, message):
    with pytest.raises(ValueError, match=message):
        family().plot("squared", **options)
    assert not plt.get_fignums()


@pytest.mark.slow
def test_an_axis_with_many_values_goes_along_x_and_a_long_legend_is_abridged():
    result = ridge_sweep({"width": [2, 4], "step": list(range(14))})
    assert result.plot("squared", level=None, terms="loss").axes[0].get_xlabel() == "step"
    (ax,) = result.plot("squared", x="width", level=None, terms="loss", threshold=None).axes
    labels = [text.get_text() for text in ax.get_legend().texts]
    assert len(ax.lines) == 14 > len(labels)
    assert (labels[0], labels[-1]) == ("step = 0", "step = 13")


def square_font(path, characters):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in ((0, 700), (700, 700), (700, 0)):
        pen.lineTo(corner)
    pen.closePath()
    builder, glyph = FontBuilder(1000, isTTF=True), pen.glyph()
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "square"))
    builder.setupGlyf({".notdef": glyph, "square": glyph})
    builder.setupHorizontalMetrics({".notdef": (800, 0), "square": (800, 0)})
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Squares", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


@pytest.mark.slow
def test_chinese_and_japanese_take_an_installed_font_or_one_warning(tmp_path, monkeypatch):
    own = [font for font in font_manager.fontManager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", own)
    result = ridge_sweep({"方法": ["基线", "ドロップ"]})
    with pytest.warns(UserWarning, match="Noto Sans CJK") as caught:
        result.plot("squared").savefig(tmp_path / "boxes.png")
    # Before matplotlib had placeholders, it warned of each character whatever the caller did.
    assert len(caught) == 1 or not any(font.name.startswith("Last Resort") for font in own)

    square_font(tmp_path / "squares.ttf", "方法基线ドロップ")
    font_manager.fontManager.addfont(tmp_path / "squares.ttf")
    with warnings.catch_warnings(action="error"):
        figure = result.plot("squared")
        figure.savefig(tmp_path / "squares.png")
    assert figure.axes[0].get_xticklabels()[0].get_fontfamily() == ["sans-serif", "Squares"]


@pytest.mark.slow
def test_figures_fit_a_page_or_take_a_size():
    for draw in (family().plot, family().plot_heat_map, family().plot_comparison):
        assert draw("squared", terms=["bias", "variance"]).get_figwidth() == 6.5
        assert draw("squared", terms="bias", figsize=(9, 3)).get_size_inches().tolist() == [9, 3]
    with pytest.raises(ValueError, match="figsize must be"):
        family().plot("squared", figsize=5)
