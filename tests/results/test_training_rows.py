"""Suspect labels, memorisation and influence, against brute force and against learners whose answer is known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

import bvd_torch as bvd
from bvd_torch.cli import main
from bvd_torch.decompose import training_rows
from tests.support import blobs, close, curves, measure, net64


def trained_on(run, pool):
    return np.array([np.isin(np.arange(pool), rows) for rows in run.rows])


@pytest.mark.parametrize("plan", [bvd.Disjoint(12), bvd.Bootstrap(12), bvd.Subsample(12, 25)])
def test_rows_are_scored_by_the_members_that_did_not_train_on_them(plan):
    data = blobs()
    run = measure(net64(), data, plan, predict_pool=True, keep_modules=True)
    torch.testing.assert_close(run.outputs, measure(net64(), data, plan).outputs)
    probabilities = run.predict(data.x).softmax(-1).numpy()
    seen = trained_on(run, 60)
    y = data.y.numpy()
    table = run.by_row()
    means = np.ma.array(probabilities, mask=np.repeat(seen[..., None], 3, 2)).mean(0).filled(np.nan)
    own = means[np.arange(60), y]
    known = ~np.isnan(own)
    np.testing.assert_allclose(table.label_probability, own, atol=1e-6)
    assert table.suggested[known].tolist() == means.argmax(1)[known].tolist()
    thresholds = np.array([np.nanmean(own[y == number]) for number in range(3)])
    flags = (means.argmax(1) != y) & (means.max(1) >= thresholds[means.argmax(1)])
    clear = np.abs(means.max(1) / thresholds[means.argmax(1)] - 1) > 2**-9  # of half precision's rounding
    assert table.suspect[clear].tolist() == flags[clear].tolist()

    right = probabilities.argmax(2) == y
    row = int(np.abs(seen.sum(0) - 6).argmin())
    halves = right[seen[:, row], row], right[~seen[:, row], row]
    assert table.memorisation[row] == close(halves[0].mean() - halves[1].mean())
    padded = [np.append(half, [0, 1]) for half in halves]
    assert table.memorisation_stderr[row] == close(np.sqrt(sum(half.var() / len(half) for half in padded)))


def separated(rows=240):
    y = np.arange(rows) % 3
    x = pd.DataFrame(8 * np.eye(3)[y] + np.random.default_rng(0).normal(size=(rows, 3)), columns=list("uvw"))
    return x, np.array(["ant", "bee", "cat"])[y]


def test_wrong_labels_are_found_under_their_number_in_the_table():
    x, truth = separated()
    labels = np.where(np.arange(240) % 20 == 0, np.roll(truth, 1), truth)
    data = bvd.Data.split(x, labels, pool=200)
    table = measure(bvd.KNN(15), data, bvd.Disjoint(20), predict_pool=True).by_row()
    assert table.label.tolist() == labels[table.row].tolist()
    assert table.suggested.tolist() == truth[table.row].tolist()
    assert table.u.tolist() == x.u[table.row].tolist()
    wrong = table.label != table.suggested
    assert roc_auc_score(wrong, -table.label_probability) == 1
    assert not table.suspect[~wrong].any()
    assert table.suspect[wrong].mean() > 0.5


def test_a_nearest_neighbour_memorises_the_noise_that_all_members_share():
    x, y = separated()
    plan = bvd.Disjoint(12, label_noise=0.05, noise_per="pool")
    table = measure(bvd.KNN(1), bvd.Data.out_of_bag(x, y), plan, predict_pool=True).by_row()
    wrong = table.label != y
    assert wrong.sum() > 3
    assert table.memorisation[wrong].mean() > 0.9
    assert table.memorisation[~wrong].mean() < 0.1


def test_a_row_is_not_judged_by_members_that_saw_its_cluster():
    x = torch.randn(30, 4).repeat(2, 1)
    y = torch.randint(2, (30,)).repeat(2)
    data = bvd.Data(x, y, torch.randn(5, 4), y[:5], clusters=torch.arange(60) % 30)
    run = measure(bvd.KNN(1), data, bvd.Subsample(40, 15), predict_pool=True)
    table = run.by_row()
    assert table.label_probability[:30].tolist() == close(table.label_probability[30:].tolist())
    with pytest.raises(ValueError, match="whole clusters"):
        run.influence()


def test_regression_gives_the_residual_of_a_fit_without_the_row():
    x = torch.randn(70, 3, dtype=torch.float64)
    y = x.sum(1) + 0.1 * torch.randn(70)
    y[7] += 3
    run = measure(bvd.LeastSquares(), bvd.Data(x[:60], y[:60], x[60:], y[60:]), bvd.Disjoint(8), predict_pool=True)
    design = x.numpy()
    fits = [np.linalg.lstsq(design[rows], y[rows].numpy())[0] for rows in run.rows.tolist() if 7 not in rows]
    table = run.by_row()
    assert table.residual[7] == close(float(y[7]) - design[7] @ np.mean(fits, 0), 1e-6)
    scores = (table.residual - table.residual.median()) / stats.median_abs_deviation(table.residual, scale="normal")
    assert scores.abs().idxmax() == 7
    assert table.suspect.tolist() == (scores.abs() > 3.5).tolist()
    several = measure(bvd.LeastSquares(), curves(2), bvd.Crossed(30, samples=4, seeds=2), predict_pool=True).by_row()
    assert len(several.residual[0]) == 2


def test_what_cannot_be_scored_is_refused():
    with pytest.raises(ValueError, match="predict_pool=True"):
        measure(bvd.KNN(1)).by_row()
    with pytest.raises(ValueError, match="each member gets all 60 rows"):
        measure(bvd.KNN(1), plan=bvd.Fixed(3), predict_pool=True)
    with pytest.raises(ValueError, match="under Fixed"):
        measure(bvd.KNN(1), plan=bvd.Fixed(3)).influence()
    with pytest.raises(ValueError, match=r"20 members are too few.*about \d+ members"):
        measure(bvd.KNN(1), plan=bvd.Disjoint(20)).influence()
    folds = bvd.Indices([list(range(30 * (member % 2), 30 * (member % 2) + 30)) for member in range(60)])
    with pytest.raises(ValueError, match="folds"):
        measure(bvd.KNN(1), plan=folds).influence()
    with pytest.raises(ValueError, match="earlier checkpoints"):
        measure(net64(checkpoints=[1]), predict_pool=True).at(1).by_row()


def twins():
    """Each point has a twin in the pool with its label. The other rows lie far off, and have another label."""
    points = 100 * torch.eye(8)
    x = torch.cat([points + 1, torch.randn(52, 8)])
    return bvd.Data(x, [1] * 8 + [0] * 52, points, [1] * 8)


@pytest.mark.filterwarnings("ignore::bvd_torch.MissingClassWarning")
@pytest.mark.parametrize(
    "plan", [bvd.Disjoint(80), bvd.Disjoint(150, 20), bvd.Bootstrap(80), bvd.Crossed(30, samples=80, seeds=2)]
)
def test_a_nearest_neighbours_point_depends_on_its_twin_alone(plan):
    run = measure(bvd.KNN(1), twins(), plan)
    table = run.influence(count=8, score="correct")
    assert sorted(zip(table.row, table.point, strict=True)) == [(at, at) for at in range(8)]
    assert table.influence.tolist() == close([1] * 8)
    assert table.attrs["found"] <= 10


def test_disjoint_halves_give_mcnemars_test_and_the_paired_difference(monkeypatch):
    run = measure(bvd.KNN(1), plan=bvd.Disjoint(200))
    right = (run.outputs.argmax(2) == run.target).double().numpy()
    signs = 2 * trained_on(run, 60)[::2] - 1
    differences = signs[:, :, None] * (right[::2] - right[1::2])[:, None]
    varying = (differences != 0).any((0, 1))
    statistics = differences.sum(0)[:, varying] ** 2 / (differences**2).sum(0)[:, varying]
    q = np.ones((60, 20))
    q[:, varying] = stats.false_discovery_control(stats.chi2.sf(statistics, 1).ravel()).reshape(60, -1)

    monkeypatch.setattr(training_rows, "_ELEMENTS", 200)
    table = run.influence(1000, score="correct")
    assert len(table) == (q <= 0.05).sum() > 10
    np.testing.assert_allclose(table.q_value, q[table.row, table.point], rtol=1e-4)
    np.testing.assert_allclose(table.influence, differences.mean(0)[table.row, table.point])
    np.testing.assert_allclose(table.stderr, stats.sem(differences)[table.row, table.point], atol=1e-12)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:no row's influence")
@pytest.mark.parametrize("plan", [bvd.Disjoint(200), bvd.Subsample(200, 12), bvd.Subsample(200, 54)])
def test_shuffled_indicators_have_no_influence(plan):
    data = blobs(classes=2, points=100)
    run = measure(bvd.KNN(1), data, replace(plan, stratify=True))
    assert len(run.influence())
    found = 0
    for _ in range(20):
        order = torch.randperm(100)
        found += len(replace(run, rows=run.rows.view(100, 2, -1)[order].flatten(0, 1)).influence()) > 0
    assert found <= 2


@pytest.mark.slow
def test_a_stored_sweep_lists_the_suspect_rows_of_a_table_with_its_text_as_text(tmp_path):
    x, truth = separated()
    labels = np.where(np.arange(240) % 20 == 0, np.roll(truth, 1), truth)
    frame = x.assign(note=[f"=<b>{row}" for row in range(240)], name="Zelda")
    frame.assign(kind=labels).to_csv(tmp_path / "table.csv", index=False)
    data = bvd.datasets.table(tmp_path / "table.csv", "kind", pool=200, drop=["note", "name"], keep=["note"])
    out = tmp_path / "Zelda"
    for members in (6, 12):
        plan = bvd.Disjoint(members)
        bvd.sweep(
            lambda k, plan=plan: (bvd.KNN(k), data, plan), {"k": [1, 15]}, out=out, progress=False, predict_pool=True
        )
    expected = measure(bvd.KNN(15), data, plan, predict_pool=True).by_row()
    stored = bvd.load_sweep(out).run(k=15).by_row()
    pd.testing.assert_frame_equal(stored, expected[stored.columns])

    assert main(["report", str(out)]) == 0
    listed = pd.read_csv(out / "report/suspect_rows.csv")
    assert sorted(listed.row) == sorted(expected.row[expected.suspect])
    assert listed.label_probability.is_monotonic_increasing
    assert listed.note.tolist() == [f"'=<b>{row}" for row in listed.row]
    page = (out / "report/report.html").read_text(encoding="utf-8")
    assert f"<td>=&lt;b&gt;{listed.row[0]}</td>" in page
    assert "Zelda" not in page
