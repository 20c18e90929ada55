"""A sweep against its baseline."""

import pickle
import re
from pathlib import Path

import pandas as pd
import pytest

import bvd_torch as bvd
from bvd_torch import cli
from tests.report.support import family, lines, page_cells, ridge_sweep, shifted
from tests.support import blobs, curves

NONE = {"method": "none"}


def test_each_row_is_the_comparison_with_the_baseline_of_its_own_width():
    table = family().compare("squared", baseline=NONE, level=0.9)
    assert list(table)[:9] == ["method", "width", "term", "difference", "stderr", "low", "high", "p_value", "p_holm"]
    assert len(table) == 4 * 3
    assert set(table.method) == {"dropout", "mixup"}
    terms = family().table("squared").set_index(["method", "width"])
    for row in table.itertuples():
        assert row.difference == pytest.approx(
            terms[row.term][row.method, row.width] - terms[row.term]["none", row.width]
        )
        found = bvd.compare(*(family().run(method=name, width=row.width).squared() for name in ("none", row.method)))
        assert (row.low, row.high) == getattr(found.interval(0.9), row.term)
        assert (row.stderr, row.p_value) == (float(getattr(found.stderr, row.term)), getattr(found.p_value, row.term))


@pytest.mark.parametrize(("where", "count"), [(None, 4), ({"width": 4}, 2)])
def test_holms_family_is_one_terms_rows(where, count):
    for _, rows in family().compare("squared", NONE, where=where).groupby("term"):
        rows = rows.sort_values("p_value")
        expected = (rows.p_value * list(range(count, 0, -1))).cummax().clip(upper=1)
        assert rows.p_holm.tolist() == pytest.approx(expected.tolist(), rel=1e-9, abs=0)


def test_epochs_and_evaluation_sets_are_held_equal_or_name_the_baseline():
    loss = shifted().table("squared").set_index(["lr", "epoch", "eval_set"]).loss
    table = shifted().compare("squared", {"lr": 0.01}, terms="loss")
    assert table.difference[:4].tolist() == pytest.approx((loss[0.05] - loss[0.01]).tolist())
    assert len(table) == 5
    assert "diverged" in table.failure[4]
    assert pd.isna(table.p_holm[4])
    table = shifted().compare("squared", {"epoch": 1}, terms="loss").dropna(subset="difference")
    assert table.difference.tolist() == pytest.approx((loss[:, 3] - loss[:, 1]).tolist())
    assert shifted().compare("squared", {"lr": 1e200}).failure.str.contains("the baseline failed").all()


@pytest.mark.parametrize(
    ("baseline", "message"),
    [
        ({"rate": 1}, "'rate'"),
        ({"lr": 0.3}, r"values of lr are \[0.01"),
        ({"epoch": 2}, r"checkpoints \[1, 3\]"),
        ({"eval_set": "main"}, "eval_set = fog and its baseline: .*same points"),
        ({}, "must map axes"),
        ("none", "must map axes"),
    ],
)
def test_a_baseline_that_cannot_be_is_refused(baseline, message):
    with pytest.raises(ValueError, match=message):
        shifted().compare("squared", baseline)


def test_the_forest_plot_is_the_table():
    table = family().compare("squared", NONE, level=0.75)
    figure = family().plot_comparison("squared", NONE, level=0.75)
    assert figure.axes[0].get_yticklabels()[1].get_text() == "method = dropout, width = 4"
    for ax in figure.axes:
        term = ax.get_title()
        rows = table[table.term == term]
        assert [bar[:, 0].tolist() for bar in ax.collections[0].get_segments()] == rows[["low", "high"]].values.tolist()
        assert lines(ax)[term].get_xdata().tolist() == rows.difference[rows.p_holm <= 0.25].tolist()
        assert (
            lines(ax)[f"{term}, not significant"].get_xdata().tolist() == rows.difference[rows.p_holm > 0.25].tolist()
        )
    assert set(table.p_holm <= 0.25) == {True, False}


def test_a_comparison_in_a_notebook_and_in_latex():
    table = shifted().compare("squared", {"lr": 0.01}, terms="loss")
    texts = page_cells(pickle.loads(pickle.dumps(table))._repr_html_())[1]
    assert sum(" ± " in text for text in texts) == 4
    assert f"[1] {table.failure[4]}" in texts
    assert type(table[["lr", "p_holm"]]) is pd.DataFrame
    latex = shifted().to_latex("squared", baseline={"lr": 0.01}, terms="loss")
    assert latex.count(r"\pm") == 4
    assert r"95\% interval & p & p (Holm)" in latex


@pytest.mark.slow
def test_bvd_report_with_a_baseline(tmp_path, capsys):
    data = blobs()
    ridges = {"=a,b": 1.0, "c": 30.0}
    grid = {"kind": list(ridges), "scale": [1e-5, 1]}

    def setup(kind, scale):
        return bvd.LeastSquares(ridges[kind] * scale), data, bvd.Subsample(5, 27)

    result = bvd.sweep(setup, grid, out=tmp_path, progress=False)
    command = ["report", str(tmp_path), "--loss", "squared", "--terms", "variance", "--xlabel", "strength"]
    assert cli.main([*command, "--baseline", "kind==a,b,scale=0.00001"]) == 0
    assert "p (Holm)" in capsys.readouterr().out
    expected = result.compare("squared", {"kind": "=a,b", "scale": 1e-5}, terms="variance")
    written = pd.read_csv(tmp_path / "report/comparison.csv")
    assert written.p_holm.tolist() == pytest.approx(expected.p_holm.tolist())
    assert written.kind[0] == "'=a,b"
    assert Path(tmp_path, "report/report.html").read_text(encoding="utf-8").count("<img") == 3
    for text, message in (("none", "AXIS=VALUE"), ("scale=2", "values of scale are 1e-05, 1")):
        assert cli.main([*command, "--baseline", text]) == 1
        assert message in capsys.readouterr().err


def test_an_ablation_is_compared_with_its_first_setting_and_drawn_side_by_side():
    def setup(ridge=1.0, intercept=False, size=20):
        return bvd.LeastSquares(ridge, intercept=intercept), blobs(), bvd.Disjoint(6, size)

    result = bvd.sweep(setup, [{}, {"ridge": 9.0}, {"intercept": True}, {"size": 30}], progress=False)
    names = ["ridge = 9", "intercept = True", "size = 30"]
    losses = result.table("squared").loss
    assert result.compare("squared", terms="loss").difference.tolist() == pytest.approx(list(losses[1:] - losses[0]))
    assert [label.get_text() for label in result.plot_comparison("squared").axes[0].get_yticklabels()] == names
    (ax,) = result.plot("squared", terms="loss").axes
    assert [label.get_text() for label in ax.get_xticklabels()] == ["baseline", *names]
    assert ax.lines[0].get_ydata().tolist() == list(losses)


def test_an_interval_is_rounded_as_its_difference_is():
    plain = curves()
    data = bvd.Data(plain.x, 1000 * plain.y, plain.x_eval, 1000 * plain.y_eval)
    result = ridge_sweep({"n": [1, 2]}, data)
    (row,) = result.compare("squared", terms="loss").itertuples()
    latex = result.to_latex("squared", baseline={"n": 1}, terms="loss")
    found = re.search(r"\$(-?\d+) \\pm (\d+)\$ & \$\[(-?\d+), (-?\d+)\]\$", latex)
    places = 2 - len(str(int(row.stderr)))
    assert abs(row.high) > 1000
    assert list(map(int, found.groups())) == [
        round(own, places) for own in (row.difference, row.stderr, row.low, row.high)
    ]
