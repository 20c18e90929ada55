"""Evaluation sets as an axis, and tables as CSV, LaTeX and HTML."""

import csv
import io
import re
from dataclasses import replace
from functools import cache

import matplotlib.pyplot as plt
import pytest
import torch

import bvd_torch as bvd
from bvd_torch.report import tables
from bvd_torch.results.run import Entry
from tests.report.support import family, lines, page_cells, ridge_sweep, shifted
from tests.support import blobs, curves


def test_an_evaluation_set_is_an_axis_like_the_epoch():
    table = shifted().table("squared")
    places = [[epoch, name] for epoch in (1, 3) for name in ("main", "fog")]
    assert table[["epoch", "eval_set"]].values.tolist()[:8] == places * 2
    assert "diverged" in table.failure[8]
    for row in table[:8].itertuples():
        run = shifted().run(lr=row.lr, epoch=row.epoch, eval_set=row.eval_set)
        assert len(run.target) == (15 if row.eval_set == "fog" else 20)
        assert row.loss == pytest.approx(float((run.outputs - torch.eye(3)[run.target]).square().sum(-1).mean()))
    assert table.loss[:8].nunique() == 8
    with pytest.raises(ValueError, match="'rain'"):
        shifted().run(lr=0.01, eval_set="rain")


def test_each_evaluation_set_is_a_curve_with_a_gap_where_a_grid_point_failed():
    table = shifted().table("squared").query("epoch == 3 and eval_set == 'fog'")
    (ax,) = shifted().plot("squared", x="lr", where={"epoch": 3}, terms="bias").axes
    drawn = lines(ax)["bias, eval_set = fog"].get_ydata().tolist()
    assert drawn == pytest.approx([*table.bias, float("nan")], nan_ok=True)
    assert len(ax.collections) == 2


@pytest.mark.parametrize("text", ["z\r=1+1", "z\n=1+1", 'z",=1+1', "z\r\n@a"])
def test_no_cell_of_a_csv_file_starts_a_formula(text):
    table = ridge_sweep({text: [text, "plain"]}).table("squared")
    header, *rows = csv.reader(io.StringIO(tables.as_csv(table), newline=""))
    assert [header[0], *(row[0] for row in rows)] == [text, text, "plain"]
    assert float(rows[1][header.index("loss")]) == table.loss[1]


def test_latex_has_the_tables_values():
    text = family().to_latex("squared", terms=["bias"], where={"width": 4}, caption="50% & more", label="tab:a_b")
    table = family().table("squared").query("width == 4")
    assert text.startswith("\\begin{table}\n\\centering\n\\caption{50\\% \\& more}\n\\label{tab:a_b}\n")
    assert "{llr}\n\\toprule\nmethod & width & bias \\\\\n\\midrule\n" in text
    assert "\\bottomrule" in text
    found = re.findall(r"^(\w+) & \$4\$ & \$(\S+) \\pm (\S+)\$ \\\\$", text, re.MULTILINE)
    assert [name for name, _, _ in found] == list(table.method)
    assert [float(value) for _, value, _ in found] == pytest.approx(list(table.bias), abs=1e-3)
    assert [float(error) for _, _, error in found] == pytest.approx(list(table.bias_stderr), rel=0.05)
    assert family().to_latex("squared").startswith(r"\begin{tabular}")
    with pytest.raises(ValueError, match="label may hold"):
        family().to_latex("squared", label=r"}\input{x")


def test_latex_escapes_users_text():
    expected = {
        r"\input{a}": r"\textbackslash{}input\{a\}",
        "5% & $#_": r"5\% \& \$\#\_",
        "[a]~^": r"{[}a{]}\textasciitilde{}\textasciicircum{}",
        "*a\n\n<b>": r"{*}a  \textless{}b\textgreater{}",
        "--fast": "-{}-fast",
        -1e-5: r"$-1 \times 10^{-5}$",
    }
    body = ridge_sweep({"a_b": list(expected)}).to_latex("squared", terms="members").splitlines()
    assert body[2] == r"a\_b & members \\"
    assert body[4:-2] == [rf"{cell} & $6$ \\" for cell in expected.values()]


def test_a_notebook_shows_error_bars_and_caveats():
    tags, texts = page_cells(ridge_sweep({"<i>": ["<script>", "a"]})._repr_html_())
    assert {"<i>", "<script>", "The bias includes any noise in the labels."} <= set(texts)
    assert not tags & {"i", "script"}
    assert sum(" ± " in text for text in texts) == 1 + 2 * 3
    assert any("diverged" in text for text in page_cells(shifted()._repr_html_())[1])


def test_a_notebook_computes_only_the_rows_that_it_shows():
    run = bvd.Run.from_predictions(torch.randn(2, 4, 3), [0, 1, 2, 0])
    broken = replace(run, target=run.target[:3])
    entries = [Entry({"n": n}, lambda n=n: run if n <= 60 else broken) for n in range(62)]
    html = bvd.Sweep(entries)._repr_html_()
    assert html.count("<tr>") == 1 + 60
    assert "first 60 rows" in html
    with pytest.raises(ValueError, match="points"):
        bvd.Sweep(entries[-1:])._repr_html_()


def test_an_out_of_bag_table_says_how_many_points_are_left_out():
    data = bvd.Data.out_of_bag(blobs().x, blobs().y)
    result = bvd.sweep(lambda k: (bvd.KNN(k), data, bvd.Subsample(5, 30)), {"k": [1]}, progress=False)
    unseen = sum(torch.isin(torch.arange(60), rows, invert=True).int() for rows in result.run(k=1).rows)
    assert result.table("zero_one").caveat[0].endswith(f"left out: {int((unseen < 2).sum())}")


@cache
def plans():
    chosen = {"halves": bvd.Disjoint(6), "overlapping": bvd.Subsample(6, 30)}
    return bvd.sweep(
        lambda plan, k: (bvd.KNN(k), blobs(), chosen[plan]), {"plan": [*chosen], "k": [1, 3]}, progress=False
    )


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["halves", "overlapping"])
def test_terms_of_overlapping_members_are_named_as_given_this_pool(plan):
    where = {"plan": plan}
    run = plans().run(plan=plan, k=1)
    panel = plt.subplots()[1]
    plans().plot("zero_one", where=where, ax=panel)
    shown = [
        *map(repr, (run, run.zero_one(), run.by_class(), run.worst_points())),
        run._repr_html_(),
        tables.as_csv(plans().table("zero_one").query("plan == @plan")),
        plans().to_latex("zero_one", where=where),
        plans().to_latex("zero_one", where=where, baseline={"k": 1}),
        plans().compare("zero_one", {"k": 1}, where=where)._repr_html_(),
        plans().plot("zero_one", where=where, ylabel="error").get_supxlabel(),
        plans().plot_comparison("zero_one", {"k": 1}, where=where).get_supxlabel(),
        " ".join(text.get_text() for text in panel.texts),
    ]
    assert ["given this pool" in text for text in shown] == [plan == "overlapping"] * len(shown)


def test_exports_name_their_loss_their_estimator_and_the_rows_that_are_given_the_pool():
    assert "Squared loss, unbiased estimate, given this pool at plan = overlapping." in plans().to_latex("squared")
    assert "given this pool at plan = overlapping" in plans().plot_heat_map("squared").get_supxlabel()
    row = plans().table("zero_one", definition="domingos").iloc[0]
    assert (row.decomposition, row.estimator, row.scope) == ("zero_one (domingos)", "plug-in", "given this pool")
    assert set(plans().compare("zero_one", {"plan": "overlapping"}).scope) == {"given this pool"}


def test_a_noise_that_is_0_by_definition_is_not_shown():
    table = plans().table("squared")
    assert not table.noise.any()
    assert "noise_stderr" not in repr(table)
    assert "<th>noise</th>" not in table._repr_html_() + plans().run(plan="halves", k=1)._repr_html_()
    data = curves()
    known = bvd.Data(data.x, data.y, data.x_eval, data.y_eval, expected=data.y_eval, noise=0.5)
    assert "noise_stderr" in repr(ridge_sweep({"n": [1]}, known).table("squared"))
